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
from voxloom.runtime.atomic import atomic_path, guarding, stamp


def digest(path: Path) -> str:
    found = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**18):
            found.update(block)
    return found.hexdigest()


class Record:
    """What is on record of one output, beside the work that is now asked for. `settings` include the "command"."""

    def __init__(self, source: Path, output: Path, settings: Mapping[str, Any]) -> None:
        self._output, self._path = output, output.parent / ".voxloom" / f"{output.name}.json"
        try:  # relative, so that the two folders can move together
            origin = os.path.relpath(source.resolve(), output.parent.resolve())
        except ValueError:  # another drive
            origin = str(source.resolve())
        self._work = {"input": origin, "input_stamp": stamp(source), **settings, "version": voxloom.__version__}
        try:
            self._stored = dict(json.loads(self._path.read_bytes()))
        except (OSError, TypeError, ValueError):
            self._stored = {}

    def _agrees(self, *keys: str) -> bool:
        return all(self._stored.get(key) == self._work[key] for key in keys)

    def _is_unchanged(self) -> bool:
        return self._output.exists() and self._stored.get("stamp") == stamp(self._output)

    def is_done(self) -> bool:
        """Whether the output is the result of this very work."""
        return self._agrees(*self._work) and self._is_unchanged()

    def _check_replaceable(self) -> None:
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
    def writing(self, overwrite: bool) -> Iterator[None]:
        """Let the block write the output, unless that is another's file, and record it even if Ctrl-C follows."""
        target, before = self._output.resolve(), stamp(self._output)
        if not overwrite:
            self._check_replaceable()
        with guarding({} if overwrite else {target: before}) as written:
            try:
                yield
            finally:
                if written.get(target) == target and stamp(target) != before:
                    self._store(stamp=stamp(target))
        self._store(stamp=stamp(target), sha256=digest(target))  # which takes a while, and survives a copy

    def _store(self, **output: Any) -> None:
        self._path.parent.mkdir(exist_ok=True)
        with atomic_path(self._path) as scratch:
            scratch.write_text(json.dumps({**self._work, **output}))
