"""Ordering a table's outputs for `conv`, so that each tile of them uses few taps.

A schedule is one int32 array. It holds:

- (M,): the output at each place;
- (⌈K / 32⌉, strips): for each `STRIP` places, a bit for each tap that one of them uses;
- (K, M): the table, with its outputs in their places. A lean schedule leaves this out, and so is quicker to make and
  far smaller, but slower to follow.

Outputs are cut into segments, so that the part of the table in use fits in the GPU's cache. Each is ordered by a
counting sort on a 16-bit summary of the taps that an output uses. Within a bin the order is left to integer atomics,
and may vary. Results do not: an output sums its taps in ascending order wherever it is placed.
(A weight that is not finite does spoil the other outputs of each tile that uses it, as 0 · inf is NaN.)
"""

from functools import lru_cache

import torch
import triton
import triton.language as tl

from voxloom.runtime.launch import Launcher, cdiv, cuda_kernel

STRIP = tl.constexpr(64)
_KEY_BITS = tl.constexpr(16)
_RUN = tl.constexpr(4096)  # bins that one program sums; a short table uses only one run
_RUNS = tl.constexpr(16)
_BLOCK = tl.constexpr(128)  # outputs for each program: two strips
_SEGMENT, _LEAN_SEGMENT = 1 << 19, 1 << 17


def schedule_taps(table: torch.Tensor, *, lean: bool) -> tuple[torch.Tensor]:
    taps, rows = table.shape
    count_bins, sum_bins, place = _kernels(taps)
    words, blocks = cdiv(taps, 32), cdiv(rows, _BLOCK.value)
    segments, runs = cdiv(rows, _LEAN_SEGMENT if lean else _SEGMENT) or 1, _RUNS.value if rows > 1024 else 1
    totals = segments * runs * _RUN.value
    records = totals + segments * runs
    scratch = table.new_zeros(records + (2 + words) * rows)
    schedule = table.new_empty(rows + words * 2 * blocks + (0 if lean else taps * rows))
    layout = rows, records, cdiv(blocks, segments), runs, int(lean)
    count_bins(blocks, table, schedule, scratch, *layout)
    sum_bins(segments * runs, scratch, totals)
    place(blocks, table, schedule, scratch, *layout, totals)
    return (schedule,)


@lru_cache(maxsize=256)
def _kernels(taps: int) -> tuple[Launcher, Launcher, Launcher]:
    side = round(taps ** (1 / 3))
    cube = side**3 == taps and side % 2 and side > 1
    return _count_bins.variant(TAPS=taps, SIDE=side if cube else 0), _sum_bins.variant(), _place.variant(TAPS=taps)


@triton.jit
def strip_count(rows: tl.tensor) -> tl.tensor:
    # It is even, so that a tile may span two strips.
    return tl.cdiv(rows, 2 * STRIP) * 2


