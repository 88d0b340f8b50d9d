"""Cuts a cloud into overlapping tiles, so that the work on each takes bounded memory."""

from collections.abc import Iterator

import numpy as np

_WIDEST = 1024  # margins across a tile, which keeps float32 offsets within it precise


def cut_tiles(
    points: np.ndarray, queries: np.ndarray, margin: float, budget: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows of `points` and of `queries` in each tile.

    Each finite query is in one tile, which has every point within `margin` of it. A tile is halved
    while it has more than `budget` points, unless its queries span less than the margin. Cuts are
    upright while that helps, so that points stay with the ground below them.
    """
    waiting = [(np.arange(len(points)), np.flatnonzero(np.isfinite(queries).all(1)))]
    while waiting and len(waiting[-1][1]):
        rows, asked = waiting.pop()
        low, high = np.array([_bounds(queries[asked, axis]) for axis in range(3)]).T
        spans = high - low
        axis = int(spans[:2].argmax()) if spans[:2].max() > margin and spans[2] <= _WIDEST * margin else 2
        if spans[axis] <= margin or (len(rows) <= budget and spans.max() <= _WIDEST * margin):
            yield rows, asked
            continue
        along, across = queries[asked, axis], points[rows, axis]
        upper = (along > low[axis] + spans[axis] / 2) | (along == high[axis])
        for half in (upper, ~upper):
            first, last = _bounds(along[half])
            waiting.append((rows[(across >= first - margin) & (across <= last + margin)], asked[half]))


def _bounds(values: np.ndarray) -> np.ndarray:
    return np.array([values.min(), values.max()], np.float64)
