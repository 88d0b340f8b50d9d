"""Making buffers. All but `empty_rows` read alike on both kinds, for steps too cold to deserve kernels."""

from typing import Any

import numpy as np

from voxloom.runtime.dispatch import Buffer

_HUGE_PAGE = 2 << 20


def namespace(buffer: Buffer) -> Any:
    """Return `numpy` or `torch`, whichever the buffer belongs to."""
    if isinstance(buffer, np.ndarray):
        return np
    import torch

    return torch


def cast(buffer: Buffer, dtype: str) -> Buffer:
    xp = namespace(buffer)
    return xp.asarray(buffer, dtype=getattr(xp, dtype))


def full(shape: tuple[int, ...], value: int, like: Buffer, dtype: str = "int32") -> Buffer:
    xp = namespace(like)
    return xp.full(shape, value, dtype=getattr(xp, dtype), device=like.device)


def arange(count: int, like: Buffer, dtype: str = "int32") -> Buffer:
    xp = namespace(like)
    return xp.arange(count, dtype=getattr(xp, dtype), device=like.device)


def repeat(values: Buffer, splits: Buffer, size: int) -> Buffer:
    """Each list's value, once for each of its entries. The splits rise from 0 to `size`."""
    counts = splits[1:] - splits[:-1]
    return (
        values.repeat(counts) if isinstance(values, np.ndarray) else values.repeat_interleave(counts, output_size=size)
    )


def empty_rows(rows: int, channels: int, dtype: np.dtype) -> np.ndarray:
    """`np.empty` for a CPU kernel's result, which if large lies on whole huge pages.

    NumPy asks Linux for huge pages under large arrays, but gets none for the ragged ends, where a
    fault every 4 KiB costs more than all the rest. The margins that this adds are never touched.
    """
    size = rows * channels * dtype.itemsize
    if size < 2 * _HUGE_PAGE:
        return np.empty((rows, channels), dtype)
    pages = np.empty(size + -size % _HUGE_PAGE + _HUGE_PAGE, np.uint8)
    return np.ndarray((rows, channels), dtype, pages, -pages.ctypes.data % _HUGE_PAGE)
