"""A batch's record of each output that it wrote: from what, with which settings, and what came out.

Records lie in the folder `.voxloom` beside the outputs, one file each, so that workers and batches need no locks.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import voxloom
from voxloom.runtime.atomic import atomic_path


def digest(path: Path) -> str:
    found = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**18):
            found.update(block)
    return found.hexdigest()


def _stamp(path: Path) -> list[int] | None:
    """Return what any change to a file alters. No program can set the last of these back, except on Windows."""
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class Record:
    """What is on record of one output, beside the work that is now asked for. `settings` include the "command"."""

    def __init__(self, source: Path, output: Path, settings: Mapping[str, Any]) -> None:
        self._output, self._path = output, output.parent / ".voxloom" / f"{output.name}.json"
        try:  # relative, so that the two folders can move together
            origin = os.path.relpath(source.resolve(), output.parent.resolve())
        except ValueError:  # another drive
            origin = str(source.resolve())
        self._work = {"input": origin, "input_stamp": _stamp(source), **settings, "version": voxloom.__version__}
        try:
            self._stored = dict(json.loads(self._path.read_bytes()))
        except (OSError, TypeError, ValueError):
            self._stored = {}

    def _agrees(self, *keys: str) -> bool:
        return all(self._stored.get(key) == self._work[key] for key in keys)

    def _is_unchanged(self) -> bool:
        stamp = _stamp(self._output)
        return stamp is not None and self._stored.get("stamp") == stamp

    def is_done(self) -> bool:
        """Whether the output is the result of this very work."""
        return self._agrees(*self._work) and self._is_unchanged()

    def check_replaceable(self) -> None:
        """Refuse an existing output, unless this command made it from this input and nobody has changed it."""
        if not self._output.exists():
            return
        if not self._stored:
            problem = "this file exists already, and there is no record that a batch wrote it"
        elif not self._agrees("command", "input"):
            problem = f"`voxloom {self._stored.get('command')}` made this file from {self._stored.get('input')}"
        elif not (self._is_unchanged() or self._stored.get("sha256") == digest(self._output)):
            problem = "this file has changed since a batch wrote it"
        else:
            return
        raise ValueError(f"{self._output}: {problem}. Choose another folder, or pass --overwrite to replace it.")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Record the output if the block writes it, even if Ctrl-C comes just after that."""
        before = _stamp(self._output)
        try:
            yield
        finally:
            if (stamp := _stamp(self._output)) != before:
                self._store(stamp=stamp)
        self._store(stamp=stamp, sha256=digest(self._output))  # which takes a while, and survives a copy

    def _store(self, **output: Any) -> None:
        self._path.parent.mkdir(exist_ok=True)
        with atomic_path(self._path) as scratch:
            scratch.write_text(json.dumps({**self._work, **output}))
