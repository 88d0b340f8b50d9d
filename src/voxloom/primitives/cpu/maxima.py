"""Per-channel extremes over lists, and the routing of their gradients."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from voxloom.primitives.cpu.adjacency import list_grain, span, walk
from voxloom.runtime.buffers import empty_rows
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.simd import lanes, load, prefetch, store
from voxloom.runtime.threads import parallel

_AHEAD = 12  # edges between a row's prefetch and its use


def segment_max(
    x: np.ndarray, splits: np.ndarray | None, columns: np.ndarray, *, smallest: bool, winners: bool
) -> tuple[np.ndarray, np.ndarray]:
    (rows, lists), channels = walk(splits, columns), x.shape[1]
    y, winner = empty_rows(rows, channels, x.dtype), empty_rows(rows, channels if winners else 0, columns.dtype)
    parallel(_segment_max, rows, x, *lists, smallest, y, winner, grain=list_grain(rows, columns, channels))
    return y, winner


@intrinsic
def _better(_: Any, best: Any, value: Any, smallest: Any) -> Any:
    """`value` where it beats `best` or is NaN, and `best` elsewhere. They are two numbers or two vectors."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        held, new, least = args
        floats = isinstance(getattr(best, "dtype", best), types.Float)
        compare = builder.fcmp_ordered if floats else builder.icmp_signed
        lesser, greater = (builder.select(compare(sign, new, held), new, held) for sign in "<>")
        chosen = builder.select(least, lesser, greater)
        return builder.select(builder.fcmp_unordered("uno", new, new), new, chosen) if floats else chosen

    return best(best, best, types.boolean), codegen


@cpu_inline
def _row_by_vectors(
    x: np.ndarray, columns: np.ndarray, first: int, last: int, smallest: bool, y: np.ndarray, i: int
) -> None:
    # Four vectors at a time. One that would pass the end of the row is moved back to overlap.
    channels, step = x.shape[1], lanes(x)
    end, final = channels - step, np.uintp(len(columns) - 1)
    for c in range(0, channels, 4 * step):
        c0, c1, c2, c3 = min(c, end), min(c + step, end), min(c + 2 * step, end), min(c + 3 * step, end)
        at = columns[np.uintp(first)] * channels
        b0, b1, b2, b3 = load(x, at + c0), load(x, at + c1), load(x, at + c2), load(x, at + c3)
        for edge in range(np.uintp(first), np.uintp(last)):
            at = columns[min(edge + np.uintp(_AHEAD), final)] * channels
            prefetch(x, at + c0)
            prefetch(x, at + c2)
            if columns[edge] >= 0:
                at = columns[edge] * channels
                b0, b1 = _better(b0, load(x, at + c0), smallest), _better(b1, load(x, at + c1), smallest)
                b2, b3 = _better(b2, load(x, at + c2), smallest), _better(b3, load(x, at + c3), smallest)
        store(y, i * channels + c0, b0)
        store(y, i * channels + c1, b1)
        store(y, i * channels + c2, b2)
        store(y, i * channels + c3, b3)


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
        elif channels >= lanes(x):
            _row_by_vectors(x, columns, first, last, smallest, y, np.intp(i))
        else:
            for c in range(channels):
                best = x[np.uintp(columns[np.uintp(first)]), c]
                for edge in range(np.uintp(first + 1), np.uintp(last)):
                    if columns[edge] >= 0:
                        best = _better(best, x[np.uintp(columns[edge]), c], smallest)
                y[i, c] = best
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
    rows, lists = walk(splits, columns)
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
