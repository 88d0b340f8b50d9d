"""The k nearest points. A few are kept in a sorted list; many are collected, and sorted whenever room runs out."""

import numpy as np

from voxloom.neighbors.cpu.lanes import (
    FAN,
    clear_list,
    count_bits,
    get_row,
    insert,
    row_in,
    stack,
    take_point,
    write_list,
)
from voxloom.neighbors.cpu.ordering import MARGIN, copy_entries, sort_entries
from voxloom.neighbors.cpu.queries import Search, prepare, read_query
from voxloom.neighbors.cpu.ranges import COMPRESS_TABLE, gather_near
from voxloom.neighbors.cpu.tree import NO_LABELS
from voxloom.neighbors.cpu.walk import START, Query, next_leaf, scan_leaf, top_height
from voxloom.neighbors.tree import BOX_VALUES, L2, LEAF, NO_ROW, SLOT_VALUES
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.runtime.tracing import prefetch, stack_of, trailing_zeros

LONGEST_LIST = 96
_list_stack = stack_of(2 * LONGEST_LIST)
_AHEAD = 4  # queries between a row's prefetch and its use


def nearest(
    queries: np.ndarray,
    points: np.ndarray,
    query_batch: np.ndarray | None,
    batch: np.ndarray | None,
    *tree: np.ndarray | None,
    k: int,
    limit: float,
) -> tuple[np.ndarray, np.ndarray]:
    shape = (*queries.shape[:-1], k)
    distances, indices = np.empty(shape, queries.dtype), np.empty(shape, np.int64)
    search = prepare(queries, points, query_batch, batch, tree)  # type: ignore[arg-type]
    fill_lists(search, distances.reshape(-1), indices.reshape(-1), k, np.array([limit], queries.dtype))
    if points.ndim == 3:
        indices -= np.arange(len(points))[:, None, None] * points.shape[1]
        np.maximum(indices, -1, out=indices)
    return distances, indices


def fill_lists(
    search: Search,
    distances: np.ndarray,
    indices: np.ndarray,
    k: int,
    limits: np.ndarray,
    splits: np.ndarray = NO_LABELS,
    metric: int = L2,
    ordered: bool = True,
) -> None:
    """Write each query's nearest points: k of them, or as many as `splits` says, which is k at most.

    With `splits`, any metric will do, and each query may have a limit of its own.
    Unless `ordered`, a list may come in any order.
    """
    rows = len(search.queries)
    grain = 1 + 1500 * rows // (len(indices) + 4 * rows + 1)
    if k <= LONGEST_LIST and not len(splits):
        parallel(_keep_sorted, rows, *search, float(limits[0]), k, distances, indices, grain=grain)
    else:
        parallel(_collect, rows, *search, limits, splits, k, metric, distances, indices, ordered, grain=grain)


@cpu_inline
def _bound_from(before: Query, squared: float, query: Query) -> float:
    """A squared distance from `query` that takes in all that is within `squared` of `before`, however both round."""
    x, y, z = query[0] - before[0], query[1] - before[1], query[2] - before[2]
    reach = np.sqrt(squared) + np.sqrt(x * x + y * y + z * z) + 1e-18  # squares under this one's lose bits
    return reach * reach * 1.00001


