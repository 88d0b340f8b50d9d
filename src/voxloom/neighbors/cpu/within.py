"""The points within a radius: one walk counts them, and a second fills the lists."""

import numpy as np

from voxloom.frameworks.checks import MAX_ROWS
from voxloom.neighbors.arguments import check_pairs
from voxloom.neighbors.cpu.lanes import count_bits, stack
from voxloom.neighbors.cpu.nearest import fill_lists
from voxloom.neighbors.cpu.queries import prepare, read_query
from voxloom.neighbors.cpu.walk import START, next_leaf, scan_leaf
from voxloom.neighbors.tree import NO_ROW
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
    most: int,
    metric: int,
    ordered: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    search = prepare(queries, points, query_batch, batch, tree)  # type: ignore[arg-type]
    if limits is None:
        limits = np.array([limit], queries.dtype)
    counts, tally = np.zeros(len(queries) + 1, np.int64), np.zeros(1, np.int64)
    parallel(_count, len(queries), *search, limits, most, metric, counts, tally, grain=256)
    splits = counts.cumsum()
    total = check_pairs(int(splits[-1]))
    distances, indices = np.empty(total, queries.dtype), np.empty(total, np.int64)
    fill_lists(search, distances, indices, int(counts.max()), limits, splits, metric, ordered)
    return distances, indices, splits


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
    most: int,
    metric: int,
    counts: np.ndarray,
    tally: np.ndarray,
) -> None:
    # The threads race to add to `tally`, so it may fall short. It only stops a count that is sure to be refused.
    trail, span, total = stack(leaves), (np.int64(0), np.int64(0)), 0
    for i in range(start, stop):
        if total + tally[0] > MAX_ROWS:
            break
        q = order[i] if len(order) else i
        query, span = read_query(leaves, clouds, queries, labels, q, span)
        limit, leaf, count = limits[q if len(limits) > 1 else 0], np.int64(START), 0
        while count < most:
            leaf = next_leaf(boxes, trail, leaf, query, metric, span, limit, np.int64(NO_ROW))
            if leaf < 0:
                break
            count += count_bits(scan_leaf(leaves, trail, leaf, query, metric, span, limit))
        counts[q + 1] = min(count, most)
        total += counts[q + 1]
    tally[0] += total
