"""Sorts a list of neighbours by distance and row."""

from math import inf

import numpy as np

from voxloom.neighbors.tree import LEAF
from voxloom.runtime.jit import cpu_inline
from voxloom.runtime.tracing import INT64, Memory, Value, Variable, loop, repeat, traced, when

_RANKED_UP_TO = 384
_LANES = 2 * LEAF
MARGIN = _LANES
"""The room that each half of the arrays needs beyond the entries."""


@traced
def copy_entries(
    distances: Memory, rows: Memory, source: Value, count: Value, to_distances: Memory, to_rows: Memory, target: Value
) -> None:
    with loop(0, count) as i:
        to_distances[i + target], to_rows[i + target] = distances[i + source], rows[i + source]


@traced
def _sort_by_rank(distances: Memory, rows: Memory, count: Value, half: Value, ranks: Memory) -> None:
    # An entry's rank is the number of lesser distances. Equal ones share it, and are inserted by row from there on.
    sorted_rows, placed = rows + half, ranks + half
    distances.fill(count, _LANES, inf)
    with loop(0, count, _LANES) as first:
        own, lesser = distances.bits().run(first, _LANES), Variable(distances.bits().constant(0, _LANES))
        with loop(0, count) as i:
            lesser.value -= own > distances.bits()[i]
        ranks[first] = lesser.value
        placed.fill(first, _LANES, 0)
    with loop(0, count) as i:
        rank, row = ranks[i].to(INT64), rows[i]
        at = Variable(rank + placed[rank])
        placed[rank] += 1
        distances[half + at.value] = distances[i]
        with when(at.value > rank, likely=False), repeat(lambda: (at.value > rank) & (sorted_rows[at.value - 1] > row)):
            sorted_rows[at.value] = sorted_rows[at.value - 1]
            at.value -= 1
        sorted_rows[at.value] = row


@cpu_inline
def sort_entries(distances: np.ndarray, rows: np.ndarray, count: int, cursors: np.ndarray) -> None:
    """Sort the first `count` entries into the second half of the arrays. `cursors` is scratch of their length.

    On a surface, squared distances spread evenly, so dealing many into buckets leaves little for a Shell sort to do.
    """
    half, buckets, most = len(rows) >> 1, 2 * count, distances.dtype.type(0)
    if count <= _RANKED_UP_TO:
        _sort_by_rank(distances, rows, count, half, cursors)
        return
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
