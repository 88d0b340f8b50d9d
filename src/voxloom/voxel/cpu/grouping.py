"""Finding each point's cell, and sorting the points by it."""

from functools import lru_cache

import numpy as np

from voxloom.keys.cpu import sort_keys
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.simd import prefetch
from voxloom.runtime.threads import parallel
from voxloom.voxel.grid import CELL_LIMIT, Grid

_BLOCK = 16384  # rows with a partial result of their own
_AHEAD = 24  # rows between a prefetch and its use
_ONE_CLOUD = np.empty(0, np.int64)

# Kernels take an entry per axis in tuples, whose length is a constant to the compiler, which then unrolls the loops.
Axes = tuple[float, ...]


@lru_cache(64)
def _rule(grid: Grid, dtype: np.dtype) -> tuple[Axes, ...]:
    return tuple(tuple(row) for row in grid.table(dtype.name))


def locate_cells(points: np.ndarray, batch: np.ndarray | None, *, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    rows, axes = points.shape
    blocks = rows // _BLOCK + 1
    cells, bounds = np.empty((rows, 1 + axes), np.int32), np.empty((blocks, 2, 1 + axes), np.int32)
    clouds = _ONE_CLOUD if batch is None else batch.astype(np.int64, copy=False)
    parallel(
        _locate, blocks, points, clouds, *_rule(grid, points.dtype), grid.reciprocal, grid.backwards, cells, bounds
    )
    return cells, bounds[0] if blocks == 1 else bounds.max(0)


@cpu_kernel
def _locate(
    start: int,
    stop: int,
    points: np.ndarray,
    batch: np.ndarray,
    origin: Axes,
    scale: Axes,
    least: Axes,
    greatest: Axes,
    last: Axes,
    reciprocal: bool,
    backwards: bool,
    cells: np.ndarray,
    bounds: np.ndarray,
) -> None:
    axes, limit = len(origin), float(CELL_LIMIT)
    for block in range(np.uintp(start), np.uintp(stop)):
        first = np.intp(block) * _BLOCK
        for column in range(1 + axes):
            bounds[block, 0, column] = bounds[block, 1, column] = -CELL_LIMIT
        for i in range(np.uintp(first), np.uintp(min(first + _BLOCK, len(points)))):
            inside = True
            for axis in range(axes):
                p = points[i, axis]
                cell = np.floor((p - origin[axis]) * scale[axis] if reciprocal else (p - origin[axis]) / scale[axis])
                inside &= (p >= least[axis]) & (p <= greatest[axis]) & (not cell > last[axis])
                clamped = np.float64(cell) if cell < limit else limit
                cells[i, axes - axis if backwards else 1 + axis] = np.int32(clamped if clamped > -limit else -limit)
            cloud = batch[i] if len(batch) else 0
            cells[i, 0] = cloud if 0 <= cloud < CELL_LIMIT else CELL_LIMIT
            for column in range(1 + axes):
                if not inside:
                    cells[i, column] = -1
                    continue
                if -cells[i, column] > bounds[block, 0, column]:
                    bounds[block, 0, column] = -cells[i, column]
                if cells[i, column] > bounds[block, 1, column]:
                    bounds[block, 1, column] = cells[i, column]


def group_cells(cells: np.ndarray, bounds: np.ndarray, *, volume: int) -> tuple[np.ndarray, ...]:
    rows, blocks = len(cells), len(cells) // _BLOCK + 1
    # A skipped point's key is `volume`, above all others.
    if volume < 2**63:
        keys = np.empty(rows, np.int64)
        negated, highs = bounds.tolist()
        parallel(_pack, rows, cells, tuple(negated), tuple(highs), volume, keys, grain=4 * _BLOCK)
    else:
        volume = rows
        keys = np.where(cells[:, 0] < 0, volume, np.unique(cells, axis=0, return_inverse=True)[1].reshape(-1))
    keys, order = sort_keys(keys, volume.bit_length())
    kept, firsts = int(keys.searchsorted(volume)), np.empty(blocks + 1, np.int32)
    voxels = _count_voxels(keys, kept, firsts)
    splits, inverse = np.empty(voxels + 1, np.int32), np.empty(rows, np.int32)
    coords, batch = np.empty((voxels, cells.shape[1] - 1), np.int32), np.empty(voxels, np.int32)
    splits[voxels] = kept
    parallel(_number_voxels, blocks, keys, order, kept, firsts, cells, splits, inverse, coords, batch)
    return splits, order, inverse, coords, batch, splits[1:] - splits[:-1]


@cpu_kernel
def _pack(
    start: int,
    stop: int,
    cells: np.ndarray,
    negated: tuple[int, ...],
    highs: tuple[int, ...],
    volume: int,
    keys: np.ndarray,
) -> None:
    for i in range(np.uintp(start), np.uintp(stop)):
        key = 0
        for column in range(len(highs)):
            key = key * (highs[column] + negated[column] + 1) + cells[i, column] + negated[column]
        keys[i] = volume if cells[i, 0] < 0 else key


@cpu_kernel
def _count_voxels(keys: np.ndarray, kept: int, firsts: np.ndarray) -> int:
    # firsts[b] becomes the number of voxels that start before block b.
    total = firsts[0] = 0
    for block in range(len(firsts) - 1):
        total += block == 0 and kept > 0
        for i in range(np.uintp(max(block * _BLOCK, 1)), np.uintp(min((block + 1) * _BLOCK, kept))):
            total += keys[i] != keys[i - np.uintp(1)]
        firsts[block + 1] = total
    return total


@cpu_kernel
def _number_voxels(
    start: int,
    stop: int,
    keys: np.ndarray,
    order: np.ndarray,
    kept: int,
    firsts: np.ndarray,
    cells: np.ndarray,
    splits: np.ndarray,
    inverse: np.ndarray,
    coords: np.ndarray,
    batch: np.ndarray,
) -> None:
    begin, end, rows = start * _BLOCK, min(stop * _BLOCK, len(order)), len(order)
    voxel, final = firsts[start] - 1, firsts[stop] - 1
    previous = keys[begin - 1] if 0 < begin <= kept else -1
    for i in range(np.uintp(begin), np.uintp(min(end, kept))):
        prefetch(inverse, order[np.uintp(min(np.intp(i) + _AHEAD, rows - 1))])
        # Without a branch, which would often be mispredicted: the last store to an entry is at its voxel's start.
        if voxel < final:
            splits[np.uintp(voxel + 1)] = i
        voxel += keys[i] != previous
        inverse[np.uintp(order[i])], previous = voxel, keys[i]
    for i in range(np.uintp(max(begin, kept)), np.uintp(end)):
        inverse[np.uintp(order[i])] = -1
    for v in range(np.uintp(firsts[start]), np.uintp(firsts[stop])):
        prefetch(cells, order[np.uintp(splits[np.uintp(min(np.intp(v) + _AHEAD, final))])] * cells.shape[1])
        row = np.uintp(order[np.uintp(splits[v])])
        batch[v] = cells[row, 0]
        for axis in range(coords.shape[1]):
            coords[v, axis] = cells[row, 1 + axis]
