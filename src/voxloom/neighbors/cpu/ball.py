"""The first points inside a ball. Their order matters and the search stops early, so it is a scan, not a walk."""

import numpy as np

from voxloom.neighbors.cpu.lanes import stack
from voxloom.neighbors.cpu.queries import item_labels
from voxloom.neighbors.cpu.walk import scan_leaf
from voxloom.neighbors.tree import LEAF, LINF, SLOT_VALUES, tree_sizes
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.runtime.tracing import trailing_zeros


def ball_query(
    queries: np.ndarray,
    points: np.ndarray,
    spans: np.ndarray | None,
    *,
    count: int,
    low: float,
    high: float,
    absent: int,
    metric: int,
) -> tuple[np.ndarray]:
    shape = *queries.shape[:-1], count
    if spans is None:
        spans = (item_labels(queries)[:, None] + np.arange(2)) * points.shape[1]
    queries, points = queries.reshape(-1, 3), points.reshape(-1, 3)
    if metric == LINF:  # a maximum would pass over a single NaN
        queries, points = (np.where(np.isnan(a).any(1)[:, None], np.nan, a) for a in (queries, points))
    slots = np.zeros((tree_sizes(len(points))[0], SLOT_VALUES), points.dtype)
    slots[: len(points), :3] = points
    leaves, indices = (
        slots.reshape(-1, LEAF, SLOT_VALUES).swapaxes(-1, -2).ravel(),
        np.empty((len(queries), count), np.int32),
    )
    parallel(_scan, len(queries), leaves, queries, spans, low, high, absent, metric, indices, grain=128)
    return (indices.reshape(shape),)


@cpu_kernel
def _scan(
    start: int,
    stop: int,
    leaves: np.ndarray,
    queries: np.ndarray,
    spans: np.ndarray,
    low: float,
    high: float,
    absent: int,
    metric: int,
    indices: np.ndarray,
) -> None:
    count, trail = indices.shape[1], stack(leaves)
    for q in range(start, stop):
        query, span, found = (queries[q, 0], queries[q, 1], queries[q, 2]), (spans[q, 0], spans[q, 1]), 0
        for leaf in range(span[0] // LEAF, (span[1] + LEAF - 1) // LEAF):
            hits = scan_leaf(leaves, trail, leaf, query, metric, span, leaves.dtype.type(high))
            while hits and found < count:
                lane = trailing_zeros(hits)
                hits &= hits - 1
                indices[q, found] = leaf * LEAF + lane - span[0]
                found += (trail[lane] >= low) | (trail[lane] == 0)
            if found == count:
                break
        for j in range(found, count):
            indices[q, j] = indices[q, 0] if found else 0 if j else absent
