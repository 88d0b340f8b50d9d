"""Weighted sums over lists."""

from collections.abc import Callable

import numpy as np

from voxloom.primitives.cpu.adjacency import AHEAD, NO_INDICES, flat_csr, list_grain, reduce_list, span
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.runtime.tracing import (
    INT32,
    INT64,
    VECTOR_BYTES,
    Memory,
    Real,
    Value,
    Variable,
    lanes,
    maximum,
    prefetch,
    traced,
    when,
)

_SHORT = 128  # a longer list is summed in float64, which keeps its rounding error small


def spmm(
    x: np.ndarray,
    weights: np.ndarray | None,
    splits: np.ndarray | None,
    columns: np.ndarray,
    edge_ids: np.ndarray | None,
    row_counts: np.ndarray | None,
    column_counts: np.ndarray | None,
) -> tuple[np.ndarray]:
    (rows, lists), channels, floats = flat_csr(splits, columns), x.shape[1], x.dtype.kind == "f"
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
def _divisor(row_counts: np.ndarray, i: int, scaled: bool) -> tuple[float, float]:
    """What to scale the terms of a row by, and then to divide their sum by.

    The scale is a power of two, which changes no digit, and keeps the sum behind a mean from overflowing.
    """
    count = max(row_counts[i], 1) if len(row_counts) else 1
    if not scaled:
        return 1.0, float(count)
    exponent = np.float64(2 * count - 1).view(np.int64) >> 52
    scale = np.int64(2046 - exponent << 52).view(np.float64)
    return scale, count * scale


def _edge_factor(weights: Memory, edge_ids: Memory, column_counts: Memory, edge: Value, j: Value) -> Value:
    factor, at = Variable(weights.constant(1)), Variable(edge)
    with when(weights.size > 0):
        with when(edge_ids.size > 0):
            at.value = edge_ids[edge].to(INT64)
        factor.value = weights[at.value]
    if weights.kind not in (INT32, INT64):
        with when(column_counts.size > 0):
            factor.value /= maximum(column_counts[j], 1)
    return factor.value


@traced
def _factor(weights: Memory, edge_ids: Memory, column_counts: Memory, edge: Value, j: Value) -> Real:
    return _edge_factor(weights, edge_ids, column_counts, edge, j)


@traced
def _weighted_sum(
    x: Memory,
    channels: Value,
    columns: Memory,
    edges: tuple[Value, Value],
    factors: tuple[Memory, Memory, Memory],
    scale: Value,
    y: Memory,
    i: Value,
) -> None:
    def step(edge: Value, j: Value) -> Callable[[Value, Value], Value]:
        factor = (_edge_factor(*factors, edge, j) * scale).spread(x.lanes)
        return lambda total, value: total + factor * value

    reduce_list(x, channels, (4, x.lanes), columns, edges, y + i * channels, lambda _: x.constant(0, x.lanes), step)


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
    channels, final, wide = x.shape[1], np.uintp(max(len(columns) - 1, 0)), 8 * lanes(x) == VECTOR_BYTES
    for c in range(0, channels, 4):
        c0, c1 = np.uintp(c), np.uintp(min(c + 1, channels - 1))
        c2, c3 = np.uintp(min(c + 2, channels - 1)), np.uintp(min(c + 3, channels - 1))
        for i in range(np.uintp(start), np.uintp(stop)):
            first, last = span(splits, width, np.intp(i))
            s0 = s1 = s2 = s3 = nothing
            scale, count = _divisor(row_counts, i, wide)
            for edge in range(np.uintp(first), np.uintp(last)):
                prefetch(x, columns[min(edge + np.uintp(2 * AHEAD), final)] * channels + c)
                if columns[edge] >= 0:
                    j = np.uintp(columns[edge])
                    factor = type(nothing)(_factor(weights, edge_ids, column_counts, edge, j)) * type(nothing)(scale)
                    s0, s1 = s0 + factor * x[j, c0], s1 + factor * x[j, c1]
                    s2, s3 = s2 + factor * x[j, c2], s3 + factor * x[j, c3]
            if len(row_counts):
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
    channels, final = x.shape[1], np.uintp(max(len(columns) - 1, 0))
    totals, real = np.empty(channels, np.float64), x.dtype.type
    for i in range(np.uintp(start), np.uintp(stop)):
        (first, last), (scale, count) = span(splits, width, np.intp(i)), _divisor(row_counts, i, True)
        if last - first <= _SHORT:
            _weighted_sum(x, channels, columns, (first, last), (weights, edge_ids, column_counts), scale, y, i)
            if count != 1:
                for c in range(channels):
                    y[i, c] /= real(count)
            continue
        for c in range(channels):
            totals[c] = 0
        for edge in range(np.uintp(first), np.uintp(last)):
            prefetch(x, columns[min(edge + np.uintp(AHEAD), final)] * channels)
            if columns[edge] >= 0:
                j = np.uintp(columns[edge])
                factor = _factor(weights, edge_ids, column_counts, edge, j) * real(scale)
                for c in range(channels):
                    totals[c] += factor * x[j, c]
        for c in range(channels):
            y[i, c] = totals[c] / count


def sddmm(x: np.ndarray, g: np.ndarray, splits: np.ndarray | None, columns: np.ndarray) -> tuple[np.ndarray]:
    rows, lists = flat_csr(splits, columns)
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
