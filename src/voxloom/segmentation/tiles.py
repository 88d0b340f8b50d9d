"""Cuts a cloud into overlapping tiles, so that the work on each takes bounded memory."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from voxloom.processing.chunks import finite
from voxloom.processing.spill import Spill
from voxloom.processing.tables import Table, blocks, bounds, length, take

_WIDEST = 1024  # margins across a tile, which keeps float32 offsets within it precise
_NARROWEST = 2.5  # margins across a tile whose halves would each need nearly all of its points
_BLOCK = 1 << 18


class Region:
    """Rows with finite "points", spilled to `folder`, and the box around them."""

    def __init__(self, folder: Path | None, tables: Iterable[Table] = ()) -> None:
        self.folder, self._rows = folder, Spill(folder)
        self.low, self.high = np.full(3, np.inf), np.full(3, -np.inf)
        for table in tables:
            self.add(table)

    def __len__(self) -> int:
        return self._rows.counts[0]

    def __iter__(self) -> Iterator[Table]:
        return blocks(self._rows.read(), _BLOCK)

    def add(self, table: Table) -> None:
        if length(table):
            low, high = bounds(table["points"])
            self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
            self._rows.add(table)


def cut_regions(points: Region, queries: Region, margin: float, budget: int) -> Iterator[tuple[Region, Region]]:
    """Yield the `points` and the `queries` of each tile.

    Each query is in one tile, which has every point within `margin` of it. A tile is halved
    while it has more than `budget` points, unless it is about as small as its margins allow. Cuts are
    upright while that helps, so that points stay with the ground below them.
    """
    waiting = [(points, queries)] if len(queries) else []
    while waiting:
        points, queries = waiting.pop()
        spans = queries.high - queries.low
        axis = int(spans[:2].argmax()) if spans[:2].max() > margin and spans[2] <= _WIDEST * margin else 2
        smallest = spans[axis] <= margin or max(*spans, *(points.high - points.low)) <= _NARROWEST * margin
        if smallest or (len(points) <= budget and spans.max() <= _WIDEST * margin):
            yield points, queries
        else:
            waiting += _halves(points, queries, axis, margin)


def _halves(points: Region, queries: Region, axis: int, margin: float) -> list[tuple[Region, Region]]:
    halves = [(Region(points.folder), Region(queries.folder)) for _ in range(2)]
    low, high = queries.low[axis], queries.high[axis]
    for table in queries:
        along = table["points"][:, axis]
        upper = (along > low + (high - low) / 2) | (along == high)
        for (_, asked), side in zip(halves, (upper, ~upper)):
            asked.add(take(table, side))
    for table in points:
        along = table["points"][:, axis]
        for near, asked in halves:
            near.add(take(table, (along >= asked.low[axis] - margin) & (along <= asked.high[axis] + margin)))
    return halves


def cut_tiles(
    points: np.ndarray, queries: np.ndarray, margin: float, budget: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """As `cut_regions`, for arrays: yield the rows of the finite `points` and `queries` in each tile."""

    def region(points: np.ndarray) -> Region:
        return Region(None, [take({"points": points, "row": np.arange(len(points))}, finite(points))])

    def rows(region: Region) -> np.ndarray:
        return np.concatenate([np.arange(0), *(table["row"] for table in region)])

    for near, asked in cut_regions(region(points), region(queries), margin, budget):
        yield rows(near), rows(asked)