@triton.jit
def _key_bits(tap: tl.tensor, TAPS: tl.constexpr, SIDE: tl.constexpr) -> tl.tensor:
    # The bits that a tap sets in the key. For a cube they are its two shadows, along the first axis and along the
    # last, each on a 3 × 3 grid less the middle: surfaces with the same shadows use nearly the same taps.
    if SIDE > 0:
        x, y, z = tap // (SIDE * SIDE), tap // SIDE % SIDE, tap % SIDE
        x = (x >= SIDE // 2).to(tl.int32) + (x > SIDE // 2)
        y = (y >= SIDE // 2).to(tl.int32) + (y > SIDE // 2)
        z = (z >= SIDE // 2).to(tl.int32) + (z > SIDE // 2)
        front, top = 3 * y + z, 3 * x + y
        bits = tl.where(front == 4, 0, 256 << (front - (front > 4))) | tl.where(top == 4, 0, 1 << (top - (top > 4)))
    else:
        bits = 0x8000 >> (tap * _KEY_BITS // tl.maximum(TAPS, _KEY_BITS))
    return bits


@cuda_kernel
def _count_bins(
    table: tl.pi32_t,
    schedule: tl.tensor,
    scratch: tl.tensor,
    rows: tl.int64,
    records: tl.int64,
    length: tl.int32,
    runs: tl.int32,
    lean: tl.int32,
    TAPS: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    # The scratch has `runs` of bins for each segment, which is `length` programs long, and a total for each run.
    # From `records` on it has rows of M: each output's bin, its number within that bin, and words of its taps.
    i = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    real, key, record = i < rows, tl.zeros((_BLOCK,), tl.int32), scratch + records + i
    for word in range((TAPS + 31) // 32):
        tl.store(schedule + rows + word * strip_count(rows) + i, 0, i < strip_count(rows))
        used = tl.zeros((_BLOCK,), tl.int32)
        for bit in tl.static_range(32 if TAPS > 32 else TAPS):
            tap = tl.full((), bit, tl.int32) + 32 * word
            linked = tl.load(table + tap * rows + i, real & (tap < TAPS), -1) >= 0
            used |= linked.to(tl.int32) << bit
            key |= tl.where(linked, _key_bits(tap, TAPS, SIDE), 0)
        tl.store(record + rows * (2 + word), used, real)
    if lean == 0:
        for unlinked in range(TAPS):
            tl.store(schedule + rows + (TAPS + 31) // 32 * strip_count(rows) + unlinked * rows + i, -1, real)
    lone = real & (key == 0)  # the commonest bin by far, for which one lane counts on behalf of all
    for step in tl.static_range(4):  # to Gray-code order, in which neighbouring bins differ by one bit
        key ^= key >> (1 << step)
    spare = tl.maximum(-TAPS + _KEY_BITS, 0)  # few taps leave low bits over, which spread the atomics
    key = (key ^ (_RUNS * _RUN - 1)) >> spare << spare  # outputs with few taps go last, to fill the GPU's tail
    key = (key + (tl.program_id(0) % length << spare) // length) * runs // _RUNS
    count, rank = scratch + tl.program_id(0) // length * runs * _RUN + key, tl.cumsum(lone.to(tl.int32), 0)
    leader = lone & (rank == 1)
    number = tl.atomic_add(count, tl.where(lone, tl.max(rank), 1), real & (leader | ~lone), sem="relaxed")
    tl.store(record, key, real)
    tl.store(record + rows, tl.where(lone, tl.max(tl.where(leader, number, 0)) + rank - 1, number), real)


@cuda_kernel
def _sum_bins(scratch: tl.tensor, totals: tl.int64) -> None:
    # Each count becomes the sum of those before it in its run of bins.
    run = scratch + tl.program_id(0) * _RUN + tl.arange(0, _RUN)
    counts = tl.load(run)
    tl.store(run, tl.cumsum(counts, 0) - counts)
    tl.store(scratch + totals + tl.program_id(0), tl.sum(counts))


@cuda_kernel
def _place(
    table: tl.pi32_t,
    schedule: tl.tensor,
    scratch: tl.tensor,
    rows: tl.int64,
    records: tl.int64,
    length: tl.int32,
    runs: tl.int32,
    lean: tl.int32,
    totals: tl.int64,
    TAPS: tl.constexpr,
) -> None:
    WORDS: tl.constexpr = (TAPS + 31) // 32
    i, segment = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK), tl.program_id(0) // length
    real, record, bit = i < rows, scratch + records + i, tl.arange(0, 32)[:, None]
    key = tl.load(record, real, 0)
    place = segment * length * _BLOCK + tl.load(record + rows, real, 0) + tl.load(scratch + segment * runs * _RUN + key)
    for run in tl.static_range(_RUNS - 1):
        place += tl.where(key // _RUN > run, tl.load(scratch + totals + segment * runs + run, run < runs, 0), 0)
    tl.store(schedule + place, i, real)
    links = schedule + rows + WORDS * strip_count(rows)
    for word in range(WORDS):
        used = tl.load(record + rows * (2 + word), real, 0)
        tl.atomic_or(schedule + rows + word * strip_count(rows) + place // STRIP, used, used != 0, sem="relaxed")
        if lean == 0:
            tap = 32 * word + bit
            j = tl.load(table + tap * rows + i[None, :], (tap < TAPS) & real[None, :], -1)
            tl.store(links + tap * rows + place[None, :], j, j >= 0)
