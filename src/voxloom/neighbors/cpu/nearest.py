"""The k nearest points. A few are kept in a sorted list; many are collected, and sorted whenever room runs out."""

from typing import Any

import numpy as np

from voxloom.neighbors.cpu.lanes import FAN, count_bits, get_row, insert, lowest_bit, set_row, stack, take_point
from voxloom.neighbors.cpu.queries import Search, prepare, read_query
from voxloom.neighbors.cpu.tree import NO_LABELS
from voxloom.neighbors.cpu.walk import START, Query, next_leaf, row_in, scan_leaf
from voxloom.neighbors.tree import L2, LEAF, NO_ROW, SLOT_VALUES
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.simd import prefetch
from voxloom.runtime.threads import parallel

LONGEST_LIST = 96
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


def fill_lists(search: Search, distances: np.ndarray, indices: np.ndarray, *options: Any) -> None:
    """Run `search_range` over all the queries."""
    rows = len(search.queries)
    grain = 1 + 1500 * rows // (len(indices) + 4 * rows + 1)
    parallel(search_range, rows, search, distances, indices, *options, grain=grain)


def search_range(
    start: int,
    stop: int,
    search: Search,
    distances: np.ndarray,
    indices: np.ndarray,
    k: int,
    limits: np.ndarray,
    splits: np.ndarray = NO_LABELS,
    metric: int = L2,
    ordered: bool = True,
) -> None:
    """Write each query's nearest points: k of them, or as many as `splits` says, which is at most k.

    With `splits`, any metric will do, and each query may have a limit of its own.
    Unless `ordered`, a list may come in any order.
    """
    if k <= LONGEST_LIST and not len(splits):
        _keep_sorted(start, stop, *search, float(limits[0]), k, distances, indices)
    else:
        _collect(start, stop, *search, limits, splits, k, metric, distances, indices, ordered)


@cpu_inline
def _bound_from(leaves: np.ndarray, before: Query, squared: float, query: Query) -> float:
    """A squared distance from `query` that takes in all that is within `squared` of `before`, however both round."""
    x, y, z = query[0] - before[0], query[1] - before[1], query[2] - before[2]
    reach = np.sqrt(squared) + np.sqrt(x * x + y * y + z * z) + 8 * np.sqrt(np.finfo(leaves.dtype).tiny)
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
    best, span = np.empty(2 * size, leaves.dtype), (np.int64(0), np.int64(0))
    query, worst, worst_row = (real(0), real(0), real(0)), real(0), np.int64(NO_ROW)
    for i in range(start, stop):
        if i + _AHEAD < len(order):
            prefetch(queries, order[i + _AHEAD] * 3)
            prefetch(distances, order[i + _AHEAD] * k)
            prefetch(indices, order[i + _AHEAD] * k)
        q, before, span_before = order[i] if len(order) else i, query, span
        query, span = read_query(leaves, clouds, queries, labels, q, span)
        bound = _bound_from(leaves, before, worst, query) if worst_row != NO_ROW and span == span_before else limit
        worst, worst_row, leaf = real(bound if bound < limit else limit), np.int64(NO_ROW), np.int64(START)
        for j in range(size):
            best[j] = worst
            set_row(best, size + j, NO_ROW)
        while True:
            leaf = next_leaf(boxes, trail, leaf, query, metric, span, worst, worst_row)
            if leaf < 0:
                break
            hits = scan_leaf(leaves, trail, leaf, query, metric, span, worst)
            if count_bits(hits) > 2 * k and span[0] <= leaf * LEAF <= span[1] - LEAF:
                for _ in range(k):
                    distance, lane = take_point(trail, 0)
                    insert(best, size, distance, row_in(leaves, leaf, lane))
            else:
                while hits:
                    lane = lowest_bit(hits)
                    hits &= hits - 1
                    insert(best, size, trail[lane], row_in(leaves, leaf, lane))
            worst, worst_row = best[np.uintp(k - 1)], get_row(best, size + k - 1)
        for j in range(k):
            row, at = get_row(best, size + j), np.uintp(q * k + j)
            distances[at] = leaves.dtype.type(np.inf) if row == NO_ROW else best[j]
            indices[at] = -1 if row == NO_ROW else row


