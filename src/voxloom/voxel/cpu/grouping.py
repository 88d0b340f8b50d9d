"""Sorting points into voxels.

Neighbouring rows of a scan often share a voxel, so what is sorted is runs of such rows: about half as many.
"""

import numpy as np

from voxloom.keys.cpu import sort_keys
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.simd import prefetch
from voxloom.runtime.threads import parallel
from voxloom.voxel.cpu.keys import Fields, voxel_keys
from voxloom.voxel.grid import Grid

_BLOCK = 8192  # runs that a thread takes at a time, at least
_AHEAD = 16  # runs between a prefetch and its use


def sort_into_voxels(
    points: np.ndarray, batch: np.ndarray | None, *, caller: str, grid: Grid, means: bool
) -> tuple[np.ndarray, ...]:
    rows, axes = points.shape
    keys, skipped, fields, table = voxel_keys(points, batch, caller, grid)
    heads = np.empty(rows + 1, np.int32)
    keys, firsts = sort_keys(keys[: _merge_runs(keys, heads)], skipped.bit_length())
    lengths, marks = np.empty_like(firsts), np.empty((len(keys) // _BLOCK + 2, 3), np.int32)
    order, inverse = np.empty(rows, np.int32), np.empty(rows, np.int64)
    blocks, voxels, kept = _measure_runs(keys, skipped, heads, firsts, lengths, marks, order, inverse)
    del heads
    splits, clouds, counts = np.empty(voxels + 1, np.int32), np.empty(voxels, np.int32), np.empty(voxels, np.int32)
    coords, positions = np.empty((voxels, axes), np.int32), np.empty((voxels if means else 0, 3), points.dtype)
    splits[voxels] = kept
    outputs = splits, order, inverse, coords.reshape(-1), clouds, counts, positions
    parallel(_list_voxels, blocks, marks, keys, firsts, lengths, fields, points, *outputs)
    if table is not None:
        clouds[:], coords[:] = table[:voxels, 0], table[:voxels, 1:]
    groups = splits, order, inverse, coords, clouds, counts
    return (*groups, positions) if means else groups


@cpu_kernel
def _merge_runs(keys: np.ndarray, heads: np.ndarray) -> int:
    # Leaves one key for each run of equal ones. Run r is the rows from heads[r] to heads[r + 1].
    runs, previous = np.uintp(0), -1
    for i in range(len(keys)):
        key = keys[i]
        keys[runs], heads[runs] = key, i
        runs, previous = runs + np.uintp(key != previous), key
    heads[runs] = len(keys)
    return np.intp(runs)  # type: ignore[return-value]


@cpu_kernel
def _measure_runs(
    keys: np.ndarray,
    skipped: int,
    heads: np.ndarray,
    firsts: np.ndarray,
    lengths: np.ndarray,
    marks: np.ndarray,
    order: np.ndarray,
    inverse: np.ndarray,
) -> tuple[int, int, int]:
    # Turns the numbers of the sorted runs, in `firsts`, into their first rows, and lists the skipped points. Cuts the
    # rest into blocks of whole voxels: marks[b] is the run, voxel and place in `order` at which block b starts.
    # Returns the number of blocks, of voxels and of points in them.
    one, blocks, voxels, place, done, runs = np.uintp(1), 0, 0, 0, 0, len(keys)
    while runs and keys[runs - 1] == skipped:
        runs -= 1
    while done < runs:
        marks[blocks, 0], marks[blocks, 1], marks[blocks, 2] = done, voxels, place
        end = min(done + _BLOCK, runs)
        while end < runs and keys[end] == keys[end - 1]:
            end += 1
        for r in range(np.uintp(done), np.uintp(end)):
            prefetch(heads, firsts[min(r + np.uintp(2 * _AHEAD), np.uintp(runs - 1))])
            run = np.uintp(firsts[r])
            first, last = heads[run], heads[run + one]
            firsts[r], lengths[r] = first, last - first
            place += last - first
        for r in range(np.uintp(done + 1), np.uintp(end)):
            voxels += keys[r] != keys[r - one]
        blocks, voxels, done = blocks + 1, voxels + 1, end
    marks[blocks, 0], marks[blocks, 1], marks[blocks, 2], kept = runs, voxels, place, place
    for r in range(runs, len(keys)):
        for row in range(np.uintp(heads[firsts[r]]), np.uintp(heads[firsts[r] + 1])):
            order[np.uintp(place)], inverse[row] = row, -1
            place += 1
    return blocks, voxels, kept


@cpu_kernel
def _list_voxels(
    start: int,
    stop: int,
    marks: np.ndarray,
    keys: np.ndarray,
    firsts: np.ndarray,
    lengths: np.ndarray,
    fields: Fields,
    points: np.ndarray,
    splits: np.ndarray,
    order: np.ndarray,
    inverse: np.ndarray,
    coords: np.ndarray,
    clouds: np.ndarray,
    counts: np.ndarray,
    means: np.ndarray,
) -> None:
    # One flat loop over the points: nested ones, being so short, would mostly be mispredicted.
    # Each voxel's key is moved down over those of the runs, and unpacked in a second loop, which is vectorised.
    one = np.uintp(1)
    for block in range(start, stop):
        r, first_voxel, opening = np.uintp(marks[block, 0]), np.uintp(marks[block, 1]), np.uintp(marks[block, 2])
        final, v, behind = np.uintp(marks[block + 1, 0] - 1), first_voxel, r - first_voxel
        key, row, left = keys[r], np.uintp(firsts[r]), np.intp(lengths[r])
        x = y = z = 0.0
        for place in range(opening, np.uintp(marks[block + 1, 2])):
            order[place], inverse[row] = row, v
            if len(means):
                x, y, z = x + points[row, 0], y + points[row, 1], z + points[row, 2]
            row, left = row + one, left - 1
            if left:
                continue
            if r == final or keys[r + one] != key:
                count = np.intp(place + one - opening)
                splits[v], counts[v], keys[v + behind] = opening, count, key
                if len(means):
                    means[v, 0], means[v, 1], means[v, 2] = x / count, y / count, z / count
                x, y, z, v, opening = 0.0, 0.0, 0.0, v + one, place + one
            r = min(r + one, final)
            key, row, left = keys[r], np.uintp(firsts[r]), np.intp(lengths[r])
            coming = firsts[min(r + np.uintp(_AHEAD), final)]
            prefetch(inverse, coming)
            prefetch(points, 3 * coming)
        for voxel in range(first_voxel, v):
            key = keys[voxel + behind]
            clouds[voxel] = fields[0][0] + (key >> fields[0][1])
            for axis in range(len(fields) - 1):
                low, shift, mask = fields[1 + axis]
                coords[voxel * np.uintp(len(fields) - 1) + np.uintp(axis)] = low + (key >> shift & mask)
