"""Ordering a table's outputs for `conv`, so that each tile of them uses few taps.

A schedule is one int32 array, which starts as -1 throughout. It holds:

- (K, M): the table, with its outputs in their new places;
- (M,): the output at each place;
- (⌈K / 32⌉, strips): for each `STRIP` places, a bit for each tap that none of them uses.

The order is that of a counting sort on a 16-bit summary of the taps that an output uses. Within a bin it is left to
integer atomics, and may vary. Results do not: an output sums its taps in ascending order wherever it is placed.
(A weight that is not finite does spoil the other outputs of each tile that uses it, as 0 · inf is NaN.)
"""

from functools import cache

import torch
import triton
import triton.language as tl

from voxloom.runtime.launch import cdiv, cuda_kernel

STRIP = tl.constexpr(64)
_KEY_BITS = tl.constexpr(16)
_SCAN = tl.constexpr(4096)  # a run of bins, summed by one program; a short table uses only one
_SCANS = tl.constexpr(16)
_BINS = tl.constexpr(1 << 16)
_BLOCK = 128


def schedule_taps(table: torch.Tensor) -> tuple[torch.Tensor]:
    taps, rows = table.shape
    size = (taps + 1) * rows + cdiv(taps, 32) * 2 * cdiv(rows, 2 * STRIP.value)
    size += -size % 4  # the bins follow, to be filled by the same launch
    schedule, tickets = table.new_full((size + _BINS.value + _SCANS.value,), -1), table.new_empty(2 * rows)
    blocks, runs = cdiv(rows, _BLOCK), _SCANS.value if rows > 1024 else 1
    _take_tickets(blocks, table, schedule, tickets, rows, size, taps, _side(taps), runs, BLOCK=_BLOCK)
    _sum_bins(runs, schedule, size)
    _place(blocks, table, schedule, tickets, rows, size, taps, BLOCK=_BLOCK)
    return (schedule,)


@cache
def _side(taps: int) -> int:
    """The side of an odd cube of so many taps, or 0."""
    side = round(taps ** (1 / 3))
    return side if side**3 == taps and side % 2 and side > 1 else 0


@triton.jit
def strip_count(rows: tl.tensor) -> tl.tensor:
    # It is even, so that a tile may span two strips.
    return ((rows + STRIP - 1) // STRIP + 1) // 2 * 2


@triton.jit
def _key_bits(tap: tl.tensor, taps: tl.tensor, side: tl.tensor) -> tl.tensor:
    # The bits that a tap sets in the key. For a cube they are its two shadows, along the first axis and along the
    # last, each on a 3 × 3 grid less the middle: surfaces with the same shadows use nearly the same taps.
    if side > 0:
        x, y, z = tap // (side * side), tap // side % side, tap % side
        x = (x >= side // 2).to(tl.int32) + (x > side // 2)
        y = (y >= side // 2).to(tl.int32) + (y > side // 2)
        z = (z >= side // 2).to(tl.int32) + (z > side // 2)
        front, top = 3 * y + z, 3 * x + y
        bits = tl.where(front == 4, 0, 256 << (front - (front > 4))) | tl.where(top == 4, 0, 1 << (top - (top > 4)))
    else:
        bits = 0x8000 >> (tap * _KEY_BITS // tl.maximum(taps, _KEY_BITS))
    return bits


@cuda_kernel
def _take_tickets(
    table: tl.tensor,
    schedule: tl.tensor,
    tickets: tl.tensor,
    rows: tl.int64,
    size: tl.int64,
    taps: tl.int32,
    side: tl.int32,
    runs: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    # tickets (2, M): each output's bin, and its number within that bin.
    i, bit, key_bit = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, 32), tl.arange(0, _KEY_BITS)
    key = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, taps, 32):
        tap = first + bit
        j = tl.load(table + tap[:, None] * rows + i[None, :], (tap < taps)[:, None] & (i < rows)[None, :], -1)
        used = tl.sum((j >= 0).to(tl.int32) << bit[:, None], 0)
        members = tl.sum((_key_bits(tap, taps, side)[None, :] >> key_bit[:, None] & 1) << bit[None, :], 1)
        key |= tl.sum(((used[None, :] & members[:, None]) != 0).to(tl.int32) << key_bit[:, None], 0)
    for step in tl.static_range(4):  # to Gray-code order, in which neighbouring bins differ by one bit
        key ^= key >> (1 << step)
    spare = tl.maximum(-taps + _KEY_BITS, 0)  # few taps leave low bits over, which spread the atomics
    key = (key ^ (_BINS - 1)) >> spare << spare  # outputs with few taps go last, to fill the GPU's tail
    key += ((tl.program_id(0).to(tl.int64) << spare) // tl.num_programs(0)).to(tl.int32)
    key = key * runs // _SCANS
    tl.store(tickets + i, key, i < rows)
    tl.store(tickets + rows + i, tl.atomic_add(schedule + size + key, 1, i < rows, sem="relaxed") + 1, i < rows)


@cuda_kernel
def _sum_bins(schedule: tl.tensor, size: tl.int64) -> None:
    # Each count becomes the sum of those before it in its run of bins. The runs' totals follow the bins.
    bins = schedule + size // 4 * 4
    run = bins + tl.program_id(0) * _SCAN + tl.arange(0, _SCAN)
    counts = tl.load(run) + 1
    tl.store(run, tl.cumsum(counts, 0) - counts)
    tl.store(bins + _BINS + tl.program_id(0), tl.sum(counts))


@cuda_kernel
def _place(
    table: tl.tensor,
    schedule: tl.tensor,
    tickets: tl.tensor,
    rows: tl.int64,
    size: tl.int64,
    taps: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    i, bit, run = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, 32), tl.arange(0, _SCANS)
    real, bins = i < rows, schedule + size
    key, totals = tl.load(tickets + i, real, 0), tl.load(bins + _BINS + run)
    place = tl.sum(tl.where(run[:, None] < key[None, :] // _SCAN, totals[:, None], 0), 0)
    place += tl.load(bins + key) + tl.load(tickets + rows + i, real, 0)
    tl.store(schedule + taps * rows + place, i, real)
    for first in range(0, taps, 32):
        tap = first + bit
        j = tl.load(table + tap[:, None] * rows + i[None, :], (tap < taps)[:, None] & real[None, :], -1)
        tl.store(schedule + tap[:, None] * rows + place[None, :], j, j >= 0)
        used = tl.sum((j >= 0).to(tl.int32) << bit[:, None], 0)
        strips = schedule + (taps + 1) * rows + first // 32 * strip_count(rows)
        tl.atomic_and(strips + place // STRIP, ~used, used != 0, sem="relaxed")
