"""The disk cache of compiled CPU kernels.

Numba's own cache misses edits to helpers in other files, fails where nothing is writable, and
shares an index file between processes that compile at once. Here each compiled kernel is one file,
named by a hash of everything that went into it. It starts with a checksum, as damaged machine code would crash.
"""

import hashlib
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from platformdirs import user_cache_path

from voxloom.runtime.atomic import atomic_path
from voxloom.runtime.notice import announce_compiling
from voxloom.runtime.numba_internals import NullCache, dump_compiled, load_compiled

_SOURCE_ROOT = Path(__file__).parents[2]
_CHECKSUM_BYTES = 32
# Not `ast.parse`, which is slower and, on Python 3.11, fails when two threads run it at once.
_IMPORT = re.compile(r"^from (voxloom\.[\w.]+) import (\([^)]*|.*)", re.MULTILINE)


def cache_folder() -> Path:
    """Where compiled kernels are kept: `VOXLOOM_CACHE_DIR`, else the user's cache folder."""
    return Path(os.environ.get("VOXLOOM_CACHE_DIR") or user_cache_path("voxloom"))


@cache
def _scan(path: Path) -> tuple[bytes, frozenset[Path]]:
    """Return a source file's hash, and the files of the voxloom modules that it imports."""
    source = path.read_bytes()
    names = []
    for module, members in _IMPORT.findall(source.decode()):
        names += [module, *(f"{module}.{member}" for member in re.findall(r"\w+", members))]
    files = (_SOURCE_ROOT / f"{name.replace('.', '/')}.py" for name in names)
    return hashlib.sha256(source).digest(), frozenset(file for file in files if file.is_file())


def _source_hash(path: Path) -> str:
    """Hash a file with all that it imports, directly or not."""
    seen, waiting = {path}, [path]
    while waiting:
        new = _scan(waiting.pop())[1] - seen
        seen |= new
        waiting += new
    return hashlib.sha256(b"".join(sorted(_scan(file)[0] for file in seen))).hexdigest()


class KernelCache(NullCache):
    """Stands in for the cache of a Numba dispatcher. Where it cannot write, kernels stay in memory."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # Hashed now, not on first call: an upgrade may replace the files under a running process.
        self._sources = _source_hash(Path(function.__code__.co_filename))

    def _path(self, signature: Any, codegen: Any) -> Path:
        function = self._function
        captured = [cell.cell_contents for cell in function.__closure__ or ()]
        versions = (sys.version, numba.__version__, llvmlite.__version__, np.__version__)
        settings = (numba.config.BOUNDSCHECK, repr(numba.config.OPT), codegen.magic_tuple())
        named = [getattr(value, "__qualname__", value) for value in captured]
        identity = (function.__module__, function.__qualname__, named, str(signature))
        digest = hashlib.sha256(repr((self._sources, versions, settings, identity)).encode()).hexdigest()
        return cache_folder() / f"{function.__name__}-{digest[:32]}.kernel"

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            stored = self._path(signature, context.codegen()).read_bytes()
        except OSError:
            stored = b""
        checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if hashlib.sha256(payload).digest() == checksum:
            return load_compiled(context, payload)
        announce_compiling()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        path, payload = self._path(signature, result.codegen), dump_compiled(result)
        if payload is None:
            return
        with suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_path(path) as scratch:
                scratch.write_bytes(hashlib.sha256(payload).digest() + payload)
