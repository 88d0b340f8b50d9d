"""Writing a file so that it appears whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path with the same suffix, which replaces `path` if the block succeeds.

    A file that is replaced keeps its permissions. An OSError names `path`, not the scratch file.
    """
    target = Path(os.path.realpath(path))
    scratch = target.with_name(f".voxloom-{secrets.token_hex(8)}{target.suffix}")
    try:
        if target.is_dir():
            raise OSError(errno.EISDIR, "This is a folder, not a file")
        if target.exists() and not target.is_file():
            raise OSError(errno.EINVAL, "This is a pipe or a device, not a file")
        yield scratch
        with suppress(OSError):  # there is no such file yet, or its file system has no permissions
            shutil.copymode(target, scratch)
        scratch.replace(target)
    except OSError as error:
        if error.errno is None or str(error.filename or scratch) != str(scratch):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with suppress(OSError):
            scratch.unlink()
