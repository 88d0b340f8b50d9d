"""Per-channel extremes over lists, and the routing of their gradients."""

import numpy as np

from voxloom.primitives.cpu.edges import list_grain, span, walk
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel


def maximum(
    x: np.ndarray, splits: np.ndarray | None, columns: np.ndarray, *, smallest: bool, winners: bool
) -> tuple[np.ndarray, np.ndarray]:
    rows, lists = walk(splits, columns)
    channels = x.shape[1]
    y, winner = np.empty((rows, channels), x.dtype), np.empty((rows, channels if winners else 0), np.int32)
    parallel(_maximum, rows, x, *lists, smallest, y, winner, grain=list_grain(rows, columns, channels))
    return y, winner


@cpu_kernel
def _maximum(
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
        empty = True
        for edge in range(first, last):
            if columns[edge] < 0:
                continue
            j = np.uintp(columns[edge])
            if empty:
                for c in range(channels):
                    y[i, c] = x[j, c]
            elif smallest:
                for c in range(channels):
                    value, best = x[j, c], y[i, c]
                    y[i, c] = value if (value < best) | (value != value) else best
            else:
                for c in range(channels):
                    value, best = x[j, c], y[i, c]
                    y[i, c] = value if (value > best) | (value != value) else best
            empty = False
        if empty:
            for c in range(channels):
                y[i, c] = 0
        if winner.shape[1]:
            for c in range(channels):
                winner[i, c] = -1  # unsigned, the highest row of all
            for edge in range(first, last):
                if columns[edge] >= 0:
                    j, row = np.uintp(columns[edge]), np.uint32(columns[edge])
                    for c in range(channels):
                        value, held = x[j, c], np.uint32(winner[i, c])
                        winner[i, c] = row if ((value == y[i, c]) | (value != value)) & (row < held) else held


def route(
    v: np.ndarray, a: np.ndarray | None, b: np.ndarray | None, splits: np.ndarray | None, columns: np.ndarray
) -> tuple[np.ndarray]:
    rows, lists = walk(splits, columns)
    y = np.empty((rows, v.shape[1]), v.dtype)
    parallel(_route, rows, v, a, b, *lists, y, grain=list_grain(rows, columns, v.shape[1]))
    return (y,)


@cpu_kernel
def _route(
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
