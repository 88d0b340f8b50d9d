"""Weighted sums over lists."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from voxloom.primitives.cpu.adjacency import NO_INDICES, flat_csr, list_grain, narrow_tiles, reduce_list, span
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.runtime.tracing import FLOAT64, INT32, INT64, VECTOR_BYTES, Memory, Value, Variable, maximum, traced, when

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
    (rows, lists), channels = flat_csr(splits, columns), x.shape[1]
    y, grain = np.empty((rows, channels), x.dtype), list_grain(rows, columns, channels)
    factors = np.empty(0, x.dtype) if weights is None else weights
    indices = [NO_INDICES if array is None else array for array in (edge_ids, row_counts, column_counts)]
    plain = lists[2] == 1 and weights is None and row_counts is None and column_counts is None
    if plain and (x.dtype.kind != "f" or channels * x.itemsize < VECTOR_BYTES):
        y.fill(0)
        parallel(_copy_rows, rows, x, lists[1], y, grain=4 * grain)
    else:
        parallel(_spmm, rows, x, *lists, (factors, *indices), y, grain=grain)
    return (y,)


@cpu_kernel
def _copy_rows(start: int, stop: int, x: np.ndarray, columns: np.ndarray, y: np.ndarray) -> None:
    for i in range(np.uintp(start), np.uintp(stop)):
        if columns[i] >= 0:
            for c in range(x.shape[1]):
                y[i, c] = x[np.uintp(columns[i]), c]


@traced
def _sum_list(
    x: Memory, channels: Value, columns: Memory, edges: tuple[Value, Value], factors: tuple, y: Memory, i: Value
) -> None:
    """Write y[i]. Rows narrower than a vector are summed in float64, as long lists are."""
    weights, edge_ids, row_counts, column_counts = factors
    floats, count = x.kind not in (INT32, INT64), Variable(i.constant(1))
    with when(row_counts.size > 0):
        count.value = maximum(row_counts[i], 1).to(INT64)

    def reduce(tile: tuple[int, int], kind: Any) -> None:
        # Unless its type is wider, the sum behind a mean might overflow. A scale of a power of two changes no digit.
        exponent = (count.value * 2 - 1).to(FLOAT64).bits() >> 52
        scale = (2046 - exponent << 52).reals().to(kind) if floats and kind == x.kind else 1

        def step(edge: Value, j: Value) -> Callable[[Value, Value], Value]:
            if not floats:
                return operator.add
            factor, at = Variable(x.constant(1)), Variable(edge)
            with when(weights.size > 0):
                with when(edge_ids.size > 0):
                    at.value = edge_ids[edge].to(INT64)
                factor.value = weights[at.value]
            with when(column_counts.size > 0):
                factor.value /= maximum(column_counts[j], 1)
            scaled = factor.value.to(kind) * scale
            return lambda total, value: total + scaled * value

        def finish(total: Value) -> Value:
            mean = Variable(total)
            if floats:
                with when(count.value > 1):
                    mean.value = total / (count.value.to(kind) * scale)
            return mean.value

        zeros = x.constant(0, tile[1]).to(kind)
        reduce_list(x, channels, tile, columns, edges, y + i * channels, lambda _: zeros, step, finish)

    narrow, short, wide = channels < x.lanes, edges[1] - edges[0] <= _SHORT, FLOAT64 if floats else x.kind
    for tile in narrow_tiles(x, channels):
        reduce(tile, wide)
    with when(~narrow & short):
        reduce((4, x.lanes), x.kind)
    with when(~narrow & ~short):
        reduce((4, x.lanes), wide)


@cpu_kernel
def _spmm(
    start: int,
    stop: int,
    x: np.ndarray,
    splits: np.ndarray,
    columns: np.ndarray,
    width: int,
    factors: tuple,
    y: np.ndarray,
) -> None:
    for i in range(start, stop):
        _sum_list(x, x.shape[1], columns, span(splits, width, i), factors, y, i)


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
