"""The means of voxels, by hashing.

A level has few voxels, so their table stays in the cache, and only they are sorted. That is several times quicker than
`voxel_pool`, which sorts the points so that it can list them. The two give the same rows.
"""

import numpy as np

from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.tracing import INT32, INT64, Memory, Value, traced, vector, where

_CAPACITIES = (2**14, 2**17)  # in voxels
_SPARSENESS = 4  # a table's slots per voxel
_SPAN = 2**21  # the cells that a key has room for, along each axis
_LANES, _CHUNK = 8, 512
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def thin(points: np.ndarray, size: float, origin: np.ndarray) -> np.ndarray | None:
    """Each voxel's mean point, sorted by cell; or None if the voxels are too many, or too far apart."""
    real, rows = points.dtype, len(points)
    if not float(np.finfo(real).tiny) < size < float(np.finfo(real).max):
        return None
    flat, grid, chunk = points.ravel(), np.array([*origin.tolist(), size], real), np.empty(_CHUNK, np.int64)
    keys, sums, done, voxels = np.empty(0, np.int64), np.empty((0, 4)), 0, 0
    for most in _CAPACITIES:
        room, before = min(most, 2 << (rows + _CHUNK).bit_length()), (keys[:voxels], sums[:voxels])
        keys, sums, table = np.empty(room, np.int64), np.empty((room, 4)), np.zeros(room * _SPARSENESS, np.int32)
        keys[:voxels], sums[:voxels] = before
        done, voxels = _gather(flat, grid, chunk, done, voxels, table, 65 - len(table).bit_length(), keys, sums)
        if done < 0:
            break
        if done == rows:
            means = np.empty((voxels, 3), real)
            _divide(sums, keys[:voxels].argsort(), means)
            return means
    return None


@traced
def _write_keys(flat: Memory, first: Value, grid: Memory, chunk: Memory, at: Value, lanes: int) -> None:
    # A key sorts as its cell does. It is -1 if the cell does not fit.
    run, key, fits = flat.run(3 * (first + at), 3 * lanes), 0, first.constant(-1)
    for axis in range(3):
        cell = ((run.shuffled(range(axis, 3 * lanes, 3)) - grid[axis]) / grid[3]).call("floor")
        fits = (cell.call("fabs") < _SPAN // 2).to(INT64) & fits
        key = (cell + _SPAN // 2).to(INT32).to(INT64) + key * _SPAN
    chunk[at] = where(fits < 0, key, -1)


@traced
def _add_point(flat: Memory, row: Value, sums: Memory, voxel: Value) -> None:
    x, y, z = (flat[3 * row + axis] for axis in range(3))
    sums[4 * voxel] = sums.run(4 * voxel, 4) + vector([x, y, z, x.constant(1)])


@traced
def _clear(sums: Memory, voxel: Value) -> None:
    sums.fill(4 * voxel, 4, 0)


@cpu_kernel
def _gather(
    flat: np.ndarray,
    grid: np.ndarray,
    chunk: np.ndarray,
    done: int,
    voxels: int,
    table: np.ndarray,
    shift: int,
    keys: np.ndarray,
    sums: np.ndarray,
) -> tuple[int, int]:
    # Adds points to their voxels' sums of x, y, z and 1, until the points or the room run out. The table holds voxels,
    # counted from 1. Returns how many points are done, or -1 if a cell fits no key, and how many voxels there are.
    one, mask, rows = np.uintp(1), np.uintp(len(table) - 1), len(flat) // 3
    for voxel in range(voxels):
        slot = np.uint64(keys[voxel]) * _GOLDEN >> np.uint64(shift)
        while table[slot]:
            slot = slot + one & mask
        table[slot] = voxel + 1
    while done < rows and voxels + _CHUNK <= len(keys):
        count = _CHUNK if done + _CHUNK < rows else rows - done
        for i in range(count // _LANES):
            _write_keys(flat, done, grid, chunk, i * _LANES, _LANES)
        for i in range(count & -_LANES, count):
            _write_keys(flat, done, grid, chunk, i, 1)
        for i in range(count):
            key = chunk[i]
            slot = np.uint64(key) * _GOLDEN >> np.uint64(shift)
            while table[slot] and keys[np.uintp(table[slot] - 1)] != key:
                slot = slot + one & mask
            if not table[slot]:
                if key < 0:
                    return -1, 0
                _clear(sums, voxels)
                table[slot], keys[np.uintp(voxels)] = voxels + 1, key
                voxels += 1
            chunk[i] = table[slot] - 1
        for i in range(count):
            _add_point(flat, done + i, sums, chunk[i])
        done += count
    return done, voxels


@cpu_kernel
def _divide(sums: np.ndarray, order: np.ndarray, means: np.ndarray) -> None:
    for i in range(len(order)):
        for axis in range(3):
            means[i, axis] = sums[np.uintp(order[i]), axis] / sums[np.uintp(order[i]), 3]
