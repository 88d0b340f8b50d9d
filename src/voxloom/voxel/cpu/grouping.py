"""Sorting points into voxels.

Neighbouring rows of a scan often share a voxel, so what is sorted is runs of such rows: about half as many.
"""

import numpy as np

from voxloom.keys.cpu import sort_keys
from voxloom.primitives.cpu.adjacency import NO_INDICES
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.runtime.tracing import prefetch
from voxloom.voxel.cpu.hashing import voxel_means
from voxloom.voxel.cpu.keys import key_cells, voxel_keys
from voxloom.voxel.grid import Grid
from voxloom.voxel.grouping import Detail

_AHEAD = 32  # steps between a prefetch and its use


def sort_into_voxels(
    points: np.ndarray, batch: np.ndarray | None, *, caller: str, grid: Grid, means: bool, detail: Detail = "members"
) -> tuple[np.ndarray, ...]:
    rows, points = len(points), np.ascontiguousarray(points)
    if detail != "members" and batch is None and (hashed := voxel_means(points, caller, grid, detail == "inverse")):
        return NO_INDICES, NO_INDICES, *hashed
    keys, skipped, packing = voxel_keys(points, batch, caller, grid)
    heads, order = np.empty(rows + 1, np.int32), np.empty(rows, np.int32)
    sorted_keys, runs = sort_keys(keys[: _merge_runs(keys, heads)], skipped.bit_length())
    voxels = _merge_voxels(sorted_keys, runs, heads, skipped, order)
    del heads
    coords, clouds = key_cells(sorted_keys[:voxels], packing)
    splits, counts = np.zeros(voxels + 1, np.int32), np.empty(voxels, np.int32)
    splits[1:], inverse = runs[:voxels], keys  # which have served
    positions = np.empty((voxels if means else 0, 3), points.dtype)
    grain = 1 + 8192 * voxels // (rows + 1)
    parallel(_list_points, voxels + 1, points, splits, order, inverse, counts, positions, grain=grain)
    return splits, order, inverse, coords, clouds, counts, positions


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
def _merge_voxels(keys: np.ndarray, runs: np.ndarray, heads: np.ndarray, skipped: int, order: np.ndarray) -> int:
    # Lays the sorted runs end to end in `order`, each as its first row and then -1s. Leaves a key for each voxel, and
    # in `runs` the place where it ends. Returns the number of voxels.
    one, groups, place, previous = np.uintp(1), np.uintp(0), np.uintp(0), -1
    for i in range(len(order)):
        order[i] = -1
    for r in range(len(keys)):
        if r + _AHEAD < len(keys):
            prefetch(heads, runs[np.uintp(r + _AHEAD)])
        key, run = keys[r], np.uintp(runs[r])
        first = order[place] = heads[run]
        place += np.uintp(heads[run + one] - first)
        groups += np.uintp(key != previous)
        keys[groups - one], runs[groups - one], previous = key, place, key
    return np.intp(groups) - (previous == skipped)  # type: ignore[return-value]


@cpu_kernel
def _list_points(
    start: int,
    stop: int,
    points: np.ndarray,
    splits: np.ndarray,
    order: np.ndarray,
    inverse: np.ndarray,
    counts: np.ndarray,
    means: np.ndarray,
) -> None:
    # Fills in the runs of `order`. The skipped points come as one more voxel, after the last.
    one, row = np.uintp(1), np.uintp(0)
    for v in range(np.uintp(start), np.uintp(stop)):
        real = v < np.uintp(len(counts))
        first, last = np.uintp(splits[v]), np.uintp(splits[v + one]) if real else np.uintp(len(order))
        label, x, y, z = np.intp(v) if real else -1, 0.0, 0.0, 0.0
        for place in range(first, last):
            coming = order[min(place + np.uintp(_AHEAD), np.uintp(len(order) - 1))]
            prefetch(inverse, coming)
            prefetch(points, 3 * coming)
            head = np.intp(order[place])
            row = np.uintp(head + ((head >> 63) & np.intp(row + one + one)))  # the next row if -1, without a branch
            order[place], inverse[row] = row, label
            if len(means):
                x, y, z = x + points[row, 0], y + points[row, 1], z + points[row, 2]
        if real:
            count = counts[v] = np.intp(last - first)
            if len(means):
                means[v, 0], means[v, 1], means[v, 2] = x / count, y / count, z / count
