"""Finds the commonest value of a column in each group of rows, in bounded memory."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from voxloom.processing.grouping import Grouping
from voxloom.processing.tables import Table, length, take


class _Tally:
    """How often each pair of a group and a value occurs, and the sum and the number of its known confidences."""

    def __init__(self, dtype: np.dtype, capacity: int) -> None:
        self.values, self.counts = np.empty(capacity, dtype), np.zeros(capacity, np.int64)
        self._sums, self._known = np.zeros((2, capacity))

    def add(self, groups: np.ndarray, table: Table) -> None:
        self.values[groups] = table["value"]
        np.add.at(self.counts, groups, 1)
        if "confidence" in table:
            known = ~np.isnan(table["confidence"])
            np.add.at(self._sums, groups[known], table["confidence"][known].astype(np.float64))
            np.add.at(self._known, groups[known], 1.0)

    def confidence(self, rows: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return self._sums[rows] / self._known[rows]


def _as_keys(values: np.ndarray) -> np.ndarray:
    """Return int64 that are equal where the values are. Text is told apart by a 64-bit hash."""
    if values.dtype.kind == "f":
        return (values.astype(np.float64) + 0.0).view(np.int64)  # the sum turns −0 into 0
    if values.dtype.kind in "biu":
        return values.astype(np.int64)
    return np.fromiter(map(hash, values.tolist()), np.int64, len(values))


class Votes:
    """The votes on one column, with room in memory for `capacity` pairs of a group and a value.

    Those for the column's first value are not recorded, being all the rest, unless they come with a confidence.
    So a constant column costs nothing.
    """

    def __init__(self, first: np.ndarray, capacity: int, folder: Path | None) -> None:
        self._first = first.copy()
        self._pairs = Grouping(partial(_Tally, first.dtype), capacity, folder)

    def add(self, groups: np.ndarray, values: np.ndarray, confidence: np.ndarray | None) -> None:
        votes = {"group": groups, "value": values}
        votes = take(votes, values != self._first) if confidence is None else {**votes, "confidence": confidence}
        if length(votes):
            keys = np.stack([votes.pop("group"), _as_keys(votes["value"])], 1)
            self._pairs.add({"key": keys, **votes})

    def elect(self, winners: np.ndarray, sizes: np.ndarray, missing: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Put each group's commonest value in `winners`; of several, the smallest. Missing values never win.

        Returns:
            The mean confidence of the votes for each winner, or NaN.
        """
        leads, rest, confidence = np.zeros(len(sizes), np.int64), sizes.astype(np.int64), np.full(len(sizes), np.nan)

        def challenge(groups: np.ndarray, values: np.ndarray, counts: np.ndarray) -> np.ndarray:
            tied = (counts == leads[groups]) & (counts > 0) & (values < winners[groups])
            rows = np.flatnonzero(((counts > leads[groups]) | tied) & ~missing(values))
            np.maximum.at(leads, groups[rows], counts[rows])
            rows = rows[counts[rows] == leads[groups[rows]]]
            rows = rows[np.argsort(values[rows], kind="stable")[::-1]]
            winners[groups[rows]] = values[rows]  # the last one stays
            return rows

        for keys, tally in self._pairs.finish():
            leading = challenge(keys[:, 0], tally.values[: len(keys)], tally.counts[: len(keys)])
            confidence[keys[leading, 0]] = tally.confidence(leading)
            np.subtract.at(rest, keys[:, 0], tally.counts[: len(keys)])
        challenge(np.arange(len(rest)), self._first.repeat(len(rest)), rest)
        return confidence
