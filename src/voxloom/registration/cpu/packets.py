"""Walks the tree with a packet of nearby queries, one in each SIMD lane.

They want much the same leaves, so they share the walk and its mispredicted branches. A packet is an array of the tree's
type: x, y, z, the squared distance and the row that a box has to beat, and the least squared distance so far, `WIDTH`
of each. A trail for each height follows: the queries' distances to a group of boxes, and the order to visit those in.
"""

from functools import reduce
from operator import or_

import numpy as np

from voxloom.neighbors.cpu.lanes import FAN, GROUP_VALUES, LEAF_VALUES, squared_length
from voxloom.neighbors.cpu.walk import top_height
from voxloom.neighbors.tree import BOX_VALUES
from voxloom.runtime.jit import cpu_inline
from voxloom.runtime.tracing import Memory, Value, maximum, minimum, traced, where

WIDTH = 8
START = -1
BOUND, ROW, NEAREST, _TRAILS = range(3 * WIDTH, 7 * WIDTH, WIDTH)
_ORDER, _TRAIL = WIDTH * FAN, (WIDTH + 1) * FAN
PACKET_VALUES = _TRAILS + 10 * _TRAIL


def _visited(order: Value) -> int:
    return 2 ** (order.kind.width - 1) - 1


@traced
def _measure_boxes(boxes: Memory, group: Value, first: Value, last: Value, packet: Memory, height: Value) -> None:
    # The box that is nearest to the queries, all told, comes first. Only the nodes from `first` to `last` exist.
    boxes, trail, total = boxes + group * GROUP_VALUES, packet + (_TRAILS + height * _TRAIL), 0
    lows, highs = ([boxes.run((side + axis) * FAN, FAN) for axis in range(3)] for side in (0, 3))
    for lane in range(WIDTH):
        query = [packet[axis * WIDTH + lane] for axis in range(3)]
        gaps = squared_length([maximum(low, minimum(high, at)) - at for low, high, at in zip(lows, highs, query)])
        trail[lane * FAN], total = gaps, minimum(gaps, packet[BOUND + lane]) + total
    node = (group * FAN).to(trail.bits().kind).counting(FAN)
    order = total.bits() & -FAN | node & FAN - 1  # type: ignore[attr-defined]
    trail.bits()[_ORDER] = where((node >= first) & (node <= last), order, _visited(order))


@traced
def _take_box(boxes: Memory, group: Value, packet: Memory, height: Value) -> Value:
    # The next box of a group that some query still wants, or -1. Distances order as their bits do.
    rows, packet = boxes.bits().run(group * GROUP_VALUES + 6 * FAN, FAN), packet.bits()
    trail = packet + (_TRAILS + height * _TRAIL)
    wanted = [trail.run(i * FAN, FAN) + (rows < packet[ROW + i]) < packet[BOUND + i] for i in range(WIDTH)]
    order = trail.run(_ORDER, FAN)
    order = where(reduce(or_, wanted), order, _visited(order))
    least = order.across(minimum)
    trail[_ORDER] = order | order.equals(least).to(order.kind) & _visited(order)
    return where(least[0] < _visited(order), least[0] & FAN - 1, -1)


@cpu_inline
def next_leaf(leaves: np.ndarray, boxes: np.ndarray, packet: np.ndarray, leaf: int) -> int:
    """The next leaf after `leaf`, or the first after `START`, that some query wants; else -1."""
    width = len(boxes) // BOX_VALUES
    last, top = width + len(leaves) // LEAF_VALUES - 1, top_height(width)
    group, height, fresh = (width + leaf) >> 3, np.int64(0), leaf == START
    if fresh:
        group, height = width >> 3 * top + 3, top
    while True:
        if fresh:
            _measure_boxes(boxes, group, width >> 3 * height, last >> 3 * height, packet, height)
        box = _take_box(boxes, group, packet, height)
        fresh = box >= 0
        if not fresh:
            if height == top:
                return -1
            group, height = group >> 3, height + 1
        elif height == 0:
            return group * FAN + box - width
        else:
            group, height = group * FAN + box, height - 1
