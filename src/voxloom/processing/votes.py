"""Finds the commonest value of a column in each group of rows, in bounded memory."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from voxloom.processing.grouping import Grouping
from voxloom.processing.tables import Table


class _Tally:
    """How often each pair of a group and a value occurs."""

    def __init__(self, dtype: np.dtype, capacity: int) -> None:
        self.values, self.counts = np.empty(capacity, dtype), np.zeros(capacity, np.int64)

    def add(self, groups: np.ndarray, table: Table) -> None:
        self.values[groups] = table["value"]
        np.add.at(self.counts, groups, 1)


def _as_keys(values: np.ndarray) -> np.ndarray:
    """Return int64 that are equal where the values are. Text is told apart by a 64-bit hash."""
    if values.dtype.kind == "f":
        return (values.astype(np.float64) + 0.0).view(np.int64)  # the sum turns −0 into 0
    if values.dtype.kind in "biu":
        return values.astype(np.int64)
    return np.fromiter(map(hash, values.tolist()), np.int64, len(values))


class Votes:
    """The votes on one column, with room in memory for `capacity` pairs of a group and a value.

    Those for the column's first value are not recorded, being all the rest. So a constant column costs nothing.
    """

    def __init__(self, first: np.ndarray, capacity: int, folder: Path | None) -> None:
        self._first = first.copy()
        self._pairs = Grouping(partial(_Tally, first.dtype), capacity, folder)

    def add(self, groups: np.ndarray, values: np.ndarray) -> None:
        if len(rows := np.flatnonzero(values != self._first)):
            values = values[rows]
            self._pairs.add({"key": np.stack([groups[rows], _as_keys(values)], 1), "value": values})

    def elect(self, winners: np.ndarray, sizes: np.ndarray, missing: Callable[[np.ndarray], np.ndarray]) -> None:
        """Put each group's commonest value in `winners`; of several, the smallest. Missing values never win."""
        leads, rest = np.zeros(len(sizes), np.int64), sizes.astype(np.int64)

        def challenge(groups: np.ndarray, values: np.ndarray, counts: np.ndarray) -> None:
            tied = (counts == leads[groups]) & (counts > 0) & (values < winners[groups])
            rows = np.flatnonzero(((counts > leads[groups]) | tied) & ~missing(values))
            np.maximum.at(leads, groups[rows], counts[rows])
            rows = rows[counts[rows] == leads[groups[rows]]]
            rows = rows[np.argsort(values[rows], kind="stable")[::-1]]
            winners[groups[rows]] = values[rows]  # the last one stays

        for keys, tally in self._pairs.finish():
            challenge(keys[:, 0], tally.values[: len(keys)], tally.counts[: len(keys)])
            np.subtract.at(rest, keys[:, 0], tally.counts[: len(keys)])
        challenge(np.arange(len(rest)), self._first.repeat(len(rest)), rest)
