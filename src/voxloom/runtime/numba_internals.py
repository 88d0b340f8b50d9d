"""All that voxloom takes from beneath Numba's public interface, so that a release which moves it breaks one file."""

import pickle
from collections.abc import Callable
from typing import Any

import numba
from numba.core import cgutils
from numba.core.caching import NullCache
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.cpython.unsafe.numbers import trailing_zeros

__all__ = ["NullCache", "cgutils", "global_compiler_lock", "trailing_zeros"]

INLINED = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True, "_nrt": False}
"""The options of a function that only kernels call, and that counts no references."""

Guard = Callable[[Any, int], None]


def cpu_features() -> list[str]:
    """Those that kernels are compiled for, such as "+avx2"."""
    return (get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES).split(",")


def set_cache(dispatcher: Any, cache: NullCache) -> None:
    dispatcher._cache = cache


def dump_compiled(result: Any) -> bytes | None:
    """A compiled function as bytes; or None if it holds addresses that die with this process."""
    return None if result.library.has_dynamic_globals else dumps(result._reduce())


def load_compiled(context: Any, payload: bytes) -> Any:
    # Loading needs the runtime alone. `context.refresh()` would import all of Numba, and SciPy with it.
    rtsys.initialize(context)
    return CompileResult._rebuild(context, *pickle.loads(payload))


def open_array(context: Any, builder: Any, kind: Any, value: Any) -> tuple[Any, Any, Guard | None]:
    """An array's data pointer and size, as LLVM values, and a guard if `NUMBA_BOUNDSCHECK=1` asks for checks.

    `guard(pointer, count)` has the kernel raise unless so many elements from there lie in the array.
    """
    array = context.make_array(kind)(context, builder, value)

    def guard(pointer: Any, count: int) -> None:
        word = array.nitems.type
        offset = builder.sub(builder.ptrtoint(pointer, word), builder.ptrtoint(array.data, word))
        index = builder.sdiv(offset, array.itemsize)
        late = builder.icmp_signed(">", builder.add(index, word(count)), array.nitems)
        with cgutils.if_unlikely(builder, builder.or_(late, cgutils.is_neg_int(builder, index))):
            context.call_conv.return_user_exc(builder, IndexError, ("SIMD access is out of bounds",))

    return array.data, array.nitems, guard if context.enable_boundscheck else None
