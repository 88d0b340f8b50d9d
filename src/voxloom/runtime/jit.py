"""Decorators that compile CPU kernels with Numba."""

import os
from collections.abc import Callable
from typing import Any

import numba

from voxloom.runtime.cache import KernelCache
from voxloom.runtime.numba_internals import INLINED, global_compiler_lock, set_cache

if hasattr(os, "register_at_fork"):
    # A child that was forked while another thread compiled would wait for that thread's lock for ever.
    _release = global_compiler_lock.release
    os.register_at_fork(before=global_compiler_lock.acquire, after_in_parent=_release, after_in_child=_release)


def cpu_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a serial function for calls from Python: on first use, cached on disk, without the GIL."""
    dispatcher = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    if not numba.config.DISABLE_JIT:
        set_cache(dispatcher, KernelCache(function))
    return dispatcher


def cpu_inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a helper that only kernels call, and that LLVM inlines into them.

    It keeps no reference counts, which would cost an atomic operation per array and call,
    so it cannot allocate or return an array.
    """
    return numba.njit(error_model="numpy", **INLINED)(function)
