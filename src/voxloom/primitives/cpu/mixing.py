"""Weighted sums over lists."""

import numpy as np

from voxloom.primitives.cpu.edges import NO_INDICES, list_grain, span, walk
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.simd import prefetch
from voxloom.runtime.threads import parallel

_CHUNK = 128  # a long list is summed in runs of this many edges, which keeps its rounding error small
_AHEAD = 8  # edges between a row's prefetch and its use


def mix(
    x: np.ndarray,
    weights: np.ndarray | None,
    splits: np.ndarray | None,
    columns: np.ndarray,
    slots: np.ndarray | None,
    row_counts: np.ndarray | None,
    column_counts: np.ndarray | None,
) -> tuple[np.ndarray]:
    rows, lists = walk(splits, columns)
    y = np.empty((rows, x.shape[1]), x.dtype)
    factors = np.empty(0, x.dtype) if weights is None else weights
    indices = [NO_INDICES if array is None else array for array in (slots, row_counts, column_counts)]
    parallel(_mix, rows, x, factors, *lists, *indices, y, grain=list_grain(rows, columns, x.shape[1]))
    return (y,)


@cpu_kernel
def _mix(
    start: int,
    stop: int,
    x: np.ndarray,
    weights: np.ndarray,
    splits: np.ndarray,
    columns: np.ndarray,
    width: int,
    slots: np.ndarray,
    row_counts: np.ndarray,
    column_counts: np.ndarray,
    y: np.ndarray,
) -> None:
    number, channels = x.dtype.type, x.shape[1]
    carried = np.zeros(channels, x.dtype)
    for i in range(np.uintp(start), np.uintp(stop)):
        first, last = span(splits, width, np.intp(i))
        for c in range(channels):
            y[i, c] = 0
        for edge in range(first, last):
            if edge + _AHEAD < len(columns):
                prefetch(x, columns[edge + _AHEAD] * channels)
            if (edge - first) % _CHUNK == _CHUNK - 1:
                for c in range(channels):
                    carried[c] += y[i, c]
                    y[i, c] = 0
            if columns[edge] < 0:
                continue
            j, factor = np.uintp(columns[edge]), number(1)
            if len(weights):
                factor = weights[slots[edge] if len(slots) else edge]
            if len(column_counts):
                factor = number(factor / max(column_counts[j], 1))
            for c in range(channels):
                y[i, c] += factor * x[j, c]
        if last - first >= _CHUNK:
            for c in range(channels):
                y[i, c] += carried[c]
                carried[c] = 0
        if len(row_counts) and row_counts[i] > 1:
            count = number(row_counts[i])
            for c in range(channels):
                y[i, c] /= count


def edge_dot(x: np.ndarray, g: np.ndarray, splits: np.ndarray | None, columns: np.ndarray) -> tuple[np.ndarray]:
    rows, lists = walk(splits, columns)
    dw = np.zeros(columns.size, x.dtype)
    parallel(_edge_dot, rows, x, g, *lists, dw, grain=list_grain(rows, columns, x.shape[1]))
    return (dw,)


@cpu_kernel
def _edge_dot(
    start: int,
    stop: int,
    x: np.ndarray,
    g: np.ndarray,
    splits: np.ndarray,
    columns: np.ndarray,
    width: int,
    dw: np.ndarray,
) -> None:
    for i in range(start, stop):
        first, last = span(splits, width, i)
        for edge in range(first, last):
            j, total = columns[edge], x.dtype.type(0)
            if j >= 0:
                for c in range(x.shape[1]):
                    total += x[j, c] * g[i, c]
                dw[edge] = total
