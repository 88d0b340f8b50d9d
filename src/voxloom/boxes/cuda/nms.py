"""Suppression on CUDA, with no sweep on the host.

Boxes are taken best first, in rounds of ROUND. Those that a box kept in an earlier round removes are marked
suppressed. A bit mask then says which of the round's better boxes would remove each, and one program reduces it. The
mask has a fixed size, and the host waits once, for the count.
"""

import torch
import triton
import triton.language as tl

from voxloom.boxes.cuda.geometry import WORD, any_bits, load_frame, near_bits, overlap
from voxloom.primitives.cuda.bits import lowest_bit
from voxloom.runtime.launch import cdiv, cuda_kernel

ROUND, STEP = 4096, 256
SHARES = 64
"""The programs that share out the boxes kept so far, for each 32 of a round."""


def suppress_boxes(
    boxes: torch.Tensor, order: torch.Tensor, batch: torch.Tensor | None, *, threshold: float, bev: bool
) -> tuple[torch.Tensor]:
    total, words = order.shape[0], ROUND // WORD.value
    if not total:
        return (order,)
    kept, count = torch.empty_like(order), order.new_empty(1)
    mask = order.new_empty((min(total, ROUND), words), dtype=torch.int32)
    suppressed = order.new_zeros(total, dtype=torch.int8) if total > ROUND else None
    options = {"BEV": bev, "num_warps": 1, "enable_fp_fusion": False}
    for start in range(0, total, ROUND):
        size = min(total - start, ROUND)
        shared, tiles = (boxes, batch, order, start, size, threshold), cdiv(size, WORD.value)
        if start:
            _suppress_by_kept((tiles, SHARES), *shared, kept, count, suppressed, **options)
        _fill_mask((tiles, tiles), *shared, mask, WORDS=words, **options)
        _reduce_mask(1, mask, order, suppressed, kept, count, start, size, WORDS=words, STEP=STEP, num_warps=16)
    return (kept[: int(count)],)


@triton.jit
def _suppressors(
    boxes: tl.tensor,
    batch: tl.tensor,
    row: tl.tensor,
    frame: tl.tuple,
    better: tl.tensor,
    count: tl.tensor,
    allowed: tl.tensor,
    threshold: tl.tensor,
    BEV: tl.constexpr,
) -> tl.tensor:
    """A word for each box: of the `allowed` bits k, those where the box in row better[k] would remove it."""
    place = tl.arange(0, WORD)[:, None]
    near = allowed & near_bits(frame, boxes, tl.load(better + place, place < count, 0), place < count)
    found = tl.zeros_like(near)
    while any_bits(near):
        other, compared = tl.load(better + lowest_bit(near), near != 0, 0), near != 0
        if batch is not None:
            compared &= tl.load(batch + row) == tl.load(batch + other)
        iou = overlap(load_frame(boxes, other, compared, BEV), frame, True)
        found |= tl.where(iou > tl.full((), threshold, iou.dtype), near & -near, 0)
        near &= near - 1
    return found


@cuda_kernel
def _suppress_by_kept(
    boxes: tl.tensor,
    batch: tl.tensor,
    order: tl.tensor,
    start: tl.int32,
    size: tl.int32,
    threshold: tl.float64,
    kept: tl.tensor,
    count: tl.tensor,
    suppressed: tl.tensor,
    BEV: tl.constexpr,
) -> None:
    # Programs that suppress the same box write the same value.
    rank = tl.program_id(0) * WORD + tl.arange(0, WORD)
    row, total = tl.load(order + start + rank, rank < size, 0), tl.load(count).to(tl.int32)
    frame, removed = load_frame(boxes, row, rank < size, BEV), tl.zeros((WORD,), tl.int32)
    for first in range(tl.program_id(1) * WORD, total, tl.num_programs(1) * WORD):
        allowed = tl.where(removed == 0, -1, 0)
        removed |= _suppressors(boxes, batch, row, frame, kept + first, total - first, allowed, threshold, BEV)
    tl.store(suppressed + start + rank, 1, removed != 0)


@cuda_kernel
def _fill_mask(
    boxes: tl.tensor,
    batch: tl.tensor,
    order: tl.tensor,
    start: tl.int32,
    size: tl.int32,
    threshold: tl.float64,
    mask: tl.tensor,
    WORDS: tl.constexpr,
    BEV: tl.constexpr,
) -> None:
    # Bit k of mask[i, w] says that the box of rank 32 w + k, if kept, removes that of rank i. Words that lie wholly
    # past i are left unwritten.
    first = tl.program_id(1) * WORD
    if tl.program_id(1) <= tl.program_id(0):
        rank = tl.program_id(0) * WORD + tl.arange(0, WORD)
        row = tl.load(order + start + rank, rank < size, 0)
        frame = load_frame(boxes, row, rank < size, BEV)
        allowed = tl.where(rank - first < WORD, ~(tl.full((WORD,), -1, tl.int32) << rank % WORD), -1)
        bits = _suppressors(boxes, batch, row, frame, order + start + first, size - first, allowed, threshold, BEV)
        tl.store(mask + rank * WORDS + tl.program_id(1), bits, rank < size)


@triton.jit
def _packed(flags: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.reshape(flags, (STEP // WORD, WORD)) << tl.arange(0, WORD)[None, :], 1)


@cuda_kernel
def _reduce_mask(
    mask: tl.tensor,
    order: tl.tensor,
    suppressed: tl.tensor,
    kept: tl.tensor,
    count: tl.tensor,
    start: tl.int32,
    size: tl.int32,
    WORDS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    # STEP boxes at a time: those that an earlier step's survivors remove drop out. Among the rest, "kept unless a kept
    # box removes it" is applied until nothing changes; each pass fixes at least one more, and few are needed.
    SPAN: tl.constexpr = STEP // WORD
    word, own = tl.arange(0, WORDS), tl.arange(0, SPAN)
    survivors, total = tl.zeros((WORDS,), tl.int32), tl.load(count, start > 0, 0)
    for first in range(0, size, STEP):
        rank, done = first + tl.arange(0, STEP), first // WORD
        rows, present = mask + rank[:, None] * WORDS, rank[:, None] < size
        earlier = tl.load(rows + word[None, :], present & (word[None, :] < done), 0) & survivors[None, :]
        near = tl.load(rows + own[None, :] + done, present & (own[None, :] + done <= rank[:, None] // WORD), 0)
        alive = (rank < size) & (tl.max((earlier != 0).to(tl.int32), 1) == 0)
        if suppressed is not None:
            alive &= tl.load(suppressed + start + rank, rank < size, 1) == 0
        keep = alive.to(tl.int32)
        bits, changed = _packed(keep, STEP), tl.full((), 1, tl.int32)
        while changed > 0:
            keep = (alive & (tl.max(((near & bits[None, :]) != 0).to(tl.int32), 1) == 0)).to(tl.int32)
            fresh = _packed(keep, STEP)
            bits, changed = fresh, tl.max((fresh != bits).to(tl.int32))
        survivors |= tl.sum(tl.where(word[:, None] == own[None, :] + done, bits[None, :], 0), 1)
        tl.store(kept + total + tl.cumsum(keep, 0) - 1, tl.load(order + start + rank, rank < size), keep > 0)
        total += tl.sum(keep)
    tl.store(count, total)