@cpu_kernel
def _keep_sorted(
    start: int,
    stop: int,
    leaves: np.ndarray,
    boxes: np.ndarray,
    clouds: np.ndarray,
    queries: np.ndarray,
    labels: np.ndarray,
    order: np.ndarray,
    limit: float,
    k: int,
    distances: np.ndarray,
    indices: np.ndarray,
) -> None:
    real, metric, size, trail = leaves.dtype.type, np.int64(L2), (k + FAN - 1) & -FAN, stack(leaves)
    best, span = _list_stack(leaves), (np.int64(0), np.int64(0))
    query, worst, worst_row = (real(0), real(0), real(0)), real(0), np.int64(NO_ROW)
    for i in range(start, stop):
        if i + _AHEAD < len(order):
            prefetch(queries, order[i + _AHEAD] * 3)
            prefetch(distances, order[i + _AHEAD] * k)
            prefetch(indices, order[i + _AHEAD] * k)
        q, before, span_before = order[i] if len(order) else i, query, span
        query, span = read_query(leaves, clouds, queries, labels, q, span)
        bound = _bound_from(before, worst, query) if worst_row != NO_ROW and span == span_before else limit
        worst, worst_row, leaf = real(bound if bound < limit else limit), np.int64(NO_ROW), np.int64(START)
        clear_list(best, size, worst)
        while True:
            leaf = next_leaf(boxes, trail, leaf, query, metric, span, worst, worst_row)
            if leaf < 0:
                break
            hits = scan_leaf(leaves, trail, leaf, query, metric, span, worst)
            if count_bits(hits) > 2 * k and span[0] <= leaf * LEAF <= span[1] - LEAF:
                for _ in range(k):
                    distance, lane = take_point(trail)
                    insert(best, size, distance, row_in(leaves, leaf, lane))
            else:
                while hits:
                    lane = trailing_zeros(hits)
                    hits &= hits - 1
                    insert(best, size, trail[lane], row_in(leaves, leaf, lane))
            worst, worst_row = best[k - 1], get_row(best, size + k - 1)
        write_list(best, size, k, distances, indices, q * k)


@cpu_kernel
def _collect(
    start: int,
    stop: int,
    leaves: np.ndarray,
    boxes: np.ndarray,
    clouds: np.ndarray,
    queries: np.ndarray,
    labels: np.ndarray,
    order: np.ndarray,
    limits: np.ndarray,
    splits: np.ndarray,
    k: int,
    metric: int,
    distances: np.ndarray,
    indices: np.ndarray,
    ordered: bool,
) -> None:
    # A list of `splits` that is shorter than k holds all that is within its limit, and so needs no ranked walk.
    room, trail = min(2 * k, len(leaves) // SLOT_VALUES) + FAN * LEAF + MARGIN, stack(leaves)
    held, rows = np.empty(2 * room, leaves.dtype), np.empty(2 * room, np.int32)
    cursors, width, span = np.empty(2 * room, np.int32), len(boxes) // BOX_VALUES, (np.int64(0), np.int64(0))
    tree = leaves, boxes, width, top_height(width)
    for i in range(start, stop):
        q = order[i] if len(order) else i
        query, span = read_query(leaves, clouds, queries, labels, q, span)
        first, wanted = (splits[q], splits[q + 1] - splits[q]) if len(splits) else (q * k, k)
        worst, worst_row = limits[q if len(limits) > 1 else 0], np.int64(NO_ROW)
        leaf, count, source, done = np.int64(START), 0, 0, False
        while not done:
            if wanted < k:
                count, done = (
                    gather_near(tree, (query, metric, worst), span, trail, wanted, COMPRESS_TABLE, held, rows),
                    True,
                )
            else:
                leaf = next_leaf(boxes, trail, leaf, query, metric, span, worst, worst_row)
                done = leaf < 0
            hits = 0 if done else scan_leaf(leaves, trail, leaf, query, metric, span, worst)
            while hits:
                lane = trailing_zeros(hits)
                hits &= hits - 1
                distance, row = trail[lane], row_in(leaves, leaf, lane)
                held[np.uintp(count)], rows[np.uintp(count)] = distance, row
                count += (distance < worst) | (row < worst_row)
            if (ordered or count > wanted) if done else count >= 2 * wanted:
                sort_entries(held, rows, count, cursors)
                count, source = min(count, wanted), room * done
                if not done:
                    copy_entries(held, rows, room, count, held, rows, 0)
                    worst, worst_row = held[count - 1], np.int64(rows[count - 1])
        copy_entries(held, rows, source, count, distances, indices, first)
        for j in range(first + count, first + wanted):
            distances[j], indices[j] = np.inf, -1
