"""Builds the tree by stable splits at the median, so equal points stay in order of row."""

import numpy as np

from voxloom.neighbors.cpu.lanes import FAN, GROUP_VALUES, LEAF_VALUES, copy_slot, get_row, set_row
from voxloom.neighbors.tree import BOX_VALUES, LEAF, NO_ROW, SLOT_VALUES, Tree, tree_sizes
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import get_num_threads, parallel

NO_LABELS = np.empty(0, np.int64)
_SAMPLES = 32  # points that choose a node's axis
_GOLDEN = 0x9E3779B9  # its multiples spread evenly over 32 bits, and fall in step with no grid
_TASK_SLOTS = 2048  # a smaller subtree is not worth a thread


def build_tree(points: np.ndarray, batch: np.ndarray | None) -> Tree:
    order = clouds = NO_LABELS
    if batch is not None:
        labels = batch.astype(np.int64, copy=False)
        order = labels.argsort(kind="stable")
        clouds = labels[order]
    count = len(points)
    slots, width = tree_sizes(count)
    leaves, spare = np.empty(slots * SLOT_VALUES, points.dtype), np.empty(slots * SLOT_VALUES, points.dtype)
    boxes = np.zeros(width * BOX_VALUES, points.dtype)
    _fill(points, order, leaves)
    size = width * LEAF
    while size > _TASK_SLOTS and count < 4 * get_num_threads() * size:
        parallel(_split, -(-count // size), leaves, spare, clouds, count, size, size // 2)
        size //= 2
    parallel(_split, -(-count // size), leaves, spare, clouds, count, size, LEAF)
    parallel(_close_leaves, slots // LEAF, leaves, boxes, grain=2048)
    _join_boxes(boxes, slots // LEAF)
    return leaves, boxes, np.empty(0, np.int64) if batch is None else clouds


@cpu_inline
def cloud_span(clouds: np.ndarray, label: int) -> tuple[int, int]:
    """The slots that a cloud fills."""
    first = last = 0
    step = len(clouds)
    while step > 0:
        half = (step + 1) >> 1
        first += half * (clouds[first + half - 1] < label)
        last += half * (clouds[last + half - 1] <= label)
        step -= half
    return first, last


@cpu_kernel
def _fill(points: np.ndarray, order: np.ndarray, leaves: np.ndarray) -> None:
    # Until its leaf is closed, a slot's four values lie side by side.
    for slot in range(len(leaves) // SLOT_VALUES):
        at, row = slot * SLOT_VALUES, NO_ROW
        x = y = z = points.dtype.type(np.nan)
        if slot < len(points):
            row = order[slot] if len(order) else slot
            if points[row, 0] * 0 + points[row, 1] * 0 + points[row, 2] * 0 == 0:
                x, y, z = points[row, 0], points[row, 1], points[row, 2]
        leaves[at], leaves[at + 1], leaves[at + 2] = x, y, z
        set_row(leaves, at + 3, row)


@cpu_inline
def _key(leaves: np.ndarray, at: int) -> float:
    value, most = leaves[np.uintp(at)], leaves.dtype.type(np.inf)
    return value if value < most else most


@cpu_inline
def _widest_axis(leaves: np.ndarray, first: int, last: int) -> int:
    x0 = y0 = z0 = leaves.dtype.type(np.inf)
    x1 = y1 = z1 = -x0
    for i in range(_SAMPLES):
        at = (first + ((i * _GOLDEN & 0xFFFFFFFF) * (last - first) >> 32)) * SLOT_VALUES
        x, y, z = leaves[np.uintp(at)], leaves[np.uintp(at + 1)], leaves[np.uintp(at + 2)]
        x0, y0, z0 = x if x < x0 else x0, y if y < y0 else y0, z if z < z0 else z0
        x1, y1, z1 = x if x > x1 else x1, y if y > y1 else y1, z if z > z1 else z1
    x, y, z = x1 - x0, y1 - y0, z1 - z0
    return 2 if z > x and z > y else 1 if y > x else 0


@cpu_inline
def _select(keys: np.ndarray, start: int, count: int, rank: int) -> tuple[float, int]:
    """The key of a rank among `keys[start:start + count]`, and how many equal keys rank before it.

    Each pass deals the keys, without branching, to the two ends of the other half of twice that much room.
    """
    source, target, other, seed = start, start + count, start, 0
    while True:
        seed += _GOLDEN
        a = keys[np.uintp(source + ((seed & 0xFFFFFFFF) * count >> 32))]
        b, c = keys[np.uintp(source + (count >> 1))], keys[np.uintp(source + (count >> 3))]
        a, b = a if a < b else b, a if a > b else b
        c = c if c < b else b
        pivot = a if a > c else c
        low, high = target, target + count - 1
        for i in range(source, source + count):
            key = keys[np.uintp(i)]
            keys[np.uintp(low)] = keys[np.uintp(high)] = key
            low += key < pivot
            high -= key > pivot
        if rank < low - target:
            source, count = target, low - target
        elif rank > high - target:
            source, count, rank = high + 1, target + count - 1 - high, rank - (high + 1 - target)
        else:
            return pivot, rank - (low - target)
        target, other = other, target


@cpu_kernel
def _split(
    start: int, stop: int, leaves: np.ndarray, spare: np.ndarray, clouds: np.ndarray, count: int, size: int, until: int
) -> None:
    # Splits subtrees of `size` slots, depth first, into nodes of `until` slots.
    for node in range(start * size, min(stop * size, count), 2 * until):
        half = (node | size) & -(node | size)
        while half > until:
            half >>= 1
            first, middle, last = node, node + half, min(node + 2 * half, count)
            if middle >= last:
                continue
            if len(clouds) and clouds[first] != clouds[last - 1]:  # only the cloud that lies across the middle moves
                span = cloud_span(clouds, clouds[middle])
                first, last = max(first, span[0]), min(last, span[1])
            axis, base = _widest_axis(leaves, first, last), first * SLOT_VALUES
            for i in range(last - first):
                spare[np.uintp(base + i)] = _key(leaves, base + i * SLOT_VALUES + axis)
            median, ties = _select(spare, base, last - first, middle - first)
            left = right = base
            for at in range(base, last * SLOT_VALUES, SLOT_VALUES):
                key = _key(leaves, at + axis)
                ties -= key == median
                step = SLOT_VALUES * ((key <= median) & ((key < median) | (ties >= 0)))
                copy_slot(spare, right, leaves, at)
                copy_slot(leaves, left, leaves, at)
                left += step
                right += SLOT_VALUES - step
            for at in range(base, right, SLOT_VALUES):
                copy_slot(leaves, left + at - base, spare, at)


@cpu_inline
def box_at(node: int) -> int:
    """Where a node's first value lies in `boxes`. The others follow in steps of `FAN`."""
    return (node >> 3) * GROUP_VALUES + (node & 7)


@cpu_inline
def _bound(boxes: np.ndarray, node: int, values: np.ndarray, lows: int, highs: int, rows: int, count: int) -> None:
    """Set a node's box around `count` points or boxes, which are stored by axis."""
    at, lowest = box_at(node), NO_ROW
    for axis in range(3):
        low, high = boxes.dtype.type(np.inf), boxes.dtype.type(-np.inf)
        for i in range(axis * count, (axis + 1) * count):
            a, b = values[np.uintp(lows + i)], values[np.uintp(highs + i)]
            low, high = a if a < low else low, b if b > high else high
        boxes[at + axis * FAN], boxes[at + (axis + 3) * FAN] = low, high
    for i in range(count):
        lowest = min(lowest, get_row(values, rows + i))
    set_row(boxes, at + 6 * FAN, lowest)


@cpu_kernel
def _close_leaves(start: int, stop: int, leaves: np.ndarray, boxes: np.ndarray) -> None:
    held = np.empty(LEAF_VALUES, leaves.dtype)
    for leaf in range(start, stop):
        at = leaf * LEAF_VALUES
        for i in range(LEAF):
            copy_slot(held, i * SLOT_VALUES, leaves, at + i * SLOT_VALUES)
        for value in range(SLOT_VALUES):
            for i in range(LEAF):
                leaves[np.uintp(at + value * LEAF + i)] = held[i * SLOT_VALUES + value]
        _bound(boxes, len(boxes) // BOX_VALUES + leaf, leaves, at, at, at + 3 * LEAF, np.int64(LEAF))


@cpu_kernel
def _join_boxes(boxes: np.ndarray, leaves: int) -> None:
    first = len(boxes) // BOX_VALUES
    last = first + leaves
    while first >= FAN:
        for node in range(last, (last + FAN - 1) & -FAN):  # the last group's spare boxes are empty
            _bound(boxes, node, boxes, node, node, node, np.int64(0))
        first, last = first // FAN, (last + FAN - 1) // FAN
        for node in range(first, last):
            at = node * GROUP_VALUES
            _bound(boxes, node, boxes, at, at + 3 * FAN, at + 6 * FAN, np.int64(FAN))
