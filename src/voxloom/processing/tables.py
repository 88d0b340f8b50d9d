"""Tables: named NumPy columns of one length."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

Table = dict[str, np.ndarray]


def length(table: Table) -> int:
    return len(next(iter(table.values())))


def take(table: Table, rows: np.ndarray | slice) -> Table:
    """Keep some rows, given as indices, a mask or a slice. A slice, or a mask that keeps all, copies nothing."""
    if isinstance(rows, slice):
        return {name: column[rows] for name, column in table.items()}
    if rows.dtype == bool:
        return table if rows.all() else take(table, np.flatnonzero(rows))
    return {name: column.take(rows, axis=0) for name, column in table.items()}


def join(tables: Sequence[Table]) -> Table:
    if len(tables) == 1:
        return tables[0]
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def blocks(tables: Iterable[Table], rows: int) -> Iterator[Table]:
    """Yield the same rows in tables of one length, but for the last."""
    held: list[Table] = []
    room = rows
    for table in tables:
        while length(table) >= room:
            yield join([*held, take(table, slice(room))])
            table, held, room = take(table, slice(room, None)), [], rows
        if length(table):
            held.append(table)
            room -= length(table)
    if held:
        yield join(held)


def bounds(values: np.ndarray) -> np.ndarray:
    """Return the least and the greatest of each of the columns of (N, C) values, as (2, C)."""
    return np.array([(column.min(), column.max()) for column in values.T]).T  # many times quicker than `min(0)`


class Sample:
    """At most `most` evenly spaced rows of a run of tables, the same however they are cut."""

    def __init__(self, most: int, stride: int = 1) -> None:
        self.table: Table = {}
        self._most, self._stride, self._seen = most, stride, 0

    def add(self, table: Table) -> None:
        new = take(table, np.arange(-self._seen % self._stride, length(table), self._stride))
        self.table = join([self.table, new]) if self.table else new
        self._seen += length(table)
        while length(self.table) > self._most:
            self.table, self._stride = take(self.table, slice(None, None, 2)), 2 * self._stride
