"""Extends Numba's bounds checks, which `NUMBA_BOUNDSCHECK=1` turns on, to SIMD loads and stores."""

from collections.abc import Callable
from typing import Any

from numba.core import cgutils

Guard = Callable[[Any, int], None]


def unguarded(pointer: Any, count: int) -> None:
    pass


def guard_for(context: Any, builder: Any, array: Any) -> Guard:
    """Return `guard(pointer, count)`, which has the kernel raise unless so many elements from there lie in `array`."""

    def guard(pointer: Any, count: int) -> None:
        word = array.nitems.type
        offset = builder.sub(builder.ptrtoint(pointer, word), builder.ptrtoint(array.data, word))
        index = builder.sdiv(offset, array.itemsize)
        late = builder.icmp_signed(">", builder.add(index, word(count)), array.nitems)
        with cgutils.if_unlikely(builder, builder.or_(late, cgutils.is_neg_int(builder, index))):
            context.call_conv.return_user_exc(builder, IndexError, ("SIMD access is out of bounds",))

    return guard if context.enable_boundscheck else unguarded
