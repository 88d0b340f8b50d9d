"""The means of voxels, by hashing.

A level has few voxels, so their table stays in the cache, and only they are sorted. That is several times quicker than
`voxel_pool`, which sorts the points so that it can list them. The two give the same rows.
"""

import numpy as np

from voxloom.runtime.jit import cpu_kernel

_CAPACITIES = (2**14, 2**17)  # in voxels
_SPARSENESS = 4  # a table's slots per voxel
_AXIS_BITS = 21
_HALF = 2 ** (_AXIS_BITS - 1)
_CHUNK = 512
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def thin(points: np.ndarray, values: np.ndarray | None, size: float, origin: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each voxel's mean point and value, sorted by cell; or nothing if there are too many, or too far apart."""
    real, rows = points.dtype, len(points)
    if not float(np.finfo(real).tiny) < size < float(np.finfo(real).max):
        return ()
    grid, chunk = np.array([*origin, size], real), np.empty(_CHUNK, np.int64)
    arrays = points.ravel(), grid[:0] if values is None else values.ravel(), grid, chunk
    keys, sums, done, voxels = np.empty(0, np.int64), np.empty((0, 5)), 0, 0
    for most in _CAPACITIES:
        room, before = min(most, 2 << (rows + _CHUNK).bit_length()), (keys[:voxels], sums[:voxels])
        keys, sums, table = np.empty(room, np.int64), np.empty((room, 5)), np.zeros(room * _SPARSENESS, np.int32)
        keys[:voxels], sums[:voxels] = before
        done, voxels = _gather(*arrays, done, voxels, table, 65 - len(table).bit_length(), keys, sums)
        if done < 0:
            break
        if done == rows:
            means = np.empty((voxels, 3), real), np.empty(voxels, real)
            _divide(sums, keys[:voxels].argsort(), *means)
            return means
    return ()


@cpu_kernel
def _gather(
    flat: np.ndarray,
    values: np.ndarray,
    grid: np.ndarray,
    chunk: np.ndarray,
    done: int,
    voxels: int,
    table: np.ndarray,
    shift: int,
    keys: np.ndarray,
    sums: np.ndarray,
) -> tuple[int, int]:
    # Adds points to their voxels' sums of x, y, z, 1 and the value, until the points or the room run out. The table
    # holds voxels counted from 1. Returns how many points are done, or -1 if a cell fits no key, and the voxels.
    one, mask, half = np.uintp(1), np.uintp(len(table) - 1), grid.dtype.type(_HALF)
    x0, y0, z0, size, rows = grid[0], grid[1], grid[2], grid[3], len(flat) // 3
    for voxel in range(voxels):
        slot = np.uint64(keys[voxel]) * _GOLDEN >> np.uint64(shift)
        while table[slot]:
            slot = slot + one & mask
        table[slot] = voxel + 1
    while done < rows and voxels + _CHUNK <= len(keys):
        count, fits = _CHUNK if done + _CHUNK < rows else rows - done, True
        for i in range(count):
            at = np.uintp(3 * (done + i))
            x = np.floor((flat[at] - x0) / size)
            y, z = np.floor((flat[at + one] - y0) / size), np.floor((flat[at + one + one] - z0) / size)
            fits &= (abs(x) < half) & (abs(y) < half) & (abs(z) < half)
            chunk[i] = (np.int32(x + half) << _AXIS_BITS | np.int32(y + half)) << _AXIS_BITS | np.int32(z + half)
        if not fits:
            return -1, 0
        for i in range(count):
            key, at = chunk[i], np.uintp(3 * (done + i))
            slot = np.uint64(key) * _GOLDEN >> np.uint64(shift)
            while table[slot] and keys[np.uintp(table[slot] - 1)] != key:
                slot = slot + one & mask
            if not table[slot]:
                table[slot], keys[voxels] = voxels + 1, key
                for column in range(5):
                    sums[voxels, column] = 0
                voxels += 1
            v, x, y, z = np.uintp(table[slot] - 1), flat[at], flat[at + one], flat[at + one + one]
            sums[v, 0], sums[v, 1], sums[v, 2], sums[v, 3] = (
                sums[v, 0] + x,
                sums[v, 1] + y,
                sums[v, 2] + z,
                sums[v, 3] + 1,
            )
            if len(values):
                sums[v, 4] += values[np.uintp(done + i)]
        done += count
    return done, voxels


@cpu_kernel
def _divide(sums: np.ndarray, order: np.ndarray, points: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(order)):
        v = np.uintp(order[i])
        for axis in range(3):
            points[i, axis] = sums[v, axis] / sums[v, 3]
        values[i] = sums[v, 4] / sums[v, 3]
