"""Writing a file so that it appears whole or not at all, and destroys none that came in the meantime."""

import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

Stamp = list[int] | None


def stamp(path: Path) -> Stamp:
    """Return what any change to a file alters, or None if there is none. Only Windows lets all of it be set back."""
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


@dataclass(frozen=True)
class _Guard:
    stamps: Mapping[Path, Stamp] = field(default_factory=dict)
    written: dict[Path, Path] = field(default_factory=dict)  # where each file went
    token: str = field(default_factory=lambda: secrets.token_hex(3))

    def place(self, target: Path) -> Path:
        """Return the target, or a new name beside it if somebody else has written there."""
        if target not in self.stamps or stamp(target) in (None, self.stamps[target]):
            return target
        stem, dot, suffixes = target.name.partition(".")
        return target.with_name(f"{stem}-{self.token}{dot}{suffixes}")


_GUARD = ContextVar[_Guard]("guard")


@contextmanager
def guarding(stamps: Mapping[Path, Stamp]) -> Iterator[Mapping[Path, Path]]:
    """Have `atomic_path` replace these files only while they are absent, or have the stamps given.

    What is meant for one that has changed goes beside it under a new name, so that long work is not lost either.

    Yields:
        For each real path that the block writes, where its file has gone.

    Raises:
        FileExistsError: Once the block has done all its writing, if a file had to take a new name.
    """
    guard = _Guard({path.resolve(): known for path, known in stamps.items()})
    outer = _GUARD.set(guard)
    try:
        yield guard.written
    finally:
        _GUARD.reset(outer)
    if moved := {path: place for path, place in guard.written.items() if place != path}:
        raise FileExistsError(
            f"{', '.join(map(str, moved))}: something else wrote this in the meantime, and it is kept. "
            f"The result is beside it, as {', '.join(place.name for place in moved.values())}."
        )


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path with the same suffix, which replaces `path` if the block succeeds.

    The scratch file lies in a folder that only its owner can enter, however the writer makes the file. A file that
    is replaced keeps its owner and permissions. An OSError names `path`, not the scratch file.
    """
    target, guard = Path(os.path.realpath(path)), _GUARD.get(_Guard())
    folder = target.with_name(f".voxloom-{secrets.token_hex(8)}")
    try:
        _check_replaceable(guard.place(target))
        # On Windows, a file would keep the access list of a private folder, such as `tempfile` makes, for good.
        folder.mkdir(0o777 if os.name == "nt" and not target.exists() else 0o700)
        yield (scratch := folder / f"scratch{target.suffix}")
        place = guard.written[target] = guard.place(target)
        with suppress(OSError):  # there is no such file yet, or its file system has no permissions
            _copy_access(place.stat(), scratch)
        scratch.replace(place)
    except OSError as error:
        if error.errno is None or not str(error.filename or folder).startswith(str(folder)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _check_replaceable(path: Path) -> None:
    if path.is_dir():
        raise OSError(errno.EISDIR, "This is a folder, not a file")
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "This is a pipe or a device, not a file")
    if path.exists() and not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, "This file is read-only")


def _copy_access(original: os.stat_result, path: Path) -> None:
    if hasattr(os, "chown"):
        for owners in (-1, original.st_gid), (original.st_uid, -1):
            with suppress(OSError):  # only root may give a file away
                os.chown(path, *owners)
    mode = stat.S_IMODE(original.st_mode)
    path.chmod(mode if path.stat().st_gid == original.st_gid else mode & ~stat.S_IRWXG)
