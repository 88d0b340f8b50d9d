"""Selecting from each voxel the point nearest to its centre, or the mode of each channel."""

import numpy as np

from voxloom.primitives.cpu.adjacency import list_grain
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import parallel


def nearest_to_center(
    points: np.ndarray, centres: np.ndarray, splits: np.ndarray, order: np.ndarray, inverse: np.ndarray
) -> tuple[np.ndarray]:
    rows = np.empty(len(centres), np.int32)
    parallel(_nearest, len(rows), points, centres, splits, order, rows, grain=list_grain(len(rows), order, 3))
    return (rows,)


@cpu_kernel
def _nearest(
    start: int,
    stop: int,
    points: np.ndarray,
    centres: np.ndarray,
    splits: np.ndarray,
    order: np.ndarray,
    rows: np.ndarray,
) -> None:
    for v in range(np.uintp(start), np.uintp(stop)):
        best, least = np.uintp(order[splits[v]]), np.inf
        for edge in range(np.uintp(splits[v]), np.uintp(splits[v + np.uintp(1)])):
            j = np.uintp(order[edge])
            x, y, z = points[j, 0] - centres[v, 0], points[j, 1] - centres[v, 1], points[j, 2] - centres[v, 2]
            square = x * x + y * y + z * z
            if square < least:
                best, least = j, square
        rows[v] = best


def segment_mode(x: np.ndarray, splits: np.ndarray, order: np.ndarray, inverse: np.ndarray) -> tuple[np.ndarray]:
    voxels, channels = len(splits) - 1, x.shape[1]
    y, scratch = np.empty((voxels, channels), x.dtype), np.empty(len(x), x.dtype)
    parallel(_mode, voxels, x, splits, order, scratch, y, grain=list_grain(voxels, order, 16 * channels))
    return (y,)


@cpu_kernel
def _mode(
    start: int, stop: int, x: np.ndarray, splits: np.ndarray, order: np.ndarray, values: np.ndarray, y: np.ndarray
) -> None:
    for v in range(start, stop):
        first, last = np.intp(splits[v]), np.intp(splits[v + 1])
        for c in range(x.shape[1]):
            # Boyer and Moore's vote finds an absolute majority, if there is one, without a sort.
            leader, lead = x[order[first], c], 0
            for edge in range(first, last):
                value = values[edge] = x[order[edge], c]
                if lead == 0:
                    leader = value
                lead += 1 if value == leader else -1
            votes, nans = 0, 0
            for edge in range(first, last):
                votes += values[edge] == leader
                if values[edge] != values[edge]:
                    leader, nans = values[edge], 1
            if nans == 0 and 2 * votes <= last - first:
                _heapsort(values, first, last - first)
                votes, run = 0, 0
                for edge in range(first, last):
                    run = run + 1 if edge > first and values[edge] == values[edge - 1] else 1
                    if run > votes:
                        leader, votes = values[edge], run
            y[v, c] = leader


@cpu_inline
def _heapsort(values: np.ndarray, first: int, count: int) -> None:
    unheaped = count // 2
    while count > 1:
        if unheaped:
            unheaped -= 1
        else:
            count -= 1
            values[first], values[first + count] = values[first + count], values[first]
        parent, sinking = unheaped, values[first + unheaped]
        while 2 * parent + 1 < count:
            child = 2 * parent + 1
            child += child + 1 < count and values[first + child + 1] > values[first + child]
            if values[first + child] <= sinking:
                break
            values[first + parent], parent = values[first + child], child
        values[first + parent] = sinking
