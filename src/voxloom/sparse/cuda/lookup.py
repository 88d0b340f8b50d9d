"""Kernel maps onto given sites: one look-up in the inputs' index for each tap of each output."""

import math
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl

from voxloom.primitives.cuda.bits import lowest_bit
from voxloom.runtime.launch import Launcher, cdiv, cuda_kernel
from voxloom.sparse.cuda.index import may_hold, probe, slot_mask
from voxloom.sparse.limits import check_table

_CHUNK, _BLOCK = 9, 32  # taps for each lane, and lanes for each program


def plan_submanifold(
    index: torch.Tensor, coords: torch.Tensor, batch: torch.Tensor, *, window: Any
) -> tuple[torch.Tensor]:
    return (look_up(index, coords, batch, coords, batch, window),)


def plan_onto(*sites: torch.Tensor, window: Any) -> tuple[torch.Tensor]:
    index, coords, batch, _, target_coords, target_batch = sites
    return (look_up(index, coords, batch, target_coords, target_batch, window),)


def find_sites(*arrays: torch.Tensor, window: Any) -> tuple[torch.Tensor]:
    index, coords, batch, queries, query_batch = arrays
    return (look_up(index, coords, batch, queries, query_batch, window),)


def look_up(
    index: torch.Tensor,
    coords: torch.Tensor,
    batch: torch.Tensor,
    target_coords: torch.Tensor,
    target_batch: torch.Tensor,
    window: Any,
    *,
    transposed: bool = False,
) -> torch.Tensor:
    """The table from the indexed sites to the targets."""
    block = _BLOCK if index.is_cuda else 4096  # the interpreter pays by the program
    rows, (taps, chunks, launch) = target_batch.numel(), _variant(window, transposed, block)
    check_table(taps, rows)
    table = index.new_empty(taps, rows)
    launch(
        (cdiv(rows, block), chunks), index, coords, batch, target_coords, target_batch, table, slot_mask(index), rows
    )
    return table


@lru_cache(maxsize=256)
def _variant(window: Any, transposed: bool, block: int) -> tuple[int, int, Launcher]:
    """The number of taps, the number of programs that share them out, and the kernel."""
    taps = math.prod(window[0])
    chunks = cdiv(taps, _CHUNK)
    constants = dict(zip(("KERNEL", "STRIDE", "PADDING", "DILATION"), window))
    constants |= {"TRANSPOSED": transposed, "NDIM": len(window[0]), "TAPS": taps, "CHUNK": cdiv(taps, chunks)}
    return taps, chunks, _look_up.variant(**constants, BLOCK=block, num_warps=1)


@triton.jit
def _under_tap(
    target: tl.tuple,
    tap: tl.tensor,
    KERNEL: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    DILATION: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    NDIM: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    # The site at o·stride − padding + t·dilation for a target at o, and whether there is such a place on the lattice.
    # If TRANSPOSED, it is the site that has o there.
    site: tl.tuple = ()
    live, rest = target[0] >= 0, tap.to(tl.uint32)
    for axis in tl.static_range(NDIM - 1, -1, -1):
        value, reach = (
            target[axis + 1].to(tl.int64),
            (rest % KERNEL[axis]).to(tl.int64) * DILATION[axis] - PADDING[axis],
        )
        rest //= KERNEL[axis]
        if TRANSPOSED:
            live &= (value - reach) % STRIDE[axis] == 0
            value = (value - reach) // STRIDE[axis]
        else:
            value = value * STRIDE[axis] + reach
        live &= value.to(tl.int32) == value
        site = (value.to(tl.int32),) + site  # noqa: RUF005 (Triton has no unpacking)
    return (target[0],) + site, live  # noqa: RUF005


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
    KERNEL: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    DILATION: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    NDIM: tl.constexpr,
    TAPS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # table[t, i] is the row of the site under tap t of target i, or -1. A lane takes CHUNK taps of one target. Most
    # voxels are empty, so it first asks the filter about all, and then searches for those that are `left`, one by one.
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, first = i < rows, tl.program_id(1) * CHUNK if CHUNK < TAPS else tl.full((), 0, tl.int32)
    target: tl.tuple = (tl.load(target_batch + i, inside, -1),)
    for axis in tl.static_range(NDIM):
        target = target + (tl.load(target_coords + i.to(tl.int64) * NDIM + axis, inside, 0),)  # noqa: RUF005
    left, step = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for bit in tl.static_range(CHUNK):
        site, live = _under_tap(target, first + bit, KERNEL, STRIDE, PADDING, DILATION, TRANSPOSED, NDIM)
        left |= may_hold(index, mask, site, live & (first + bit < TAPS), NDIM) << bit
    for bit in tl.static_range(CHUNK):
        tl.store(table + (first + bit) * rows + i, -1, inside & (first + bit < TAPS))
    while tl.max((left != 0).to(tl.int32)) > 0:
        tap = first + lowest_bit(left)
        site, live = _under_tap(target, tap, KERNEL, STRIDE, PADDING, DILATION, TRANSPOSED, NDIM)
        j, over = probe(index, mask, coords, batch, site, step, left != 0, NDIM)
        tl.store(table + tap * rows + i, j, j >= 0)
        left, step = tl.where(over, left & (left - 1), left), tl.where(over, 0, step + 1)
