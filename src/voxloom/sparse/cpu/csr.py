"""Turning a block of neighbour lists into a table of taps."""

import numpy as np

from voxloom.primitives.cpu.adjacency import list_grain
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel


def tabulate_lists(splits: np.ndarray, indices: np.ndarray, taps: np.ndarray, *, count: int) -> tuple[np.ndarray, ...]:
    rows = len(splits) - 1
    table, filled = np.empty((count, rows), np.int32), np.empty(rows, np.int32)
    parallel(_tabulate, rows, splits, indices, taps, table, filled, grain=1 + 100_000 // count)
    return table, filled.sum(keepdims=True)


@cpu_kernel
def _tabulate(
    start: int,
    stop: int,
    splits: np.ndarray,
    indices: np.ndarray,
    taps: np.ndarray,
    table: np.ndarray,
    filled: np.ndarray,
) -> None:
    for tap in range(len(table)):
        for i in range(np.uintp(start), np.uintp(stop)):
            table[tap, i] = -1
    for i in range(np.uintp(start), np.uintp(stop)):
        fresh = 0
        for edge in range(np.uintp(splits[i]), np.uintp(splits[i + np.uintp(1)])):
            fresh += table[np.uintp(taps[edge]), i] < 0
            table[np.uintp(taps[edge]), i] = indices[edge]
        filled[i] = fresh


def merge_lists(
    x: np.ndarray, splits: np.ndarray, indices: np.ndarray, taps: np.ndarray, *scales: np.ndarray | None, count: int
) -> tuple[np.ndarray, np.ndarray]:
    rows = len(splits) - 1
    merged, table = np.empty((len(indices), x.shape[1]), x.dtype), np.full((count, rows), -1, np.int32)
    factors = [np.empty(0, x.dtype) if scale is None else scale for scale in scales]
    parallel(
        _merge, rows, x, splits, indices, taps, *factors, merged, table, grain=list_grain(rows, indices, x.shape[1])
    )
    return merged, table


@cpu_kernel
def _merge(
    start: int,
    stop: int,
    x: np.ndarray,
    splits: np.ndarray,
    indices: np.ndarray,
    taps: np.ndarray,
    edge_scale: np.ndarray,
    input_scale: np.ndarray,
    output_scale: np.ndarray,
    merged: np.ndarray,
    table: np.ndarray,
) -> None:
    # Each (output, tap) sums into the row of its first edge. The other rows are never written, or read.
    for i in range(start, stop):
        for edge in range(np.uintp(splits[i]), np.uintp(splits[i + 1])):
            j, tap, factor = np.uintp(indices[edge]), np.uintp(taps[edge]), x.dtype.type(1)
            if len(edge_scale):
                factor *= edge_scale[edge]
            if len(input_scale):
                factor *= input_scale[j]
            if len(output_scale):
                factor *= output_scale[i]
            if table[tap, i] < 0:
                table[tap, i] = edge
                for c in range(x.shape[1]):
                    merged[edge, c] = factor * x[j, c]
            else:
                first = np.uintp(table[tap, i])
                for c in range(x.shape[1]):
                    merged[first, c] += factor * x[j, c]
