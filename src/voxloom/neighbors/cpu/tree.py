"""Builds the tree by stable splits at the median, so equal points stay in order of row.

Until its leaf is closed, a slot's four values lie side by side.
"""

from math import inf, nan
from operator import add

import numpy as np

from voxloom.neighbors.cpu.lanes import FAN, LEAF_VALUES, Values, between, box_at, stack
from voxloom.neighbors.tree import BOX_VALUES, LEAF, NO_ROW, SLOT_VALUES, Tree, tree_sizes
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import get_num_threads, parallel
from voxloom.runtime.tracing import (
    INT64,
    Memory,
    Value,
    Variable,
    loop,
    maximum,
    minimum,
    repeat,
    traced,
    trailing_zeros,
    when,
    where,
)

NO_LABELS = np.empty(0, np.int64)
_TASK_SLOTS = 4096  # a smaller subtree is not worth a thread


def build_tree(points: np.ndarray, batch: np.ndarray | None) -> Tree:
    order = clouds = NO_LABELS
    if batch is not None:
        labels = batch.astype(np.int64, copy=False)
        order = labels.argsort(kind="stable")
        clouds = labels[order]
    slots, width = tree_sizes(len(points))
    leaves, boxes = np.empty(slots * SLOT_VALUES, points.dtype), np.zeros(width * BOX_VALUES, points.dtype)
    arrays = points, order, clouds, leaves, boxes, np.empty(slots * (SLOT_VALUES + 1), points.dtype)
    size = width * LEAF
    if slots <= 2 * _TASK_SLOTS or get_num_threads() == 1:
        _split(0, 1, *arrays, size, LEAF)
    else:
        while size > _TASK_SLOTS and slots < 4 * get_num_threads() * size:
            parallel(_split, -(-slots // size), *arrays, size, size)
            size //= 2
        parallel(_split, -(-slots // size), *arrays, size, LEAF)
    return leaves, boxes, np.empty(0, np.int64) if batch is None else clouds


@traced
def cloud_span(clouds: Memory, count: Value, label: Value) -> tuple[Value, Value]:
    """The slots that a cloud fills, of `count`."""
    first, last, left = Variable(count.constant(0)), Variable(count.constant(0)), Variable(count)
    with repeat(lambda: left.value > 0):
        half = left.value + 1 >> 1
        first.value += half & (clouds[first.value + half - 1] < label)
        last.value += half & (clouds[last.value + half - 1] <= label)
        left.value -= half
    return first.value, last.value


@traced
def _fill(leaves: Memory, slots: Value, points: Memory, count: Value, order: Memory, ordered: Value) -> None:
    with loop(0, slots) as slot:
        own, row = leaves + slot * SLOT_VALUES, Variable(slot)
        own.fill(0, SLOT_VALUES, nan)
        own.bits()[3] = slot.constant(NO_ROW)
        with when(slot < count):
            with when(ordered):
                row.value = order[slot]
            own.bits()[3] = row.value
            x, y, z = (points[row.value * 3 + axis] for axis in range(3))
            with when(((x - x) + (y - y) + (z - z)).equals(0)):  # all are finite
                own[0], own[1], own[2] = x, y, z


@traced
def _copy_and_bound(leaves: Memory, first: Value, last: Value, spare: Memory, box: Memory) -> None:
    """Copy slots to `spare`, and bound them: `box` gets low x, y, z, the lowest row, and high x, y, z."""
    low, high = (Variable(leaves.constant(bound, SLOT_VALUES)) for bound in (inf, -inf))
    lowest = Variable(leaves.bits().constant(NO_ROW, SLOT_VALUES))
    with loop(first * SLOT_VALUES, last * SLOT_VALUES, SLOT_VALUES) as at:
        slot = spare[at] = leaves.run(at, SLOT_VALUES)
        low.value, high.value = minimum(slot, low.value), maximum(slot, high.value)
        lowest.value = minimum(slot.bits(), lowest.value)
    box[0], box[4] = low.value.shuffled((0, 1, 2, 7), lowest.value.reals()), high.value


@traced
def _set_box(boxes: Memory, node: Value, box: Memory) -> None:
    for place, value in enumerate((0, 1, 2, 4, 5, 6, 3)):
        boxes[box_at(node) + place * FAN] = box[value]


@traced
def _transpose_leaf(leaves: Memory, first: Value) -> None:
    slots = leaves.run(first * SLOT_VALUES, LEAF_VALUES)
    for value in range(SLOT_VALUES):
        leaves[first * SLOT_VALUES + value * LEAF] = slots.shuffled(range(value, LEAF_VALUES, SLOT_VALUES))


def _ordinal(values: Value) -> Value:
    """Integers that order as the floats do."""
    bits = values.bits()
    return bits ^ (bits >> bits.kind.width - 1 & 2 ** (bits.kind.width - 1) - 1)


def _write_keys(spare: Memory, first: Value, last: Value, box: Memory, keys: Memory) -> tuple[Value, Value]:
    """Give each slot a key along the box's widest axis, and return their range. NaN ties with the greatest.

    Slots that share a leaf with these, but are not among them, get a greater key still.
    """
    x, y, z = (box[axis + 4] - box[axis] for axis in range(3))
    axis = where((z > x) & (z > y), first.constant(2), first.constant(1) & (y > x))
    high = _ordinal(box[axis + 4])
    low = minimum(_ordinal(box[axis]), high)
    with loop(first & -LEAF, last, LEAF) as slot:
        values = spare.run(slot * SLOT_VALUES + axis, LEAF_VALUES).shuffled(range(0, LEAF_VALUES, SLOT_VALUES))
        inside = between(spare, first - slot, last - slot, LEAF)
        keys[slot] = where(inside, maximum(minimum(_ordinal(values), high), low), high + 1)
    return low, high + 1


def _select(keys: Memory, first: Value, last: Value, rank: Value, bounds: Values) -> Value:
    """A key that exactly `rank` of the keys are below, once the first of those that equal it have been lowered.

    Each pass halves the range of the keys, so there are no more passes than a key has bits.
    """
    low, high, missing = Variable(bounds[0]), Variable(bounds[1]), Variable(rank)
    with repeat(lambda: (missing.value > 0) & (low.value + 1 < high.value)):
        middle, counts = (low.value & high.value) + ((low.value ^ high.value) >> 1), Variable(keys.constant(0, LEAF))
        with loop(first & -LEAF, last, LEAF) as slot:
            counts.value -= keys.run(slot, LEAF) < middle
        short = rank - counts.value.across(add)[0]
        low.value, high.value = where(short >= 0, middle, low.value), where(short >= 0, high.value, middle)
        missing.value = where(short >= 0, short, missing.value)
    tied = Variable(first)
    with repeat(lambda: missing.value > 0):
        lowered = keys[tied.value].equals(low.value)
        keys[tied.value] += lowered
        missing.value, tied.value = missing.value + lowered, tied.value + 1
    return low.value


@traced
def _split_at_median(
    leaves: Memory, first: Value, middle: Value, last: Value, spare: Memory, box: Memory, room: Value
) -> None:
    """Move slots back from `spare`, in order, to either side of `middle`. Their keys go in `spare[room:]`."""
    keys, left = spare.bits() + room, Variable(first)
    median = _select(keys, first, last, middle - first, _write_keys(spare, first, last, box, keys))
    with loop(first, last) as slot:
        goes_left = keys[slot] < median
        place = where(goes_left, left.value, middle + slot - left.value)
        leaves[place * SLOT_VALUES] = spare.run(slot * SLOT_VALUES, SLOT_VALUES)
        left.value -= goes_left.to(INT64)


@cpu_kernel
def _split(
    start: int,
    stop: int,
    points: np.ndarray,
    order: np.ndarray,
    clouds: np.ndarray,
    leaves: np.ndarray,
    boxes: np.ndarray,
    spare: np.ndarray,
    size: int,
    least: int,
) -> None:
    # Bounds and splits subtrees of `size` slots, depth first, down to their nodes of `least` slots.
    count, slots, total, box = len(points), len(leaves) // SLOT_VALUES, len(boxes) // BOX_VALUES * LEAF, stack(leaves)
    if size == total:
        _fill(leaves, slots, points, count, order, len(order) > 0)
    for node in range(start * size, min(stop * size, slots), least):
        extent = (node | size) & -(node | size)
        while extent >= least:
            first, middle, last = node, node + (extent >> 1), min(node + extent, slots)
            _copy_and_bound(leaves, first, last, spare, box)
            _set_box(boxes, (total + node) >> trailing_zeros(extent), box)
            if extent == LEAF:
                _transpose_leaf(leaves, first)
            elif middle < count:
                if len(clouds) and clouds[first] != clouds[min(last, count) - 1]:
                    span = cloud_span(clouds, count, clouds[middle])  # only the cloud across the middle moves
                    first, last = max(first, span[0]), min(last, span[1])
                    _copy_and_bound(leaves, first, last, spare, box)
                _split_at_median(leaves, first, middle, last, spare, box, len(leaves))
            extent >>= 1
