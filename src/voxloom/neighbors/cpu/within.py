"""The points within a radius: one walk counts them, and a second fills the lists."""

import numpy as np

from voxloom.frameworks.checks import MAX_ROWS
from voxloom.neighbors.arguments import check_pairs
from voxloom.neighbors.cpu.lanes import stack
from voxloom.neighbors.cpu.nearest import fill_lists
from voxloom.neighbors.cpu.queries import Search, prepare, read_query
from voxloom.neighbors.cpu.ranges import count_near
from voxloom.neighbors.cpu.walk import top_height
from voxloom.neighbors.tree import BOX_VALUES
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel


def within(
    queries: np.ndarray,
    points: np.ndarray,
    query_batch: np.ndarray | None,
    batch: np.ndarray | None,
    limits: np.ndarray | None,
    *tree: np.ndarray | None,
    limit: float,
    max_neighbors: int,
    metric: int,
    ordered: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    search = prepare(queries, points, query_batch, batch, tree)  # type: ignore[arg-type]
    if limits is None:
        limits = np.array([limit], queries.dtype)
    counts = count_within(search, limits, max_neighbors, metric, MAX_ROWS)
    splits = counts.cumsum()
    total = check_pairs(int(splits[-1]))
    distances, indices = np.empty(total, queries.dtype), np.empty(total, np.int64)
    fill_lists(search, distances, indices, min(int(counts.max()) + 1, max_neighbors), limits, splits, metric, ordered)
    return distances, indices, splits


def count_within(
    search: Search, limits: np.ndarray, max_neighbors: int, metric: int, enough: int = 2**62
) -> np.ndarray:
    """0, then how many points each query finds, within the cap. It may stop once their total exceeds `enough`."""
    counts = np.zeros(len(search.queries) + 1, np.int64)
    parallel(_count, len(search.queries), *search, limits, max_neighbors, metric, counts, np.array([enough]), grain=256)
    return counts


@cpu_kernel
def _count(
    start: int,
    stop: int,
    leaves: np.ndarray,
    boxes: np.ndarray,
    clouds: np.ndarray,
    queries: np.ndarray,
    labels: np.ndarray,
    order: np.ndarray,
    limits: np.ndarray,
    max_neighbors: int,
    metric: int,
    counts: np.ndarray,
    budget: np.ndarray,
) -> None:
    # The threads race to draw on `budget`, so it may stay too high, and never stops a count too early.
    trail, span, total, width = stack(leaves), (np.int64(0), np.int64(0)), 0, len(boxes) // BOX_VALUES
    for i in range(start, stop):
        q = order[i] if len(order) else i
        query, span = read_query(leaves, clouds, queries, labels, q, span)
        ball = query, metric, limits[q if len(limits) > 1 else 0]
        counts[q + 1] = min(
            count_near((leaves, boxes, width, top_height(width)), ball, span, trail, max_neighbors), max_neighbors
        )
        total += counts[q + 1]
        if total > 2**20:
            budget[0], total = budget[0] - total, 0
        if budget[0] < 0:
            break
