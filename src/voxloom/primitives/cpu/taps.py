"""Reversing and reading a table of taps."""

import numpy as np

from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.runtime.tracing import Memory, Value, traced, trailing_zeros


def reverse_taps(table: np.ndarray, source: np.ndarray) -> tuple[np.ndarray]:
    reverse = np.empty((len(table), len(source)), np.int32)
    parallel(_reverse, len(table), table, reverse, grain=1 + 100_000 // (table.shape[1] + 1))
    return (reverse,)


@cpu_kernel
def _reverse(start: int, stop: int, table: np.ndarray, reverse: np.ndarray) -> None:
    for tap in range(start, stop):
        for j in range(reverse.shape[1]):
            reverse[tap, j] = -1
        for i in range(table.shape[1]):
            if table[tap, i] >= 0:
                reverse[tap, table[tap, i]] = i


@traced
def _linked(table: Memory, at: Value, later: Value) -> Value:
    """A bit for each of the 64 entries from a flat index on, set unless it is negative. Prefetches 64 `later`."""
    for n in range(0, 64, 16):
        table.prefetch(at + later + n, level=2)
    return (table.run(at, 64) >= 0).mask()


@cpu_inline
def compact(table: np.ndarray, tap: int, start: int, stop: int, inputs: np.ndarray, outputs: np.ndarray) -> int:
    """List a tap's links among a range of outputs, which are numbered from `start`. Returns how many."""
    count, row = np.uintp(0), np.uintp(tap)
    for first in range(start, stop, 64):  # a bit per link: a test per entry would mispredict, or stall the loads
        linked = np.uint64(0)
        if first + 64 <= stop:
            linked = np.uint64(_linked(table, tap * table.shape[1] + first, table.shape[1]))
        else:
            for i in range(first, stop):
                linked |= np.uint64(table[row, np.uintp(i)] >= 0) << np.uint64(i - first)
        while linked:
            i = first + int(np.intp(trailing_zeros(linked)))
            inputs[count], outputs[count] = table[row, np.uintp(i)], i - start
            count += np.uintp(1)
            linked &= linked - np.uint64(1)
    return np.intp(count)  # type: ignore[return-value]


def list_taps(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows, grain = table.shape[1], 1 + 200_000 // len(table)
    splits = np.zeros(rows + 1, np.int32)
    parallel(_count, rows, table, splits[1:], grain=4 * grain)
    columns = np.empty(splits.cumsum(dtype=np.int32, out=splits)[-1], np.int32)
    parallel(_list, rows, table, splits, columns, grain=grain)
    return splits, columns


@cpu_kernel
def _count(start: int, stop: int, table: np.ndarray, counts: np.ndarray) -> None:
    for tap in range(len(table)):
        for i in range(np.uintp(start), np.uintp(stop)):
            counts[i] += table[tap, i] >= 0


@cpu_kernel
def _list(start: int, stop: int, table: np.ndarray, splits: np.ndarray, columns: np.ndarray) -> None:
    block = 1024
    cursors, inputs, outputs = np.empty(block, np.uintp), np.empty(block, np.intp), np.empty(block, np.intp)
    for low in range(start, stop, block):
        high = min(low + block, stop)
        for i in range(high - low):
            cursors[i] = splits[low + i]
        for tap in range(len(table)):
            for r in range(compact(table, tap, low, high, inputs, outputs)):
                row = np.uintp(outputs[r])
                columns[cursors[row]] = inputs[r]
                cursors[row] += np.uintp(1)
