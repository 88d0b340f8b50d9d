"""Making buffers. All but the `empty_` ones read alike on both kinds, for steps too cold to deserve kernels.

What NumPy 1.26 lacks of NumPy 2, such as `device` and `stable`, is made up for here alone.
"""

import math
from typing import Any

import numpy as np

from voxloom.runtime.dispatch import Buffer

TEXT: np.dtype = np.dtypes.StringDType() if hasattr(np.dtypes, "StringDType") else np.dtype(str)
"""The type of a column of words: of any length each or, before NumPy 2, as wide as the longest."""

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


def copy_as(buffer: Buffer, dtype: str) -> Buffer:
    """`cast`, into new memory even if the type stays."""
    if isinstance(buffer, np.ndarray):
        return buffer.astype(dtype)
    import torch

    return torch.asarray(buffer, dtype=getattr(torch, dtype), copy=True)


def full(shape: tuple[int, ...], value: int, like: Buffer, dtype: str = "int32") -> Buffer:
    if isinstance(like, np.ndarray):
        return np.full(shape, value, dtype)
    import torch

    return torch.full(shape, value, dtype=getattr(torch, dtype), device=like.device)


def zeros(shape: tuple[int, ...], like: Buffer) -> Buffer:
    """Zeros of the type of `like`."""
    return np.zeros(shape, like.dtype) if isinstance(like, np.ndarray) else like.new_zeros(shape)


def arange(count: int, like: Buffer, dtype: str = "int32") -> Buffer:
    if isinstance(like, np.ndarray):
        return np.arange(count, dtype=dtype)
    import torch

    return torch.arange(count, dtype=getattr(torch, dtype), device=like.device)


def device_of(buffer: Buffer) -> Any:
    """A tensor's device, or None for a NumPy array."""
    return None if isinstance(buffer, np.ndarray) else buffer.device


def to_device(array: np.ndarray, device: Any) -> Buffer:
    """An array as a buffer on what `device_of` returned."""
    if device is None:
        return array
    import torch

    return torch.asarray(array, device=device)


def extremes(values: Buffer) -> tuple[int, int]:
    """The least and the greatest of some integers."""
    low, high = (values.min(), values.max()) if isinstance(values, np.ndarray) else values.aminmax()
    return int(low), int(high)


def stable_order(keys: Buffer) -> Buffer:
    """The indices that sort a vector, with equal keys left in their order."""
    return keys.argsort(kind="stable") if isinstance(keys, np.ndarray) else keys.argsort(stable=True)


def repeat(values: Buffer, splits: Buffer, size: int) -> Buffer:
    """Each list's value, once for each of its entries. The splits rise from 0 to `size`."""
    counts = splits[1:] - splits[:-1]
    return (
        values.repeat(counts) if isinstance(values, np.ndarray) else values.repeat_interleave(counts, output_size=size)
    )


def empty_lines(shape: tuple[int, ...], dtype: np.dtype, line: int = 64) -> np.ndarray:
    """`np.empty` on whole cache lines. NumPy promises 16 bytes, so that every wide vector might straddle two."""
    size = math.prod(shape) * dtype.itemsize
    if size < 16_384:
        return np.empty(shape, dtype)
    lines = np.empty(size + -size % line + line, np.uint8)
    return np.ndarray(shape, dtype, lines, -lines.ctypes.data % line)


def empty_rows(rows: int, channels: int, dtype: np.dtype) -> np.ndarray:
    """`empty_lines` for a CPU kernel's result, which if large lies on whole huge pages.

    NumPy asks Linux for huge pages under large arrays, but gets none for the ragged ends, where a
    fault every 4 KiB costs more than all the rest. The margins that this adds are never touched.
    """
    return empty_lines((rows, channels), dtype, 64 if rows * channels * dtype.itemsize < 2 * _HUGE_PAGE else _HUGE_PAGE)
