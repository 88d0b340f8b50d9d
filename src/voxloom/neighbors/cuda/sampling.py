"""Farthest points, with one program for each cloud.

A point's *reach* is its squared distance to the nearest sample, or -1 if it cannot be chosen. A small cloud keeps all
its reaches in registers. Any other is cut into buckets, which are nodes of its tree, and keeps the greatest reach of
each there: a new sample updates only the buckets that it comes nearer to.
"""

import torch
import triton
import triton.language as tl

from voxloom.neighbors.cuda.queries import whole_tree
from voxloom.neighbors.cuda.tree import INF, LEAF, NO_ROW, load_point
from voxloom.neighbors.cuda.walk import L2, cloud_span, distance_to, gap_to, load_four
from voxloom.neighbors.tree import BOX_VALUES, tree_sizes
from voxloom.runtime.launch import cdiv, cuda_kernel, next_power_of_2

WARPS = {1024: 4, 4096: 8, 16384: 16}
"""For each number of points that fits the registers."""

CHUNK, BUCKETS = 1024, 256


def farthest(
    points: torch.Tensor,
    batch: torch.Tensor | None,
    starts: torch.Tensor | None,
    *,
    clouds: int,
    count: int,
    ceiling: float,
    repeat: bool,
) -> tuple[torch.Tensor]:
    size, chosen = points.shape[-2], points.new_empty((clouds, count), dtype=torch.int64)
    shared = points, starts, chosen, size, count, ceiling
    block = next((block for block in WARPS if block >= size), None)
    if batch is None and block:
        _sample_all(clouds, *shared, REPEAT=repeat, BLOCK=block, num_warps=WARPS[block], enable_fp_fusion=False)
        return (chosen,)
    leaves, boxes, labels = whole_tree(points, batch)
    slots, width = tree_sizes(points.numel() // 3)[0], boxes.shape[0] // BOX_VALUES
    bucket = min(max(next_power_of_2(cdiv(size, BUCKETS - 1)), CHUNK), width * LEAF.value)
    tree = leaves, boxes, None if batch is None else labels, points.new_empty(slots), width, bucket
    _sample_buckets(
        clouds, *shared, *tree, REPEAT=repeat, CHUNK=CHUNK, BUCKETS=BUCKETS, num_warps=8, enable_fp_fusion=False
    )
    return (chosen,)


def farthest_in_matrix(
    distances: torch.Tensor, order: torch.Tensor, *, count: int, ceiling: float
) -> tuple[torch.Tensor]:
    clouds, size = distances.shape[:2]
    chosen, block = order.new_empty((clouds, count)), max(next_power_of_2(size), min(WARPS))
    _sample_matrix(clouds, distances, order, chosen, size, count, ceiling, BLOCK=block, num_warps=min(block // 256, 16))
    return (chosen,)


@triton.jit
def _lowered(
    reach: tl.tensor, point: tl.tuple, row: tl.tensor, query: tl.tuple, sample: tl.tensor, REPEAT: tl.constexpr
) -> tl.tensor:
    """The points' reaches once `sample`, which lies at `query`, has been chosen."""
    distance = distance_to(point, query, L2)
    reach = tl.where(distance < reach, distance, reach)
    return reach if REPEAT else tl.where(row == sample, -1, reach)


@triton.jit
def _farthest_of(reach: tl.tensor, row: tl.tensor) -> tl.tuple:
    most = tl.max(reach)
    return most, tl.min(tl.where((reach == most) & (reach >= 0), row, NO_ROW))


@cuda_kernel
def _sample_all(
    points: tl.tensor,
    starts: tl.tensor,
    chosen: tl.tensor,
    size: tl.int32,
    count: tl.int32,
    ceiling: tl.float64,
    REPEAT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    cloud, row = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    points += cloud * size * 3
    point = load_point(points, row, row < size)
    reach = tl.where(point[0] == point[0], tl.full((BLOCK,), ceiling, point[0].dtype), -1)
    sample = _farthest_of(reach, row)[1] if starts is None else tl.load(starts + cloud).to(tl.int32)
    for turn in range(count):
        tl.store(chosen + cloud * count + turn, tl.where(sample == NO_ROW, -1, sample))
        reach = _lowered(reach, point, row, load_point(points, sample, sample != NO_ROW), sample, REPEAT)
        sample = _farthest_of(reach, row)[1]


@cuda_kernel
def _sample_buckets(
    points: tl.tensor,
    starts: tl.tensor,
    chosen: tl.tensor,
    size: tl.int32,
    count: tl.int32,
    ceiling: tl.float64,
    leaves: tl.tensor,
    boxes: tl.tensor,
    clouds: tl.tensor,
    reaches: tl.tensor,
    width: tl.int32,
    bucket: tl.int32,
    REPEAT: tl.constexpr,
    CHUNK: tl.constexpr,
    BUCKETS: tl.constexpr,
) -> None:
    # Turn -1 has no sample yet: it visits every bucket to set the reaches, and so finds the first finite row.
    real: tl.constexpr = leaves.dtype.element_ty
    cloud, lane = tl.program_id(0), tl.arange(0, BUCKETS)
    if clouds is None:
        first, last, base = cloud * size, (cloud + 1) * size, cloud * size
    else:
        first, last = cloud_span(clouds, size, cloud)
        base = 0
    used = (lane <= (last - 1) // bucket - first // bucket) & (first < last)
    node = tl.where(used, width // (bucket // LEAF) + first // bucket + lane, 1)
    low, high = load_four(boxes, 2 * node), load_four(boxes, 2 * node + 1)
    far, far_row = tl.full((BUCKETS,), -1, real), tl.full((BUCKETS,), NO_ROW, tl.int32)
    sample = tl.full((), NO_ROW, tl.int32)
    for turn in range(-1, count):
        tl.store(chosen + cloud.to(tl.int64) * count + turn, tl.where(sample == NO_ROW, -1, sample - base), turn >= 0)
        query = load_point(points, sample, sample != NO_ROW)
        stale = used & ((turn < 0) | (gap_to(low, high, query, L2) < far) | ((far_row == sample) & (far >= 0)))
        if starts is not None:
            stale |= used & (turn == 0)
        current = tl.min(tl.where(stale, lane, BUCKETS))
        while current < BUCKETS:
            start = (first // bucket + current) * bucket
            stop = start + tl.minimum(bucket, last - start)
            best, best_row = tl.full((CHUNK,), -1, real), tl.full((CHUNK,), NO_ROW, tl.int32)
            for at in range(tl.maximum(start, first), stop, CHUNK):
                slot = at + tl.arange(0, CHUNK)
                point = load_four(leaves, tl.minimum(slot, stop - 1))
                fresh = tl.where((point[0] == point[0]) & (slot < stop), tl.full((CHUNK,), ceiling, real), -1)
                reach = tl.load(reaches + slot, (slot < stop) & (turn >= 0), fresh)
                reach = _lowered(reach, point, point[3], query, sample, REPEAT)
                tl.store(reaches + slot, reach, slot < stop)
                better = (reach > best) | ((reach == best) & (point[3] < best_row))
                best, best_row = tl.where(better, reach, best), tl.where(better, point[3], best_row)
            most, row = _farthest_of(best, best_row)
            far, far_row = tl.where(lane == current, most, far), tl.where(lane == current, row, far_row)
            current = tl.min(tl.where(stale & (lane > current), lane, BUCKETS))
        sample = _farthest_of(far, far_row)[1]
        if starts is not None:
            sample = tl.where(turn < 0, tl.load(starts + cloud).to(tl.int32), sample)


@cuda_kernel
def _sample_matrix(
    distances: tl.tensor,
    order: tl.tensor,
    chosen: tl.tensor,
    size: tl.int32,
    count: tl.int32,
    ceiling: tl.float64,
    BLOCK: tl.constexpr,
) -> None:
    cloud, place = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    column = tl.load(order + place, place < size, 0).to(tl.int32)
    reach, sample = tl.full((BLOCK,), ceiling, distances.dtype.element_ty), tl.zeros((), tl.int32)
    for turn in range(count):
        tl.store(chosen + cloud * count + turn, sample)
        distance = tl.load(distances + (cloud * size + tl.load(order + sample)) * size + column, place < size, -INF)
        reach = tl.where(distance < reach, distance, reach)
        sample = tl.min(tl.where(reach == tl.max(reach), place, BLOCK))
