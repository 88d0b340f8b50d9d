"""Giving each point a key that sorts as its (cloud, *cell) does."""

from functools import lru_cache

import numpy as np

from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.voxel.extent import check_extent, ranked_keys
from voxloom.voxel.grid import CELL_LIMIT, Grid

# `_pack` takes what belongs to an axis in tuples, whose length the compiler knows: it unrolls the loop over axes,
# and can then vectorise the one over points.
Rule = tuple[tuple[float, ...], ...]
"""For each axis, its column of `Grid.table`."""

Fields = tuple[tuple[int, int, int], ...]
"""For each column of (cloud, *cell): its least value, and the shift and mask of its bits in a key."""

_BLOCK = 65536  # rows with bounds of their own
_LANES = 64  # rows that are compared side by side
_ONE_CLOUD = np.empty(0, np.int64)


@lru_cache(64)
def _rule(caller: str, grid: Grid, dtype: np.dtype) -> tuple[np.ndarray, Rule]:
    table = grid.table(caller, dtype.name)
    return table, tuple(map(tuple, table.T.tolist()))


def voxel_keys(
    points: np.ndarray, batch: np.ndarray | None, caller: str, grid: Grid
) -> tuple[np.ndarray, int, Fields, np.ndarray | None]:
    """Return the keys, the key of skipped points, which is above the rest, and the fields that unpack a key.

    Where 63 bits are too few, the keys are rows of a table of (cloud, *cell), which comes last.
    """
    (rows, axes), (limits, rule) = points.shape, _rule(caller, grid, points.dtype)
    flat, clouds = points.reshape(-1), _ONE_CLOUD if batch is None else batch.astype(np.int64, copy=False)
    blocks = rows // _BLOCK + 1
    bounds = np.empty((blocks, 2, 1 + axes), np.int64)
    lanes = np.empty((2 * blocks, _LANES * axes), points.dtype)
    parallel(_bound, blocks, flat, clouds, limits, grid.reciprocal, lanes, bounds)
    lows, highs = bounds[0].tolist() if blocks == 1 else (bounds[:, 0].min(0).tolist(), bounds[:, 1].max(0).tolist())
    packable = check_extent(caller, points, batch, grid, lows, highs)
    fields, shift, skipped = [(0, 0, 0)] * (1 + axes), 0, 1
    for column in (*range(1, 1 + axes), 0) if grid.backwards else range(axes, -1, -1):
        span = max(highs[column] - lows[column], 0)
        bits = span.bit_length()
        fields[column] = lows[column], shift, (1 << bits) - 1
        shift, skipped = shift + bits, skipped + (span << shift)
    if shift > 62 or not packable:
        cells = grid.cells(caller, points)
        keys, table = ranked_keys(cells, batch), np.zeros((rows + 1, 1 + axes), np.int32)
        table[keys, 0], table[keys, 1:] = clouds if len(clouds) else 0, np.nan_to_num(cells)
        return keys, rows, ((0, 0, 0),) * (1 + axes), table
    keys, packing = np.empty(rows, np.int64), tuple(fields)
    parallel(_pack, rows, flat, clouds, rule, grid.reciprocal, packing, skipped, keys, grain=_BLOCK // 2)
    return keys, skipped, (fields[0], *fields[:0:-1]) if grid.backwards else packing, None


@cpu_inline
def _cell(p: float, origin: float, scale: float, reciprocal: bool) -> float:
    return np.floor((p - origin) * scale if reciprocal else (p - origin) / scale)


@cpu_kernel
def _bound(
    start: int,
    stop: int,
    flat: np.ndarray,
    batch: np.ndarray,
    table: np.ndarray,
    reciprocal: bool,
    lanes: np.ndarray,
    bounds: np.ndarray,
) -> None:
    # bounds[b] becomes the least and the greatest (cloud, *cell) in block b, with cells clamped to ±CELL_LIMIT.
    # Each axis is taken by itself, so the finite coordinates of a skipped point count too.
    axes, width, limit = table.shape[1], lanes.shape[1], float(CELL_LIMIT)
    for block in range(start, stop):
        first, last = block * _BLOCK, min((block + 1) * _BLOCK, len(flat) // axes)
        lows, highs = np.uintp(2 * block), np.uintp(2 * block + 1)
        for k in range(width):
            lanes[lows, k], lanes[highs, k] = np.inf, -np.inf
        for base in range(first * axes, last * axes, width):
            for k in range(min(width, last * axes - base)):
                p, low, high = flat[np.uintp(base + k)], lanes[lows, k], lanes[highs, k]
                p += p - p  # an infinity becomes a NaN, which compares false
                lanes[lows, k], lanes[highs, k] = p if p < low else low, p if p > high else high
        least, greatest = CELL_LIMIT if len(batch) else 0, 0
        for i in range(np.uintp(first), np.uintp(last if len(batch) else 0)):
            least, greatest = batch[i] if batch[i] < least else least, batch[i] if batch[i] > greatest else greatest
        bounds[block, 0, 0], bounds[block, 1, 0] = least, greatest
        for end in range(2 * axes):
            side, axis = end // axes, end % axes
            sign, p = 2 * side - 1, lanes[2 * block + side, axis]
            for k in range(axis, width, axes):
                if sign * lanes[2 * block + side, k] > sign * p:
                    p = lanes[2 * block + side, k]
            if sign * p > sign * table[2 + side, axis]:
                p = table[2 + side, axis]
            cell = np.float64(_cell(p, table[0, axis], table[1, axis], reciprocal))
            cell = table[4, axis] if cell > table[4, axis] else cell
            bounds[block, side, 1 + axis] = limit if cell > limit else cell if cell > -limit else -limit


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
    axes, number = np.uintp(len(rule)), flat.dtype.type
    for i in range(np.uintp(start), np.uintp(stop)):
        key, inside = 0, True
        for axis in range(len(rule)):
            p, (origin, scale, least, greatest, last) = flat[i * axes + np.uintp(axis)], rule[axis]
            cell = _cell(p, number(origin), number(scale), reciprocal)
            within = (p >= number(least)) & (p <= number(greatest)) & (cell <= number(last))
            low, shift, _ = fields[1 + axis]
            key |= int(np.int32(cell if within else number(0)) - low) << shift
            inside &= within
        keys[i] = key if inside else skipped
    if len(batch):
        for i in range(np.uintp(start), np.uintp(stop)):
            keys[i] = skipped if keys[i] == skipped else keys[i] | (batch[i] - fields[0][0]) << fields[0][1]
