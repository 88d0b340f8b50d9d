"""Kernel maps onto given sites: one look-up in the inputs' index for each tap of each output."""

import math
from functools import lru_cache
from typing import Any

import torch
import triton.language as tl

from voxloom.runtime.launch import Launcher, cdiv, cuda_kernel
from voxloom.sparse.cuda.index import find, slot_mask
from voxloom.sparse.limits import check_table


def plan_submanifold(
    index: torch.Tensor, coords: torch.Tensor, batch: torch.Tensor, *, window: Any
) -> tuple[torch.Tensor]:
    return (look_up(index, coords, batch, coords, batch, window, symmetric=True),)


def plan_onto(*sites: torch.Tensor, window: Any) -> tuple[torch.Tensor]:
    index, coords, batch, _, target_coords, target_batch = sites
    return (look_up(index, coords, batch, target_coords, target_batch, window),)


def look_up(
    index: torch.Tensor,
    coords: torch.Tensor,
    batch: torch.Tensor,
    target_coords: torch.Tensor,
    target_batch: torch.Tensor,
    window: Any,
    *,
    symmetric: bool = False,
    transposed: bool = False,
) -> torch.Tensor:
    """The table from the indexed sites to the targets."""
    block = 64 if index.is_cuda else 4096  # the interpreter pays by the program
    rows, (taps, launch) = target_batch.shape[0], _variant(window, symmetric, transposed, block)
    check_table(taps, rows)
    table = index.new_full((taps, rows), -1) if symmetric and taps > 1 else index.new_empty((taps, rows))
    entries = (taps // 2 + 1 if symmetric else taps) * rows
    arrays = index, coords, batch, target_coords, target_batch, table
    launch(cdiv(entries, block), *arrays, slot_mask(index), rows, entries, taps)
    return table


@lru_cache(maxsize=256)
def _variant(window: Any, symmetric: bool, transposed: bool, block: int) -> tuple[int, Launcher]:
    """The number of taps, and the kernel for them."""
    kernel, stride, padding, dilation = window
    return math.prod(kernel), _look_up.variant(
        KERNEL=kernel,
        STRIDE=stride,
        PADDING=padding,
        DILATION=dilation,
        NDIM=len(kernel),
        SYMMETRIC=symmetric,
        TRANSPOSED=transposed,
        BLOCK=block,
        num_warps=cdiv(block, 128),
    )


@cuda_kernel
def _look_up(
    index: tl.tensor,
    coords: tl.tensor,
    batch: tl.tensor,
    target_coords: tl.tensor,
    target_batch: tl.tensor,
    table: tl.tensor,
    mask: tl.int32,
    rows: tl.int32,
    entries: tl.int32,
    taps: tl.int32,
    KERNEL: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    DILATION: tl.constexpr,
    NDIM: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # table[t, i] is the row of the site at o·stride − padding + t·dilation, for target i at o; if TRANSPOSED, of the
    # site that has o there. If SYMMETRIC, the taps up to the centre are looked up, and fill in the rest, which is -1.
    first = tl.program_id(0) * BLOCK
    inside, entry = tl.arange(0, BLOCK) < entries - first, first + tl.arange(0, BLOCK)
    tap, i = entry // rows, entry % rows
    cloud = tl.load(target_batch + i, inside, -1)
    site: tl.tuple = ()
    live, rest = cloud >= 0, tap
    for axis in tl.static_range(NDIM - 1, -1, -1):
        value = tl.load(target_coords + i.to(tl.int64) * NDIM + axis, inside, 0).to(tl.int64)
        reach = (rest % KERNEL[axis]).to(tl.int64) * DILATION[axis] - PADDING[axis]
        rest //= KERNEL[axis]
        if TRANSPOSED:
            live &= (value - reach) % STRIDE[axis] == 0
            value = (value - reach) // STRIDE[axis]
        else:
            value = value * STRIDE[axis] + reach
        live &= value.to(tl.int32) == value
        site = (value.to(tl.int32),) + site  # noqa: RUF005 (Triton has no unpacking)
    site = (cloud,) + site  # noqa: RUF005
    if SYMMETRIC:
        j = find(index, mask, coords, batch, site, live & (tap < taps // 2), NDIM)
        tl.store(table + (taps - 1 - tap) * rows + j, i, j >= 0)
        j = tl.where(live & (tap == taps // 2), i, j)
    else:
        j = find(index, mask, coords, batch, site, live, NDIM)
    tl.store(table + entry, j, inside)