@cpu_inline
def _sort(distances: np.ndarray, rows: np.ndarray, count: int, cursors: np.ndarray) -> None:
    """Sort the first `count` entries by distance and row, into the second half of the arrays.

    On a surface, squared distances spread evenly, so dealing them into buckets leaves little for a Shell sort to do.
    """
    half, buckets, most = len(rows) >> 1, 2 * count, distances.dtype.type(0)
    for i in range(count):
        most = distances[i] if distances[i] > most else most
    scale = min((buckets - 1) / np.float64(most), 1e300)
    for bucket in range(buckets + 1):
        cursors[bucket] = 0
    for i in range(count):
        cursors[np.uintp(int(distances[i] * scale) + 1)] += 1
    total = gap = 0
    for bucket in range(buckets + 1):
        gap = max(gap, cursors[bucket])
        total += cursors[bucket]
        cursors[bucket] = total
    for i in range(count):
        home = np.uintp(int(distances[i] * scale))
        at = np.uintp(half + cursors[home])
        cursors[home] += 1
        distances[at], rows[at] = distances[i], rows[i]
    while gap > 1:
        gap = gap * 4 // 13 | 1 if gap > 16 else 1
        for i in range(half + gap, half + count):
            distance, row, j = distances[np.uintp(i)], rows[np.uintp(i)], i - gap
            while j >= half and distance <= distances[np.uintp(j)]:
                if distance == distances[np.uintp(j)] and row > rows[np.uintp(j)]:
                    break
                distances[np.uintp(j + gap)], rows[np.uintp(j + gap)] = distances[np.uintp(j)], rows[np.uintp(j)]
                j -= gap
            distances[np.uintp(j + gap)], rows[np.uintp(j + gap)] = distance, row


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
    room, trail, span = min(2 * k, len(leaves) // SLOT_VALUES) + LEAF, stack(leaves), (np.int64(0), np.int64(0))
    held, rows, cursors = (
        np.empty(2 * room, leaves.dtype),
        np.empty(2 * room, np.int32),
        np.empty(2 * room + 1, np.int32),
    )
    for i in range(start, stop):
        q = order[i] if len(order) else i
        query, span = read_query(leaves, clouds, queries, labels, q, span)
        first, wanted = (splits[q], splits[q + 1] - splits[q]) if len(splits) else (q * k, k)
        worst, worst_row = limits[q if len(limits) > 1 else 0], np.int64(NO_ROW)
        leaf, count, source, done = np.int64(START), 0, 0, wanted == 0
        while not done:
            leaf = next_leaf(boxes, trail, leaf, query, metric, span, worst, worst_row)
            done = leaf < 0
            hits = 0 if done else scan_leaf(leaves, trail, leaf, query, metric, span, worst)
            while hits:
                lane = lowest_bit(hits)
                hits &= hits - 1
                held[np.uintp(count)], rows[np.uintp(count)] = trail[lane], row_in(leaves, leaf, lane)
                count += 1
            if count >= 2 * wanted or (done and (ordered or count > wanted)):
                _sort(held, rows, count, cursors)
                count, source = min(count, wanted), room * done
                if not done:
                    for j in range(count):
                        held[j], rows[j] = held[room + j], rows[room + j]
                    worst, worst_row = held[count - 1], np.int64(rows[count - 1])
        for j in range(count):
            at, place = np.uintp(first + j), np.uintp(source + j)
            distances[at], indices[at] = held[place], rows[place]
        for j in range(first + count, first + wanted):
            distances[j], indices[j] = np.inf, -1
