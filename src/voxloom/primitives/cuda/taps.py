"""Reversing a table of taps, and listing each tap's links for `conv_weight`."""

import torch
import triton.language as tl

from voxloom.runtime.launch import cdiv, cuda_kernel

_BLOCK = 2048
_SEGMENTS = 64  # each tap's outputs are listed by at most this many programs


def reverse_taps(table: torch.Tensor, source: torch.Tensor) -> tuple[torch.Tensor]:
    (taps, rows), inputs = table.shape, source.shape[0]
    reverse = table.new_full((taps, inputs), -1)
    _reverse(taps * cdiv(rows, _BLOCK), table, reverse, rows, inputs, BLOCK=_BLOCK)
    return (reverse,)


def pair_taps(table: torch.Tensor, *, symmetric: bool = False) -> tuple[torch.Tensor]:
    """Pack K counts, then (K, M): the outputs that each tap feeds, ascending. The rest of each row is undefined.

    Of a symmetric table, only the taps up to the centre are listed.
    """
    taps, rows = cdiv(table.shape[0], 2) if symmetric else table.shape[0], table.shape[1]
    if not rows:
        return (table.new_zeros(taps),)
    length = cdiv(rows, _SEGMENTS * _BLOCK) * _BLOCK
    grid = taps, cdiv(rows, length)
    pairs, counts = table.new_empty(taps * (rows + 1)), table.new_empty(grid)
    _count_links(grid, table, counts, rows, length, BLOCK=_BLOCK)
    _list_links(grid, table, counts, pairs, rows, length, BLOCK=_BLOCK, SEGMENTS=_SEGMENTS)
    return (pairs,)


@cuda_kernel
def _reverse(table: tl.tensor, reverse: tl.tensor, rows: tl.int64, inputs: tl.int64, BLOCK: tl.constexpr) -> None:
    # reverse[t, table[t, i]] = i. A tap links each input at most once, so no two writes meet.
    blocks = tl.cdiv(rows, BLOCK)
    tap, i = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    j = tl.load(table + tap * rows + i, i < rows, -1)
    tl.store(reverse + tap * inputs + j, i, j >= 0)


@cuda_kernel
def _count_links(table: tl.pi32_t, counts: tl.tensor, rows: tl.int64, length: tl.int64, BLOCK: tl.constexpr) -> None:
    # counts[t, s] is how many links tap t has in segment s, which is `length` outputs long.
    tap, segment = tl.program_id(0), tl.program_id(1)
    found = tl.zeros((BLOCK,), tl.int32)
    for first in range(segment * length, (segment + 1) * length, BLOCK):
        i = first + tl.arange(0, BLOCK)
        found += (tl.load(table + tap * rows + i, i < rows, -1) >= 0).to(tl.int32)
    tl.store(counts + tap * tl.num_programs(1) + segment, tl.sum(found))


@cuda_kernel
def _list_links(
    table: tl.pi32_t,
    counts: tl.tensor,
    pairs: tl.tensor,
    rows: tl.int64,
    length: tl.int64,
    BLOCK: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> None:
    tap, segment, earlier = tl.program_id(0), tl.program_id(1), tl.arange(0, SEGMENTS)
    listed = tl.sum(tl.load(counts + tap * tl.num_programs(1) + earlier, earlier < segment, 0))
    outputs = pairs + tl.num_programs(0) + tap * rows
    for first in range(segment * length, (segment + 1) * length, BLOCK):
        i = first + tl.arange(0, BLOCK)
        linked = (tl.load(table + tap * rows + i, i < rows, -1) >= 0).to(tl.int32)
        tl.store(outputs + listed + tl.cumsum(linked, 0) - 1, i, linked != 0)
        listed += tl.sum(linked)
    if segment == tl.num_programs(1) - 1:
        tl.store(pairs + tap, listed)
