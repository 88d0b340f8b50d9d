"""Per-channel extremes over lists, and the routing of their gradients."""

import numpy as np

from voxloom.primitives.cpu.adjacency import flat_csr, list_grain, narrow_tiles, reduce_list, span
from voxloom.runtime.buffers import empty_rows
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.runtime.tracing import Memory, Value, maximum, minimum, traced, when, where


def segment_max(
    x: np.ndarray, splits: np.ndarray | None, columns: np.ndarray, *, smallest: bool, winners: bool
) -> tuple[np.ndarray, np.ndarray]:
    (rows, lists), channels = flat_csr(splits, columns), x.shape[1]
    y, winner = empty_rows(rows, channels, x.dtype), empty_rows(rows, channels if winners else 0, columns.dtype)
    parallel(_segment_max, rows, x, *lists, smallest, y, winner, grain=list_grain(rows, columns, channels))
    return y, winner


@traced
def _extreme(
    x: Memory, channels: Value, columns: Memory, edges: tuple[Value, Value], smallest: Value, y: Memory, i: Value
) -> None:
    """Write y[i] for a list whose first edge is not skipped. A NaN wins."""

    def fold(best: Value, value: Value) -> Value:
        return where(value.equals(value), where(smallest, minimum(value, best), maximum(value, best)), value)

    def reduce(vectors: int, lanes: int) -> None:
        first, row, tile = x + channels * columns[edges[0]], y + i * channels, (vectors, lanes)
        reduce_list(x, channels, tile, columns, edges, row, lambda c: first.run(c, lanes), lambda *_: fold)

    with when(channels >= x.lanes):
        reduce(4, x.lanes)
    for tile in narrow_tiles(x, channels):
        reduce(*tile)


@cpu_kernel
def _segment_max(
    start: int,
    stop: int,
    x: np.ndarray,
    splits: np.ndarray,
    columns: np.ndarray,
    width: int,
    smallest: bool,
    y: np.ndarray,
    winner: np.ndarray,
) -> None:
    channels = x.shape[1]
    for i in range(np.uintp(start), np.uintp(stop)):
        first, last = span(splits, width, np.intp(i))
        while first < last and columns[np.uintp(first)] < 0:
            first += 1
        if first == last:
            for c in range(channels):
                y[i, c] = 0
        else:
            _extreme(x, channels, columns, (first, last), smallest, y, i)
        if winner.shape[1]:
            for c in range(channels):
                winner[i, c] = -1  # unsigned, the highest row of all
            for edge in range(np.uintp(first), np.uintp(last)):
                if columns[edge] >= 0:
                    j, row = np.uintp(columns[edge]), np.uint32(columns[edge])
                    for c in range(channels):
                        value, held = x[j, c], np.uint32(winner[i, c])
                        winner[i, c] = row if ((value == y[i, c]) | (value != value)) & (row < held) else held


def segment_max_backward(
    v: np.ndarray, a: np.ndarray | None, b: np.ndarray | None, splits: np.ndarray | None, columns: np.ndarray
) -> tuple[np.ndarray]:
    rows, lists = flat_csr(splits, columns)
    y = empty_rows(rows, v.shape[1], v.dtype)
    parallel(_segment_max_backward, rows, v, a, b, *lists, y, grain=list_grain(rows, columns, v.shape[1]))
    return (y,)


@cpu_kernel
def _segment_max_backward(
    start: int,
    stop: int,
    v: np.ndarray,
    a: np.ndarray | None,
    b: np.ndarray | None,
    splits: np.ndarray,
    columns: np.ndarray,
    width: int,
    y: np.ndarray,
) -> None:
    nothing = v.dtype.type(0)
    for i in range(np.uintp(start), np.uintp(stop)):
        first, last = span(splits, width, np.intp(i))
        for c in range(v.shape[1]):
            y[i, c] = 0
        for edge in range(first, last):
            if columns[edge] >= 0:
                j = np.uintp(columns[edge])
                for c in range(v.shape[1]):
                    value = v[j, c]
                    match = (np.int32(j) if a is None else a[j, c]) == (np.int32(i) if b is None else b[i, c])
                    y[i, c] += value if match else nothing
