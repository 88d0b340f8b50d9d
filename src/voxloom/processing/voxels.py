"""Merges the rows of tables by voxel, for points in any order and of any number."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from voxloom.processing.grouping import AHEAD, Grouping
from voxloom.processing.progress import Report, unreported
from voxloom.processing.spill import Sorter
from voxloom.processing.tables import Table, length, take
from voxloom.processing.votes import Votes
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.tracing import prefetch

_VOXEL_BYTES = 1 << 27  # for the voxels that are in memory at once
_PAIRS = 1 << 23  # of a voxel and a value, shared among the categories
_FARTHEST = 2.0**61  # in voxels from zero
# The columns of a voxel's state. Offsets are from its first point.
_FIRST, _OFFSETS, _COUNT, _NEAREST = 0, 3, 6, 7


@dataclass
class Rules:
    """How columns merge. "points" and "normals" are averaged; any that is not named here is the nearest point's.

    Attributes:
        measures: Columns whose known values are averaged.
        categories: Columns that get their commonest known value instead, unless one of floats shows a fraction.
        confidences: By category, a column that is averaged over the rows with the value that won.
        no_data: By column, the value that is unknown, as NaN is.
        keep_original: Give the nearest point's row unchanged, in order of the column "row".
    """

    measures: list[str] = field(default_factory=list)
    categories: list[str] = field(default_factory=list)
    confidences: dict[str, str] = field(default_factory=dict)
    no_data: Mapping[str, Any] = field(default_factory=dict)
    keep_original: bool = False

    def missing(self, name: str, values: np.ndarray) -> np.ndarray:
        unknown = values != values
        return unknown | (values == self.no_data[name]) if name in self.no_data else unknown

    def with_nan(self, name: str, values: np.ndarray) -> np.ndarray:
        return np.where(self.missing(name, values), np.nan, values) if name in self.no_data else values


def merge_by_voxel(
    tables: Iterable[Table], size: np.ndarray, rules: Rules, folder: Path | None, report: Report = unreported
) -> Sorter:
    """Return one row for each voxel, sorted by x, y and z. The voxel of a point is that of `voxel_pool`.

    Args:
        tables: Rows with finite (N, 3) "points".
        size: (3,): a voxel's edges. It is a cube, but for the units of the axes.
        rules: How the columns merge.
        folder: Where to spill.
        report: Told of the work that is left once the tables have been read.
    """
    keyed = _keyed(tables, size, rules)
    head, merged, rows, done = deque(islice(keyed, 2)), Sorter(folder), 0, 0
    if not head:
        return merged
    first = take(head[0], np.arange(1))
    each = 64 + sum(column.nbytes + 12 * column.size * (name in rules.measures) for name, column in first.items())
    capacity = _VOXEL_BYTES // each + 1
    if len(head) == 1:  # a small cloud is not worth clearing all that memory for
        capacity = min(capacity, length(head[0]))
    grouping = Grouping(partial(_Voxels, first, size, rules, folder), capacity, folder)
    while table := head.popleft() if head else next(keyed, None):
        grouping.add(table)
        rows += length(table)
    for keys, voxels in grouping.finish():
        merged.add(voxels.merged(len(keys)))
        report("merging", done := done + voxels.rows, rows)
        del keys, voxels  # before the next are filled
    return merged


def _keyed(tables: Iterable[Table], size: np.ndarray, rules: Rules) -> Iterator[Table]:
    """Add each row's voxel as its key, and strike off the categories that turn out to be none."""
    for table in filter(length, tables):
        rules.categories = [name for name in rules.categories if _is_whole(table[name])]
        yield {**table, "key": _cells(table["points"], size)}


