"""Groups rows by a key in bounded memory, by hybrid hash aggregation.

The first keys to appear get a place in a hash table, and their rows are aggregated at once. Once it is full, the rows
of other keys are spilled into buckets, each of which is later grouped in the same way. So one aggregate sees all the
rows of a key, in their order, and its result depends neither on the table's size nor on how the rows were cut.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import numpy as np

from voxloom.processing.spill import Spill
from voxloom.processing.tables import Table, blocks, take
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.tracing import prefetch

AHEAD = 16
"""Rows in no order meet their groups all over memory, so kernels fetch those of this many rows ahead."""
_BLOCK = 1 << 18
_MIXER = 0x9E3779B97F4A7C15


class Aggregate(Protocol):
    def add(self, groups: np.ndarray, table: Table) -> None:
        """Take in some rows, given the number of each one's group."""


A = TypeVar("A", bound=Aggregate)


class Grouping(Generic[A]):
    """Groups tables by their column "key", which is (N, K) int64.

    Args:
        start: Makes an aggregate with room for a number of groups.
        capacity: That number.
        folder: Where rows are spilled.
    """

    def __init__(
        self, start: Callable[[int], A], capacity: int, folder: Path | None, depth: int = 0, buckets: int = 64
    ) -> None:
        self._start, self._capacity, self._depth, self._buckets = start, capacity, depth, buckets
        self._aggregate, self._overflow = start(capacity), Spill(folder)
        self._slots = np.zeros(1 << (2 * capacity - 1).bit_length(), np.int32)
        self._keys, self._count = np.empty((0, 0), np.int64), 0

    def add(self, table: Table) -> None:
        keys = np.ascontiguousarray(table["key"])
        if not self._count:
            self._keys = np.empty((self._capacity, keys.shape[1]), np.int64)
        groups = np.empty(len(keys), np.intp)
        self._count = _number(keys, self._keys, self._count, self._slots, self._depth, groups)
        if len(late := np.flatnonzero(groups < 0)):
            self._overflow.scatter(table, late, groups[late] % self._buckets)
            table, groups = take(table, groups >= 0), groups[groups >= 0]
        self._aggregate.add(groups, table)

    def finish(self) -> Iterator[tuple[np.ndarray, A]]:
        """Yield aggregates with the keys of their groups. Each key is in just one."""
        if self._count:
            yield self._keys[: self._count], self._aggregate
        del self._keys, self._slots, self._aggregate
        for bucket, rows in self._overflow.counts.items():
            rest = Grouping(
                self._start, min(self._capacity, rows), self._overflow.folder, self._depth + 1, rows // self._capacity
            )
            for table in blocks(self._overflow.read(bucket), _BLOCK):
                rest.add(table)
            yield from rest.finish()


@cpu_kernel
def _number(keys: np.ndarray, known: np.ndarray, count: int, slots: np.ndarray, seed: int, groups: np.ndarray) -> int:
    """Number the keys in order of appearance, and return how many are known. One without room gets a negative hash.

    A slot holds 1 more than the number of a key in `known`, or 0.
    """
    mask, width = len(slots) - 1, keys.shape[1]
    for row in range(len(keys)):
        mixed = np.uint64(seed) * np.uint64(_MIXER)
        for axis in range(width):
            mixed = (mixed ^ np.uint64(keys[row, axis])) * np.uint64(_MIXER)
            mixed ^= mixed >> np.uint64(32)
        groups[row] = (mixed * np.uint64(_MIXER)) >> np.uint64(16)
    for row in range(len(keys)):
        if row + 2 * AHEAD < len(keys):
            prefetch(slots, groups[row + 2 * AHEAD] & mask)
            prefetch(known, max(slots[groups[row + AHEAD] & mask] - 1, 0) * width)
        slot = groups[row] & mask
        while slots[slot]:
            different = 0
            for axis in range(width):
                different |= known[slots[slot] - 1, axis] ^ keys[row, axis]
            if not different:
                break
            slot = (slot + 1) & mask
        if not slots[slot] and count < len(known):
            for axis in range(width):
                known[count, axis] = keys[row, axis]
            count += 1
            slots[slot] = count
        groups[row] = slots[slot] - 1 if slots[slot] else -1 - (groups[row] >> 26)
    return count
