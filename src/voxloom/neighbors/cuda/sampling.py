"""Farthest points.

A point's *distance* is its squared distance to the nearest sample, or -1 if it cannot be chosen. One program samples a
small cloud in its registers. A larger one is sampled in rounds, and as exactly:

1. `_nominate`, over the whole GPU, lowers all distances by the last round's samples. Each of the cloud's `GROUPS`
   groups of points then names its `TOP` farthest as candidates, and the farthest of the rest as a bound.
2. `_sample` samples the candidates alone, for as long as the farthest of them beats every bound. Distances only fall,
   so no other point can be farther.

Far points lie all over a cloud, and so 4,096 samples of a scan take fewer than a hundred rounds.
"""

import torch
import triton
import triton.language as tl

from voxloom.neighbors.cuda.tree import INF, NO_ROW, load_point
from voxloom.neighbors.cuda.walk import L2, distance_to
from voxloom.runtime.launch import cdiv, cuda_kernel, next_power_of_2

WARPS = {1024: 4, 4096: 8, 16384: 16}
"""For each number of points that one program can sample. The last spills registers, and pays for a few samples only."""

GROUPS, TOP = 128, 8
GROUP_BLOCKS = 128, 1024  # the points of a small and of a large group that are lowered at once
_ROUNDS = 16  # between looks at the progress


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
    size, order, splits = points.shape[-2], None, None
    may_wait = not (points.is_cuda and torch.cuda.is_current_stream_capturing())
    if batch is not None:
        labels, order = batch.sort(stable=True)
        splits = torch.searchsorted(labels, torch.arange(clouds + 1, device=batch.device))
        size = int(splits.diff().max()) if may_wait else size
    chosen = points.new_full((clouds, count), -1, dtype=torch.int64)
    arrays, sizes = (points, order, splits, chosen), (size, count, ceiling)
    options = {"REPEAT": repeat, "enable_fp_fusion": False}
    if block := next((block for block in WARPS if block >= size and (block <= 4096 or count <= 96)), None):
        sample = _sample.variant(BLOCK=block, GROUPS=0, num_warps=WARPS[block], **options)
        sample(clouds, *arrays, starts, None, None, None, *sizes)
        return (chosen,)
    block, entries = GROUP_BLOCKS[size > 2 * GROUP_BLOCKS[0] * GROUPS], clouds * GROUPS * (TOP + 1)
    nominate = _nominate.variant(BLOCK=block, GROUPS=GROUPS, TOP=TOP, num_warps=cdiv(block, 256), **options)
    sample = _sample.variant(BLOCK=GROUPS * TOP, GROUPS=GROUPS, num_warps=4, **options)
    progress = chosen.new_zeros((clouds, 2), dtype=torch.int32)
    distances = points.new_empty(points.numel() // 3 + clouds * GROUPS)
    state = progress, points.new_empty(entries), progress.new_empty(entries)
    for rounds in range(1, count + 1):  # each takes a sample at least, and does nothing for a cloud that has all
        nominate(clouds * GROUPS, *arrays, distances, *state, *sizes)
        sample(clouds, *arrays, starts, *state, *sizes)
        if may_wait and rounds % _ROUNDS == 0 and all(done == count for _, done in progress.tolist()):
            break
    return (chosen,)


def farthest_in_matrix(
    distances: torch.Tensor, order: torch.Tensor, *, count: int, ceiling: float
) -> tuple[torch.Tensor]:
    clouds, size = distances.shape[:2]
    chosen, block = order.new_empty((clouds, count)), max(next_power_of_2(size), 1024)
    _sample_matrix(clouds, distances, order, chosen, size, count, ceiling, BLOCK=block, num_warps=min(block // 256, 16))
    return (chosen,)


@triton.jit
def _open_cloud(points: tl.tensor, splits: tl.tensor, size: tl.tensor, cloud: tl.tensor) -> tl.tuple:
    """The points from which a cloud's rows count, the place of its first point among all clouds', and its size."""
    if splits is None:
        return points + cloud * size * 3, cloud * size, size
    else:
        first = tl.load(splits + cloud)
        return points, first, (tl.load(splits + cloud + 1) - first).to(tl.int32)


@triton.jit
def _load_members(
    points: tl.tensor, order: tl.tensor, first: tl.tensor, member: tl.tensor, live: tl.tensor, ceiling: tl.tensor
) -> tl.tuple:
    """The rows of some of a cloud's points, their positions, and their distances before any sample."""
    row = (member if order is None else tl.load(order + first + member, live, 0)).to(tl.int32)
    x, y, z = load_point(points, row, live)
    point = tl.where(x == x, x, 0), tl.where(x == x, y, 0), tl.where(x == x, z, 0)
    return row, point, tl.where(x == x, tl.full(x.shape, ceiling, x.dtype), -1)


@triton.jit
def _lowered(
    distance: tl.tensor, point: tl.tuple, row: tl.tensor, points: tl.tensor, sample: tl.tensor, REPEAT: tl.constexpr
) -> tl.tensor:
    """The points' distances once the row `sample` has been chosen."""
    at = points + sample.to(tl.int64) * 3
    distance = tl.minimum(distance, distance_to(point, (tl.load(at), tl.load(at + 1), tl.load(at + 2)), L2))
    return distance if REPEAT else tl.where(row == sample, -1, distance)


@triton.jit
def _farthest_of(distance: tl.tensor, row: tl.tensor) -> tl.tuple:
    """The greatest distance and the lowest row that has it. As integers, a warp compares them in one instruction."""
    bits = distance.to(tl.int64 if distance.dtype == tl.float64 else tl.int32, bitcast=True)
    most = tl.max(bits)
    return most.to(distance.dtype, bitcast=True), tl.min(tl.where(bits == most, row, NO_ROW))


@triton.jit
def _beats(distance: tl.tensor, row: tl.tensor, other: tl.tensor, other_row: tl.tensor) -> tl.tensor:
    return (distance > other) | ((distance == other) & (row < other_row))


@cuda_kernel
def _nominate(
    points: tl.tensor,
    order: tl.tensor,
    splits: tl.tensor,
    chosen: tl.tensor,
    distances: tl.tensor,
    progress: tl.tensor,
    candidates: tl.tensor,
    candidate_rows: tl.tensor,
    size: tl.int32,
    count: tl.int32,
    ceiling: tl.float64,
    REPEAT: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP: tl.constexpr,
) -> None:
    # A program owns a group: one point of each run of GROUPS, at a scrambled place so that it is no one region.
    # `progress` has the first of the last round's samples, and their end. A cloud's `candidates` are (TOP + 1, GROUPS).
    cloud, group = (tl.program_id(0) // GROUPS).to(tl.int64), tl.program_id(0) % GROUPS
    applied, done = tl.load(progress + 2 * cloud), tl.load(progress + 2 * cloud + 1)
    if done == count:
        return
    points, first, size = _open_cloud(points, splits, size, cloud)
    runs = tl.cdiv(size, GROUPS)
    distances += first + cloud * GROUPS + group * runs
    best, best_row = tl.full((BLOCK,), -1, points.dtype.element_ty), tl.full((BLOCK,), NO_ROW, tl.int32)
    second, second_row = best, best_row  # a lane nominates only its best, so its second best counts towards the bound
    for start in range(0, runs, BLOCK):
        run = start + tl.arange(0, BLOCK)
        member = run.to(tl.int64) * GROUPS + (group + (run * 0x2C1B3C6D >> 16) & GROUPS - 1)
        row, point, distance = _load_members(points, order, first, member, member < size, ceiling)
        distance = tl.load(distances + run, (run < runs) & (done > 0), distance)
        for turn in range(applied, done, 8):
            for ahead in tl.static_range(8):  # so that their loads overlap
                sample = tl.load(chosen + cloud * count + tl.minimum(turn + ahead, done - 1)).to(tl.int32)
                distance = _lowered(distance, point, row, points, sample, REPEAT)
        tl.store(distances + run, distance, run < runs)
        wins = distance > best
        loser, loser_row = tl.where(wins, best, distance), tl.where(wins, best_row, row)
        best, best_row = tl.where(wins, distance, best), tl.where(wins, row, best_row)
        wins = _beats(loser, loser_row, second, second_row)
        second, second_row = tl.where(wins, loser, second), tl.where(wins, loser_row, second_row)
    for rank in range(TOP + 1):
        if rank == TOP:
            best, best_row = tl.where(best < 0, second, best), tl.where(best < 0, second_row, best_row)
        most, most_row = _farthest_of(best, best_row)
        tl.store(candidates + (cloud * (TOP + 1) + rank) * GROUPS + group, most)
        tl.store(candidate_rows + (cloud * (TOP + 1) + rank) * GROUPS + group, most_row)
        best = tl.where(best_row == most_row, -1, best)


@cuda_kernel
def _sample(
    points: tl.tensor,
    order: tl.tensor,
    splits: tl.tensor,
    chosen: tl.tensor,
    starts: tl.tensor,
    progress: tl.tensor,
    candidates: tl.tensor,
    candidate_rows: tl.tensor,
    size: tl.int32,
    count: tl.int32,
    ceiling: tl.float64,
    REPEAT: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    # A program owns a cloud. Without `progress`, all its points are candidates, and there is no bound.
    cloud, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    points, first, size = _open_cloud(points, splits, size, cloud)
    if progress is None:
        row, point, distance = _load_members(points, order, first, lane, lane < size, ceiling)
        bound, bound_row, done = tl.full((), -1, distance.dtype), tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    else:
        at, done = cloud * (BLOCK + GROUPS), tl.load(progress + 2 * cloud + 1)
        distance, rest = tl.load(candidates + at + lane), at + BLOCK + tl.arange(0, GROUPS)
        row, point, _ = _load_members(points, None, first, tl.load(candidate_rows + at + lane), distance >= 0, ceiling)
        bound, bound_row = _farthest_of(tl.load(candidates + rest), tl.load(candidate_rows + rest))
    most, sample = _farthest_of(distance, row)
    if starts is not None:
        sample = tl.where(done == 0, tl.load(starts + cloud).to(tl.int32), sample)
    turn, going = done, most >= 0
    exhausted = ~going
    while going & (turn < count):
        tl.store(chosen + cloud * count + turn, sample)
        distance = _lowered(distance, point, row, points, sample, REPEAT)
        most, sample = _farthest_of(distance, row)
        turn, going = turn + 1, (most >= 0) & _beats(most, sample, bound, bound_row)
    if progress is not None:
        tl.debug_barrier()  # every warp has read it
        tl.store(progress + 2 * cloud, done)
        tl.store(progress + 2 * cloud + 1, tl.where(exhausted, count, turn))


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
    nearest, sample = tl.full((BLOCK,), ceiling, distances.dtype.element_ty), tl.zeros((), tl.int32)
    for turn in range(count):
        tl.store(chosen + cloud * count + turn, sample)
        distance = tl.load(distances + (cloud * size + tl.load(order + sample)) * size + column, place < size, -INF)
        nearest = tl.where(distance < nearest, distance, nearest)
        sample = tl.min(tl.where(nearest == tl.max(nearest), place, BLOCK))
