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
