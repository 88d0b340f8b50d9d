"""Giving each point a key that sorts as its (cloud, *cell) does."""

from functools import lru_cache

import numpy as np

from voxloom.keys.cpu import pack_field, unpack_keys
from voxloom.keys.layout import Field, key_layout
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.voxel.grid import CELL_LIMIT, Grid
from voxloom.voxel.limits import check_extent, ranked_keys

# Kernels take what belongs to an axis in tuples, whose length the compiler knows: it unrolls the loop over axes,
# and can then vectorise the one over points.
Rule = tuple[tuple[float, ...], ...]
"""For each axis, its column of `Grid.table`."""

Packing = tuple[Field, ...] | np.ndarray
"""How keys unpack: by fields or, where 62 bits are too few, as the rows of a table of (cloud, *cell)."""

_BLOCK = 131072  # rows with bounds of their own
_LANES = 32  # rows that are compared side by side
_ONE_CLOUD = np.empty(0, np.int64)


@lru_cache(64)
def grid_rule(caller: str, grid: Grid, dtype: np.dtype) -> Rule:
    return tuple(map(tuple, grid.table(caller, dtype.name).T.tolist()))


def voxel_keys(
    points: np.ndarray, batch: np.ndarray | None, caller: str, grid: Grid
) -> tuple[np.ndarray, int, Packing]:
    """Return the keys, the key of skipped points, which is above the rest, and their packing."""
    (rows, axes), rule = points.shape, grid_rule(caller, grid, points.dtype)
    flat, clouds = points.ravel(), _ONE_CLOUD if batch is None else batch.astype(np.int64, copy=False)
    blocks = rows // _BLOCK + 1
    bounds = np.zeros((blocks, 2, 1 + axes), np.int64)
    lanes = np.empty((2 * blocks, _LANES * axes), points.dtype)
    parallel(_find_bounds, blocks, flat, rule, grid.reciprocal, lanes, bounds)
    lows, highs = bounds[0].tolist() if blocks == 1 else (bounds[:, 0].min(0).tolist(), bounds[:, 1].max(0).tolist())
    if len(clouds):
        lows[0], highs[0] = int(clouds.min()), int(clouds.max())
    packable = check_extent(caller, points, batch, grid, lows, highs)
    step = -1 if grid.reverse_axes else 1
    fields, bits, skipped = key_layout(lows[:1] + lows[1:][::step], highs[:1] + highs[1:][::step])
    if bits > 62 or not packable:
        cells = grid.cells(caller, points)
        keys, table = ranked_keys(cells, batch), np.zeros((rows + 1, 1 + axes), np.int32)
        table[keys, 0], table[keys, 1:] = clouds if len(clouds) else 0, np.nan_to_num(cells)
        return keys, rows, table
    keys, by_axis = np.empty(rows, np.int64), fields[:1] + fields[1:][::step]
    parallel(_pack, rows, flat, clouds, rule, grid.reciprocal, by_axis, skipped, keys, grain=16384)
    return keys, skipped, fields


def key_cells(keys: np.ndarray, packing: Packing) -> tuple[np.ndarray, np.ndarray]:
    """The cell and the cloud of each key, in int32."""
    if isinstance(packing, np.ndarray):
        return packing[keys, 1:], packing[keys, 0]
    coords, clouds = np.empty((len(keys), len(packing) - 1), np.int32), np.empty(len(keys), np.int32)
    unpack_keys(keys, packing, coords, clouds)
    return coords, clouds


@cpu_inline
def _cell(p: float, origin: float, scale: float, reciprocal: bool) -> float:
    return np.floor((p - origin) * scale if reciprocal else (p - origin) / scale)


@cpu_kernel
def _find_bounds(
    start: int, stop: int, flat: np.ndarray, rule: Rule, reciprocal: bool, lanes: np.ndarray, bounds: np.ndarray
) -> None:
    # bounds[b, :, 1:] becomes the least and the greatest cell in block b, clamped to ±CELL_LIMIT. Each axis is taken
    # by itself, so the finite coordinates of a skipped point count too.
    axes, width, number = len(rule), _LANES * len(rule), flat.dtype.type
    for block in range(start, stop):
        first, last = block * _BLOCK * axes, min((block + 1) * _BLOCK * axes, len(flat))
        lows, highs = np.uintp(2 * block), np.uintp(2 * block + 1)
        for k in range(width):
            lanes[lows, k] = lanes[highs, k] = np.inf
        for base in range(first, last, width):
            for k in range(min(width, last - base)):
                p, low, negated = flat[np.uintp(base + k)], lanes[lows, k], lanes[highs, k]
                p += p - p  # an infinity becomes a NaN, which compares false
                # Adding 0 keeps these from becoming conditional stores, which are slow.
                lanes[lows, k] = (p if p < low else low) + number(0)
                lanes[highs, k] = (-p if -p < negated else negated) + number(0)
        for end in range(2 * axes):
            side, axis, p = end // axes, end % axes, number(np.inf)
            origin, scale, least, greatest, final = rule[axis]
            for k in range(axis, width, axes):
                p = min(p, lanes[2 * block + side, k])
            p = min(-p, number(greatest)) if side else max(p, number(least))
            cell = min(np.float64(_cell(p, number(origin), number(scale), reciprocal)), final)
            bounds[block, side, 1 + axis] = max(min(cell, float(CELL_LIMIT)), -float(CELL_LIMIT))


@cpu_kernel
def _pack(
    start: int,
    stop: int,
    flat: np.ndarray,
    batch: np.ndarray,
    rule: Rule,
    reciprocal: bool,
    fields: tuple[Field, ...],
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
            key |= pack_field(np.int32(cell if within else number(0)), fields[1 + axis])
            inside &= within
        keys[i] = key if inside else skipped
    if len(batch):
        for i in range(np.uintp(start), np.uintp(stop)):
            keys[i] = skipped if keys[i] == skipped else keys[i] | pack_field(batch[i], fields[0])
