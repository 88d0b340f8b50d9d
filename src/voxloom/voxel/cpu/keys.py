"""Giving each point a key that sorts as its (cloud, *cell) does."""

from functools import lru_cache

import numpy as np

from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.voxel.grid import CELL_LIMIT, Grid, check_extent

# Kernels take what belongs to an axis in tuples, whose length the compiler knows: it unrolls the loop over axes,
# and can then vectorise the one over points.
Rule = tuple[tuple[float, ...], ...]
"""For each axis, its column of `Grid.table`."""

Fields = tuple[tuple[int, int, int], ...]
"""For each column of (cloud, *cell): its least value, and the shift and mask of its bits in a key."""

_BLOCK = 65536  # rows with bounds of their own
_ONE_CLOUD = np.empty(0, np.int64)


@lru_cache(64)
def _rule(grid: Grid, dtype: np.dtype) -> Rule:
    return tuple(map(tuple, grid.table(dtype.name).T.tolist()))


def voxel_keys(
    points: np.ndarray, batch: np.ndarray | None, caller: str, grid: Grid
) -> tuple[np.ndarray, int, Fields, np.ndarray | None]:
    """Return the keys, the key of skipped points, which is above the rest, and the fields that unpack a key.

    Where 63 bits are too few, the keys are rows of a table of (cloud, *cell), which comes last.
    """
    (rows, axes), rule = points.shape, _rule(grid, points.dtype)
    clouds = _ONE_CLOUD if batch is None else batch.astype(np.int64, copy=False)
    blocks = rows // _BLOCK + 1
    bounds = np.empty((blocks, 2, 1 + axes), np.int64)
    parallel(_bound, blocks, points, clouds, rule, grid.reciprocal, bounds)
    lows, highs = bounds[0].tolist() if blocks == 1 else (bounds[:, 0].min(0).tolist(), bounds[:, 1].max(0).tolist())
    check_extent(caller, points, batch, grid, lows, highs)
    fields, shift, skipped = [(0, 0, 0)] * (1 + axes), 0, 1
    for column in (*range(1, 1 + axes), 0) if grid.backwards else range(axes, -1, -1):
        span = max(highs[column] - lows[column], 0)
        bits = span.bit_length()
        fields[column] = lows[column], shift, (1 << bits) - 1
        shift, skipped = shift + bits, skipped + (span << shift)
    if shift > 62:
        table = np.column_stack([clouds if len(clouds) else np.zeros(rows), grid.cells(points)])
        inside, keys = ~np.isnan(table[:, 1]), np.full(rows, rows)
        table, keys[inside] = np.unique(table[inside].astype(np.int32), axis=0, return_inverse=True)
        return keys, rows, ((0, 0, 0),) * (1 + axes), table
    keys, packing = np.empty(rows, np.int64), tuple(fields)
    parallel(_pack, rows, points.reshape(-1), clouds, rule, grid.reciprocal, packing, skipped, keys, grain=_BLOCK)
    return keys, skipped, (fields[0], *fields[:0:-1]) if grid.backwards else packing, None


@cpu_inline
def _cell(p: float, column: tuple[float, ...], reciprocal: bool) -> tuple[float, bool]:
    """A coordinate's cell, and whether it lies on the grid."""
    number = type(p)
    offset, scale = p - number(column[0]), number(column[1])
    cell = np.floor(offset * scale if reciprocal else offset / scale)
    return cell, (p >= number(column[2])) & (p <= number(column[3])) & (cell <= number(column[4]))


@cpu_kernel
def _bound(
    start: int, stop: int, points: np.ndarray, batch: np.ndarray, rule: Rule, reciprocal: bool, bounds: np.ndarray
) -> None:
    # bounds[b] becomes the least and the greatest (cloud, *cell) in block b, clamped to ±CELL_LIMIT.
    axes = len(rule)
    box = np.empty(2 * axes, points.dtype)
    for block in range(start, stop):
        least, greatest = CELL_LIMIT, -CELL_LIMIT
        for axis in range(axes):
            box[axis], box[axes + axis] = np.inf, -np.inf
        for i in range(np.uintp(block * _BLOCK), np.uintp(min((block + 1) * _BLOCK, len(points)))):
            cloud = batch[i] if len(batch) else 0
            enclosed = (cloud >= least) & (cloud <= greatest)
            for axis in range(axes):
                enclosed &= (points[i, axis] >= box[axis]) & (points[i, axis] <= box[axes + axis])
            if enclosed:
                continue
            inside = True
            for axis in range(axes):
                inside &= _cell(points[i, axis], rule[axis], reciprocal)[1]
            if inside:
                least, greatest = min(least, cloud), max(greatest, cloud)
                for axis in range(axes):
                    box[axis], box[axes + axis] = (
                        min(box[axis], points[i, axis]),
                        max(box[axes + axis], points[i, axis]),
                    )
        bounds[block, 0, 0], bounds[block, 1, 0] = least, greatest
        for axis in range(axes):
            for side in range(2):
                cell = np.float64(_cell(box[side * axes + axis], rule[axis], reciprocal)[0])
                bounds[block, side, 1 + axis] = min(max(cell, -CELL_LIMIT), CELL_LIMIT)


@cpu_kernel
def _pack(
    start: int,
    stop: int,
    flat: np.ndarray,
    batch: np.ndarray,
    rule: Rule,
    reciprocal: bool,
    fields: Fields,
    skipped: int,
    keys: np.ndarray,
) -> None:
    axes = np.uintp(len(rule))
    for i in range(np.uintp(start), np.uintp(stop)):
        key, inside = 0, True
        for axis in range(len(rule)):
            cell, within = _cell(flat[i * axes + np.uintp(axis)], rule[axis], reciprocal)
            key |= (np.int32(cell if within else type(cell)(0)) - fields[1 + axis][0]) << fields[1 + axis][1]
            inside &= within
        keys[i] = key if inside else skipped
    if len(batch):
        for i in range(np.uintp(start), np.uintp(stop)):
            keys[i] = skipped if keys[i] == skipped else keys[i] | (batch[i] - fields[0][0]) << fields[0][1]
