"""Reversing and reading a table of taps."""

import numpy as np

from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import parallel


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


@cpu_inline
def compact(table: np.ndarray, tap: int, start: int, stop: int, inputs: np.ndarray, outputs: np.ndarray) -> int:
    """List a tap's links among a range of outputs, which are numbered from `start`. Returns how many."""
    count = np.uintp(0)
    for i in range(np.uintp(stop - start)):
        j = table[np.uintp(tap), np.uintp(start) + i]
        inputs[count], outputs[count] = j, i
        count += np.uintp(j >= 0)  # no branch: half of them would be mispredicted
    return np.intp(count)  # type: ignore[return-value]


def list_taps(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    splits, columns = np.zeros(table.shape[1] + 1, np.int32), np.zeros(table.size + 1, np.int32)
    _list(table, splits, columns)
    return splits, columns[:-1]  # pages past the last split are never touched, and so cost nothing


@cpu_kernel
def _list(table: np.ndarray, splits: np.ndarray, columns: np.ndarray) -> None:
    count = np.uintp(0)
    for i in range(table.shape[1]):
        for tap in range(len(table)):
            columns[count] = table[tap, i]
            count += np.uintp(table[tap, i] >= 0)
        splits[i + 1] = count
