"""Weighted sums over lists."""

import numpy as np

from voxloom.primitives.cpu.adjacency import NO_INDICES, list_grain, span, walk
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.simd import VECTOR_BYTES, fma, lanes, load, prefetch, splat, store, zero
from voxloom.runtime.threads import parallel

_SHORT = 128  # a longer list is summed in float64, which keeps its rounding error small
_AHEAD = 12  # edges between a row's prefetch and its use


def spmm(
    x: np.ndarray,
    weights: np.ndarray | None,
    splits: np.ndarray | None,
    columns: np.ndarray,
    edge_ids: np.ndarray | None,
    row_counts: np.ndarray | None,
    column_counts: np.ndarray | None,
) -> tuple[np.ndarray]:
    (rows, lists), channels, floats = walk(splits, columns), x.shape[1], x.dtype.kind == "f"
    y = np.empty((rows, channels), x.dtype)
    factors = np.empty(0, x.dtype) if weights is None else weights
    indices = [NO_INDICES if array is None else array for array in (edge_ids, row_counts, column_counts)]
    arguments, grain = (x, factors, *lists, *indices, y), list_grain(rows, columns, channels)
    if floats and channels > 4 and channels * x.itemsize >= VECTOR_BYTES:
        parallel(_spmm_vectors, rows, *arguments, grain=grain)
    elif lists[2] == 1 and weights is None and row_counts is None and column_counts is None:
        y.fill(0)
        parallel(_copy_rows, rows, x, lists[1], y, grain=4 * grain)
    else:
        parallel(_spmm_scalars, rows, *arguments, 0.0 if floats else 0, grain=grain)
    return (y,)


@cpu_kernel
def _copy_rows(start: int, stop: int, x: np.ndarray, columns: np.ndarray, y: np.ndarray) -> None:
    for i in range(np.uintp(start), np.uintp(stop)):
        if columns[i] >= 0:
            for c in range(x.shape[1]):
                y[i, c] = x[np.uintp(columns[i]), c]


@cpu_inline
def _factor(weights: np.ndarray, edge_ids: np.ndarray, column_counts: np.ndarray, edge: int, j: int) -> float:
    number = weights.dtype.type
    factor = weights[np.uintp(edge_ids[edge]) if len(edge_ids) else edge] if len(weights) else number(1)
    return number(factor / number(max(column_counts[j], 1))) if len(column_counts) else factor


@cpu_kernel
def _spmm_scalars(
    start: int,
    stop: int,
    x: np.ndarray,
    weights: np.ndarray,
    splits: np.ndarray,
    columns: np.ndarray,
    width: int,
    edge_ids: np.ndarray,
    row_counts: np.ndarray,
    column_counts: np.ndarray,
    y: np.ndarray,
    nothing: float,
) -> None:
    # Sums four channels at a time, in the 64-bit type of `nothing`. Past the last channel, that one is repeated.
    channels, final = x.shape[1], np.uintp(max(len(columns) - 1, 0))
    for c in range(0, channels, 4):
        c0, c1 = np.uintp(c), np.uintp(min(c + 1, channels - 1))
        c2, c3 = np.uintp(min(c + 2, channels - 1)), np.uintp(min(c + 3, channels - 1))
        for i in range(np.uintp(start), np.uintp(stop)):
            first, last = span(splits, width, np.intp(i))
            s0 = s1 = s2 = s3 = nothing
            for edge in range(np.uintp(first), np.uintp(last)):
                prefetch(x, columns[min(edge + np.uintp(2 * _AHEAD), final)] * channels + c)
                if columns[edge] >= 0:
                    j = np.uintp(columns[edge])
                    factor = type(nothing)(_factor(weights, edge_ids, column_counts, edge, j))
                    s0, s1 = s0 + factor * x[j, c0], s1 + factor * x[j, c1]
                    s2, s3 = s2 + factor * x[j, c2], s3 + factor * x[j, c3]
            if len(row_counts):
                count = max(row_counts[i], 1)
                y[i, c0], y[i, c1], y[i, c2], y[i, c3] = s0 / count, s1 / count, s2 / count, s3 / count
            else:
                y[i, c0], y[i, c1], y[i, c2], y[i, c3] = s0, s1, s2, s3


@cpu_kernel
def _spmm_vectors(
    start: int,
    stop: int,
    x: np.ndarray,
    weights: np.ndarray,
    splits: np.ndarray,
    columns: np.ndarray,
    width: int,
    edge_ids: np.ndarray,
    row_counts: np.ndarray,
    column_counts: np.ndarray,
    y: np.ndarray,
) -> None:
    # Sums four vectors at a time, in registers. One that would pass the end of a row is moved back to overlap.
    channels, step, final = x.shape[1], lanes(x), np.uintp(max(len(columns) - 1, 0))
    totals, end = np.empty(channels, np.float64), channels - step
    for i in range(np.uintp(start), np.uintp(stop)):
        first, last = span(splits, width, np.intp(i))
        count = x.dtype.type(max(row_counts[i], 1) if len(row_counts) else 1)
        if last - first > _SHORT:
            for c in range(channels):
                totals[c] = 0
            for edge in range(np.uintp(first), np.uintp(last)):
                prefetch(x, columns[min(edge + np.uintp(_AHEAD), final)] * channels)
                if columns[edge] >= 0:
                    j = np.uintp(columns[edge])
                    factor = _factor(weights, edge_ids, column_counts, edge, j)
                    for c in range(channels):
                        totals[c] += factor * x[j, c]
            for c in range(channels):
                y[i, c] = totals[c] / count
            continue
        for c in range(0, channels, 4 * step):
            c0, c1, c2, c3 = min(c, end), min(c + step, end), min(c + 2 * step, end), min(c + 3 * step, end)
            s0 = s1 = s2 = s3 = zero(x)
            for edge in range(np.uintp(first), np.uintp(last)):
                at = columns[min(edge + np.uintp(_AHEAD), final)] * channels
                for offset in (c0, c1, c2, c3):
                    prefetch(x, at + offset)
                if columns[edge] >= 0:
                    at = columns[edge] * channels
                    factors = splat(_factor(weights, edge_ids, column_counts, edge, np.uintp(columns[edge])))
                    s0, s1 = fma(factors, load(x, at + c0), s0), fma(factors, load(x, at + c1), s1)
                    s2, s3 = fma(factors, load(x, at + c2), s2), fma(factors, load(x, at + c3), s3)
            at = np.intp(i) * channels
            store(y, at + c0, s0)
            store(y, at + c1, s1)
            store(y, at + c2, s2)
            store(y, at + c3, s3)
        if count > 1:
            for c in range(channels):
                y[i, c] /= count


def sddmm(x: np.ndarray, g: np.ndarray, splits: np.ndarray | None, columns: np.ndarray) -> tuple[np.ndarray]:
    rows, lists = walk(splits, columns)
    dw = np.zeros(columns.size, x.dtype)
    parallel(_sddmm, rows, x, g, *lists, dw, grain=list_grain(rows, columns, x.shape[1]))
    return (dw,)


@cpu_kernel
def _sddmm(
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
