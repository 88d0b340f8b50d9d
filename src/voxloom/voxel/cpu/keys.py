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

_BLOCK = 131072  # rows with bounds of their own
_LANES = 64  # rows that are compared side by side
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
    flat, clouds = points.reshape(-1), _ONE_CLOUD if batch is None else batch.astype(np.int64, copy=False)
    blocks = rows // _BLOCK + 1
    bounds = np.empty((blocks, 2, 1 + axes), np.int64)
    parallel(_bound, blocks, flat, clouds, rule, grid.reciprocal, bounds)
    lows, highs = bounds[0].tolist() if blocks == 1 else (bounds[:, 0].min(0).tolist(), bounds[:, 1].max(0).tolist())
    packable = check_extent(caller, points, batch, grid, lows, highs)
    fields, shift, skipped = [(0, 0, 0)] * (1 + axes), 0, 1
    for column in (*range(1, 1 + axes), 0) if grid.backwards else range(axes, -1, -1):
        span = max(highs[column] - lows[column], 0)
        bits = span.bit_length()
        fields[column] = lows[column], shift, (1 << bits) - 1
        shift, skipped = shift + bits, skipped + (span << shift)
    if shift > 62 or not packable:
        table = np.column_stack([clouds if len(clouds) else np.zeros(rows), grid.cells(points)])
        inside, keys = ~np.isnan(table[:, 1]), np.full(rows, rows)
        table, keys[inside] = np.unique(table[inside].astype(np.int32), axis=0, return_inverse=True)
        return keys, rows, ((0, 0, 0),) * (1 + axes), table
    keys, packing = np.empty(rows, np.int64), tuple(fields)
    parallel(_pack, rows, flat, clouds, rule, grid.reciprocal, packing, skipped, keys, grain=_BLOCK // 4)
    return keys, skipped, (fields[0], *fields[:0:-1]) if grid.backwards else packing, None


@cpu_inline
def _cell(p: float, column: tuple[float, ...], reciprocal: bool) -> tuple[float, bool]:
    """A coordinate's cell, and whether it lies on the grid."""
    number = type(p)
    offset, scale = p - number(column[0]), number(column[1])
    cell = np.floor(offset * scale if reciprocal else offset / scale)
    return cell, (p >= number(column[2])) & (p <= number(column[3])) & (cell <= number(column[4]))


@cpu_inline
def _widen(flat: np.ndarray, base: int, count: int, lows: np.ndarray, highs: np.ndarray) -> None:
    for k in range(count):
        p, low, high = flat[np.uintp(base + k)], lows[k], highs[k]
        p += p - p  # an infinity becomes a NaN, which compares false
        lows[k], highs[k] = p if p < low else low, p if p > high else high


@cpu_kernel
def _bound(
    start: int, stop: int, flat: np.ndarray, batch: np.ndarray, rule: Rule, reciprocal: bool, bounds: np.ndarray
) -> None:
    # bounds[b] becomes the least and the greatest (cloud, *cell) in block b, with cells clamped to ±CELL_LIMIT.
    # Each axis is taken by itself, so the finite coordinates of a skipped point count too.
    number, axes = flat.dtype.type, len(rule)
    width, infinity = _LANES * axes, number(np.inf)
    lows, highs = np.empty(width, flat.dtype), np.empty(width, flat.dtype)
    for block in range(start, stop):
        first, last = block * _BLOCK, min((block + 1) * _BLOCK, len(flat) // axes)
        for k in range(width):
            lows[k], highs[k] = infinity, -infinity
        for base in range(first * axes, last * axes, width):
            _widen(flat, base, min(width, last * axes - base), lows, highs)
        least, greatest = (CELL_LIMIT, 0) if len(batch) else (0, 0)
        for i in range(np.uintp(first), np.uintp(last if len(batch) else 0)):
            least, greatest = min(least, batch[i]), max(greatest, batch[i])
        bounds[block, 0, 0], bounds[block, 1, 0] = least, greatest
        for axis in range(axes):
            low, high, column = infinity, -infinity, rule[axis]
            for k in range(axis, width, axes):
                low, high = min(low, lows[k]), max(high, highs[k])
            low = _cell(max(low, number(column[2])), column, reciprocal)[0]
            high = min(_cell(min(high, number(column[3])), column, reciprocal)[0], number(column[4]))
            bounds[block, 0, 1 + axis] = min(max(np.float64(low), -CELL_LIMIT), CELL_LIMIT)
            bounds[block, 1, 1 + axis] = min(max(np.float64(high), -CELL_LIMIT), CELL_LIMIT)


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