def _cells(points: np.ndarray, size: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        cells = points / size.astype(np.promote_types(points.dtype, np.float32))
    if not -_FARTHEST < cells.min() <= cells.max() < _FARTHEST:
        stray = points[(~(abs(cells) < _FARTHEST)).any(1).argmax()]
        raise ValueError(
            f"the point {stray.tolist()} lies too many voxels of size {size[0]:g} from zero to number them. "
            "Drop the stray points, or use larger voxels."
        )
    return np.floor(cells, out=cells).astype(np.int64)


def _is_whole(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or not (np.floor(values) < values).any()


class _Voxels:
    """The running state of as many voxels as memory holds."""

    def __init__(self, first: Table, size: np.ndarray, rules: Rules, folder: Path | None, capacity: int) -> None:
        self.rows, self._size, self._rules = 0, size, rules
        self._state = np.zeros((capacity, 8))
        self._nearest = {name: np.empty((capacity, *like.shape[1:]), like.dtype) for name, like in first.items()}
        self._sums = {name: np.zeros((capacity, first[name].size)) for name in rules.measures}
        self._gaps = {name: np.zeros(sums.shape, np.uint32) for name, sums in self._sums.items()}
        self._normals = np.zeros((capacity, 3)) if "normals" in first and not rules.keep_original else None
        pairs = min(_PAIRS // max(len(rules.categories), 4), 16 * capacity)
        self._votes = {name: Votes(first[name], pairs, folder) for name in rules.categories}

    def add(self, groups: np.ndarray, table: Table) -> None:
        self.rows += len(groups)
        nearer = np.empty(len(groups), bool)
        _add_points(groups, _as_floats(table["points"]), table["key"], self._size, self._state, nearer)
        rows = np.flatnonzero(nearer)
        places = groups[rows]
        for name, column in take(table, rows).items():
            self._nearest[name][places] = column  # the last one stays
        for name, sums in self._sums.items():
            _add_values(groups, _as_floats(self._rules.with_nan(name, table[name])), sums, self._gaps[name])
        if self._normals is not None:
            _add_normals(groups, _as_floats(table["normals"]), self._normals)
        for name in self._rules.categories:
            beside = self._rules.confidences.get(name)
            self._votes[name].add(groups, table[name], self._rules.with_nan(beside, table[beside]) if beside else None)

    def merged(self, count: int) -> Table:
        table, state, rules = take(self._nearest, slice(count)), self._state[:count], self._rules
        if rules.keep_original:
            return {**table, "key": table["row"][:, None]}
        counts = state[:, _COUNT, None]
        table["points"][:] = state[:, _FIRST : _FIRST + 3] + state[:, _OFFSETS : _OFFSETS + 3] / counts
        for name, sums in self._sums.items():
            column = table[name].reshape(count, -1)
            with np.errstate(invalid="ignore"):
                means = _rounded_for(column.dtype, sums[:count] / (counts - self._gaps[name][:count]))
            np.copyto(column, means, "unsafe", where=~rules.missing(name, means))
        for name in rules.categories:
            confidence = self._votes.pop(name).elect(table[name], counts[:, 0], partial(rules.missing, name))
            if beside := rules.confidences.get(name):
                blank = rules.no_data.get(beside, np.nan if table[beside].dtype.kind == "f" else 0)
                table[beside][:] = np.where(np.isnan(confidence), blank, _rounded_for(table[beside].dtype, confidence))
        if self._normals is not None:
            sums = self._normals[:count]
            lengths = np.linalg.norm(sums, axis=1, keepdims=True)
            signs = np.where(np.einsum("ij,ij->i", sums, table["normals"]) < 0, -1, 1)[:, None]
            np.divide(signs * sums, lengths, out=table["normals"], where=lengths > 0)
        return table


def _rounded_for(dtype: np.dtype, means: np.ndarray) -> np.ndarray:
    return means if dtype.kind == "f" else np.rint(means)


def _as_floats(values: np.ndarray) -> np.ndarray:
    """Return (N, C) float64, so that each kernel is compiled once."""
    return np.ascontiguousarray(values if values.ndim == 2 else values[:, None], np.float64)


@cpu_kernel
def _add_points(
    groups: np.ndarray, points: np.ndarray, cells: np.ndarray, size: np.ndarray, state: np.ndarray, nearer: np.ndarray
) -> None:
    """Sum the points, and mark each that is the nearest so far to its voxel's centre."""
    weights = (size[0] / size[0], size[0] / size[1], size[0] / size[2])
    for row in range(len(groups)):
        coming = groups[min(row + AHEAD, len(groups) - 1)] * state.shape[1]
        prefetch(state, coming + _FIRST)
        prefetch(state, coming + _NEAREST)
        voxel, square = groups[row], 0.0
        new = state[voxel, _COUNT] == 0
        for axis in range(3):
            value = points[row, axis]
            if new:
                state[voxel, _FIRST + axis] = value
            state[voxel, _OFFSETS + axis] += value - state[voxel, _FIRST + axis]
            offset = (value - (cells[row, axis] * size[axis] + size[axis] / 2)) * weights[axis]
            square += offset * offset
        state[voxel, _COUNT] += 1
        nearer[row] = new or square < state[voxel, _NEAREST]
        if nearer[row]:
            state[voxel, _NEAREST] = square


@cpu_kernel
def _add_values(groups: np.ndarray, values: np.ndarray, sums: np.ndarray, gaps: np.ndarray) -> None:
    for row in range(len(groups)):
        prefetch(sums, groups[min(row + AHEAD, len(groups) - 1)] * sums.shape[1])
        for channel in range(values.shape[1]):
            value = values[row, channel]
            if value == value:
                sums[groups[row], channel] += value
            else:
                gaps[groups[row], channel] += 1


@cpu_kernel
def _add_normals(groups: np.ndarray, normals: np.ndarray, sums: np.ndarray) -> None:
    """The sign of a normal is often arbitrary, so each is first made to agree with its voxel's sum."""
    for row in range(len(groups)):
        voxel, dot = groups[row], 0.0
        for axis in range(3):
            dot += sums[voxel, axis] * normals[row, axis]
        if abs(dot) < np.inf:
            for axis in range(3):
                sums[voxel, axis] += -normals[row, axis] if dot < 0 else normals[row, axis]
