"""Finding each point's cell, and sorting the points by it."""

import math
from functools import lru_cache

import torch
import triton
import triton.language as tl

from voxloom.primitives.cuda.lists import SUM, reduce_lists
from voxloom.runtime.launch import cdiv, cuda_kernel, next_power_of_2
from voxloom.voxel.grid import CELL_LIMIT, Grid, check_extent

_LIMIT = tl.constexpr(CELL_LIMIT)
_BLOCK = tl.constexpr(1024)
_PROGRAMS = tl.constexpr(1024)  # at most, so that each can add up the counts of those before it in one step


@lru_cache(64)
def _rule(grid: Grid, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(grid.table("float64" if dtype == torch.float64 else "float32")).to(device)


def _runs(rows: int) -> tuple[int, int]:
    """How many programs share the rows, and how many rows each takes."""
    run = max(cdiv(rows, _BLOCK.value * _PROGRAMS.value), 1) * _BLOCK.value
    return cdiv(rows, run), run


def sort_into_voxels(
    points: torch.Tensor, batch: torch.Tensor | None, *, caller: str, grid: Grid, means: bool
) -> tuple[torch.Tensor, ...]:
    rows, axes = points.shape
    programs, run = _runs(rows)
    tallies = points.new_full((2 * axes + 3,), -CELL_LIMIT, dtype=torch.int32)  # the bounds, then the count of voxels
    cells, keys, volume = _keys(points, batch, tallies, caller, grid)
    keys, wide_order = keys.sort(stable=True)
    starts, order, inverse = cells.new_empty(programs), cells.new_empty(rows), cells.new_empty(rows)
    _count_voxels(programs, keys, starts, tallies, rows, run, volume, SLOT=2 * axes + 2)
    voxels = tallies.tolist()[-1] + CELL_LIMIT
    splits = cells.new_empty(voxels + 1) if voxels else cells.new_zeros(1)
    _number_voxels(programs, keys, wide_order, starts, splits, order, inverse, rows, run, volume)
    coords, clouds, counts = cells.new_empty((voxels, axes)), cells.new_empty(voxels), cells.new_empty(voxels)
    _describe_voxels(cdiv(voxels, 256), cells, splits, order, coords, clouds, counts, voxels, AXES=axes)
    groups = splits, order, inverse, coords, clouds, counts
    return (*groups, reduce_lists(SUM, points, splits, order, row_counts=counts)) if means else groups


def _keys(
    points: torch.Tensor, batch: torch.Tensor | None, bounds: torch.Tensor, caller: str, grid: Grid
) -> tuple[torch.Tensor, torch.Tensor, int]:
    """Return each point's (cloud, *cell), keys that sort as those do, and the key of skipped points, above the rest."""
    rows, axes = points.shape
    programs, run = _runs(rows)
    cells = points.new_empty((rows, 1 + axes), dtype=torch.int32)
    arrays = points, batch, _rule(grid, points.dtype, points.device), cells, bounds
    layout = {"AXES": axes, "COLUMNS": next_power_of_2(1 + axes), "BACKWARDS": grid.backwards}
    _locate(programs, *arrays, rows, run, **layout, RECIPROCAL=grid.reciprocal, num_warps=8)
    maxima = bounds.tolist()
    negated, highs = maxima[: 1 + axes], maxima[1 + axes : -1]
    check_extent(caller, points, batch, grid, [-low for low in negated], highs)
    volume = math.prod([max(high + low + 1, 0) for low, high in zip(negated, highs)])
    if volume >= 2**63:
        return cells, torch.where(cells[:, 0] < 0, rows, cells.unique(dim=0, return_inverse=True)[1]), rows
    keys = cells.new_empty(rows, dtype=torch.int32 if volume < 2**31 else torch.int64)  # half the passes of the sort
    _pack(cdiv(rows, _BLOCK.value), cells, bounds, keys, rows, volume, AXES=axes)
    return cells, keys, volume


@cuda_kernel
def _locate(
    points: tl.tensor,
    batch: tl.tensor,
    rule: tl.tensor,
    cells: tl.tensor,
    bounds: tl.tensor,
    rows: tl.int32,
    run: tl.int32,
    AXES: tl.constexpr,
    COLUMNS: tl.constexpr,
    BACKWARDS: tl.constexpr,
    RECIPROCAL: tl.constexpr,
) -> None:
    # `rule` is Grid.table. Column 0 of a tile is the cloud, and the next AXES are the cell; a skipped row is all -1.
    # `bounds` gathers the maxima of -cells and of cells over the other rows. Whatever is out of range becomes _LIMIT.
    column = tl.arange(0, COLUMNS)[None, :]
    axis, spatial = AXES - column if BACKWARDS else column - 1, (column > 0) & (column <= AXES)
    origin, scale = tl.load(rule + axis, spatial, 0), tl.load(rule + AXES + axis, spatial, 1)
    least, greatest = tl.load(rule + 2 * AXES + axis, spatial, 0), tl.load(rule + 3 * AXES + axis, spatial, 0)
    last = tl.load(rule + 4 * AXES + axis, spatial, 0)
    negated = tl.full((_BLOCK, COLUMNS), -_LIMIT, tl.int32)
    highs = negated
    for done in range(0, run, _BLOCK):
        i = tl.program_id(0).to(tl.int64) * run + done + tl.arange(0, _BLOCK)[:, None]
        p = tl.load(points + i * AXES + axis, (i < rows) & spatial, 0)
        if RECIPROCAL:
            cell = (p - origin) * scale
        elif p.dtype.is_fp32():  # where the operator is only approximate
            cell = tl.div_rn(p - origin, tl.broadcast_to(scale, p.shape))
        else:
            cell = (p - origin) / scale
        cell = tl.floor(cell)
        within = (p >= least) & (p <= greatest) & (cell <= last)
        inside = (tl.min(within.to(tl.int32), 1, keep_dims=True) > 0) & (i < rows)
        fits = tl.abs(cell) < 2147483648.0
        entry = tl.maximum(tl.where(fits, tl.where(fits, cell, 0).to(tl.int32), _LIMIT), -_LIMIT)
        if batch is not None:
            cloud = tl.load(batch + i, i < rows, 0).to(tl.int64)
            entry = tl.where(column == 0, tl.where((cloud >= 0) & (cloud < _LIMIT), cloud, _LIMIT).to(tl.int32), entry)
        tl.store(cells + i * (1 + AXES) + column, tl.where(inside, entry, -1), (i < rows) & (column <= AXES))
        counted = inside | ((column == 0) & (i < rows))
        negated = tl.maximum(negated, tl.where(counted, -entry, -_LIMIT))
        highs = tl.maximum(highs, tl.where(counted, entry, -_LIMIT))
    tl.atomic_max(bounds + column, tl.max(negated, 0, keep_dims=True), column <= AXES, sem="relaxed")
    tl.atomic_max(bounds + 1 + AXES + column, tl.max(highs, 0, keep_dims=True), column <= AXES, sem="relaxed")


@cuda_kernel
def _pack(
    cells: tl.tensor, bounds: tl.tensor, keys: tl.tensor, rows: tl.int32, volume: tl.int64, AXES: tl.constexpr
) -> None:
    i = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    key = tl.zeros((_BLOCK,), tl.int64)
    for column in tl.static_range(1 + AXES):
        negated, high = tl.load(bounds + column).to(tl.int64), tl.load(bounds + 1 + AXES + column).to(tl.int64)
        key = key * (high + negated + 1) + negated + tl.load(cells + i * (1 + AXES) + column, i < rows, 0)
    tl.store(keys + i, tl.where(tl.load(cells + i * (1 + AXES), i < rows, 0) < 0, volume, key), i < rows)


@triton.jit
def _opens_voxel(keys: tl.tensor, i: tl.tensor, rows: tl.tensor, volume: tl.tensor) -> tl.tuple:
    """Whether each sorted position holds a point that is not skipped, and whether it is the first of its voxel."""
    key = tl.load(keys + i, i < rows, 0)
    kept = (i < rows) & (key.to(tl.int64) < volume)
    return kept, (kept & (key != tl.load(keys + i - 1, kept & (i > 0), -1))).to(tl.int32)


@cuda_kernel
def _count_voxels(
    keys: tl.tensor,
    starts: tl.tensor,
    tallies: tl.tensor,
    rows: tl.int32,
    run: tl.int32,
    volume: tl.int64,
    SLOT: tl.constexpr,
) -> None:
    # starts[p] is the number of voxels that start in the run of program p. Their sum is added to the tallies.
    count = tl.zeros((_BLOCK,), tl.int32)
    for done in range(0, run, _BLOCK):
        i = tl.program_id(0).to(tl.int64) * run + done + tl.arange(0, _BLOCK)
        count += _opens_voxel(keys, i, rows, volume)[1]
    total = tl.sum(count)
    tl.store(starts + tl.program_id(0), total)
    tl.atomic_add(tallies + SLOT, total, sem="relaxed")


@cuda_kernel
def _number_voxels(
    keys: tl.tensor,
    wide_order: tl.tensor,
    starts: tl.tensor,
    splits: tl.tensor,
    order: tl.tensor,
    inverse: tl.tensor,
    rows: tl.int32,
    run: tl.int32,
    volume: tl.int64,
) -> None:
    others = tl.arange(0, _PROGRAMS)
    before = tl.sum(tl.load(starts + others, others < tl.program_id(0), 0))
    for done in range(0, run, _BLOCK):
        i = tl.program_id(0).to(tl.int64) * run + done + tl.arange(0, _BLOCK)
        kept, opens = _opens_voxel(keys, i, rows, volume)
        voxel, row = before - 1 + tl.cumsum(opens, 0), tl.load(wide_order + i, i < rows, 0)
        tl.store(order + i, row, i < rows)
        tl.store(inverse + row, tl.where(kept, voxel, -1), i < rows)
        tl.store(splits + voxel, i, opens > 0)
        tl.store(splits + voxel + 1, i + 1, kept & ~_opens_voxel(keys, i + 1, rows, volume)[0])
        before += tl.sum(opens)


@cuda_kernel
def _describe_voxels(
    cells: tl.tensor,
    splits: tl.tensor,
    order: tl.tensor,
    coords: tl.tensor,
    batch: tl.tensor,
    counts: tl.tensor,
    voxels: tl.int32,
    AXES: tl.constexpr,
) -> None:
    v = tl.program_id(0).to(tl.int64) * 256 + tl.arange(0, 256)
    real = v < voxels
    first = tl.load(splits + v, real, 0)
    cell = cells + tl.load(order + first, real, 0).to(tl.int64) * (1 + AXES)
    tl.store(counts + v, tl.load(splits + v + 1, real, 0) - first, real)
    tl.store(batch + v, tl.load(cell, real), real)
    for axis in tl.static_range(AXES):
        tl.store(coords + v * AXES + axis, tl.load(cell + 1 + axis, real), real)
