"""Walks the tree three levels at a step, nearest box first, and among equally near ones the lowest row.

A walk's `trail` is `stack` memory: the distances to the current leaf's points, then, for each height, the distances
to the boxes that are still to be visited.
"""

from typing import Any

import numpy as np

from voxloom.neighbors.cpu.lanes import (
    FAN,
    lowest_row,
    measure_boxes,
    measure_leaf,
    take_box,
)
from voxloom.neighbors.tree import BOX_VALUES, LEAF
from voxloom.runtime.jit import cpu_inline
from voxloom.runtime.tracing import trailing_zeros

Query = tuple[float, float, float]
Span = tuple[int, int]
START = -1


@cpu_inline
def top_height(width: int) -> int:
    """How many steps the first group lies above the groups of leaves."""
    return (trailing_zeros(width) - 1) * 11 >> 5  # a third of it


@cpu_inline
def next_leaf(
    boxes: np.ndarray, trail: Any, leaf: int, query: Query, metric: int, span: Span, worst: float, worst_row: int
) -> int:
    """The next leaf after `leaf`, or the first after `START`, that could beat a finite distance and a row; else -1."""
    width = len(boxes) // BOX_VALUES
    first, last, top = width + (span[0] >> 4), width + ((span[1] - 1) >> 4), top_height(width)
    group, height, fresh = (width + leaf) >> 3, 0, leaf == START
    if fresh:
        if query[0] * 0 + query[1] * 0 + query[2] * 0 != 0:  # not finite
            return -1
        group, height = width >> 3 * top + 3, top
    while True:
        at = LEAF + height * FAN
        if fresh:
            measure_boxes(boxes, group, query, metric, (first >> 3 * height, last >> 3 * height), trail, at)
        gap, lane = take_box(trail, at, boxes, group)
        node, fresh = group * FAN + lane, False
        if not gap <= worst:
            if height == top:
                return -1
            group, height = group >> 3, height + 1
        elif gap < worst or lowest_row(boxes, node) < worst_row:
            if height == 0:
                return node - width
            group, height, fresh = node, height - 1, True


@cpu_inline
def scan_leaf(leaves: np.ndarray, trail: Any, leaf: int, query: Query, metric: int, span: Span, limit: float) -> int:
    """Measure a leaf's points into the trail, and return a bit for each that is within the limit and the span."""
    hits = measure_leaf(leaves, leaf, query, metric, limit, trail)
    before, after = span[0] - leaf * LEAF, span[1] - leaf * LEAF
    if before > 0 or after < LEAF:
        hits &= (1 << min(after, LEAF)) - 1 & -1 << max(before, 0)
    return hits
