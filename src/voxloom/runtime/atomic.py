"""Writing a file so that it appears whole or not at all."""

import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path with the same suffix, which replaces `path` if the block succeeds.

    The scratch file lies in a folder that only its owner can enter, however the writer makes the file. A file that
    is replaced keeps its owner and permissions. An OSError names `path`, not the scratch file.
    """
    target = Path(os.path.realpath(path))
    folder = target.with_name(f".voxloom-{secrets.token_hex(8)}")
    scratch = folder / f"scratch{target.suffix}"
    try:
        if target.is_dir():
            raise OSError(errno.EISDIR, "This is a folder, not a file")
        if target.exists() and not target.is_file():
            raise OSError(errno.EINVAL, "This is a pipe or a device, not a file")
        if target.exists() and not os.access(target, os.W_OK):
            raise OSError(errno.EACCES, "This file is read-only")
        folder.mkdir(0o700)
        yield scratch
        with suppress(OSError):  # there is no such file yet, or its file system has no permissions
            _copy_access(target.stat(), scratch)
        scratch.replace(target)
    except OSError as error:
        if error.errno is None or not str(error.filename or folder).startswith(str(folder)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _copy_access(original: os.stat_result, path: Path) -> None:
    if hasattr(os, "chown"):
        for owners in (-1, original.st_gid), (original.st_uid, -1):
            with suppress(OSError):  # only root may give a file away
                os.chown(path, *owners)
    mode = stat.S_IMODE(original.st_mode)
    path.chmod(mode if path.stat().st_gid == original.st_gid else mode & ~stat.S_IRWXG)
