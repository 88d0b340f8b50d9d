"""Array functions that read alike on both kinds of buffer, for steps too cold to deserve kernels."""

from typing import Any

import numpy as np

from voxloom.runtime.dispatch import Buffer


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
