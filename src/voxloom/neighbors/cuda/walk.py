"""Each lane walks the tree for a query of its own, nearer child first.

A lane needs no stack: bit h of its `trail` says that the sibling of its node's h-th ancestor is still to be visited.
Lanes go on until all have reached a leaf, and then scan their leaves together.
"""

import triton
import triton.language as tl

from voxloom.neighbors import tree
from voxloom.neighbors.cuda.tree import INF, LEAF, NO_ROW, as_row, is_finite
from voxloom.primitives.cuda.bits import lowest_bit

L2, L1 = tl.constexpr(tree.L2), tl.constexpr(tree.L1)


@triton.jit
def anywhere(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) > 0


@triton.jit
def load_four(values: tl.tensor, index: tl.tensor) -> tl.tuple:
    """x, y, z and the row of a slot or of half a box, in one wide load."""
    four = tl.load(values + index.to(tl.int64)[:, None] * 4 + tl.arange(0, 4)[None, :])
    even, odd = four.reshape(index.shape[0], 2, 2).split()
    x, z = even.split()
    y, row = odd.split()
    return x, y, z, as_row(row)


@triton.jit
def norm(x: tl.tensor, y: tl.tensor, z: tl.tensor, METRIC: tl.constexpr) -> tl.tensor:
    if METRIC == L2:
        return x * x + y * y + z * z
    elif METRIC == L1:
        return tl.abs(x) + tl.abs(y) + tl.abs(z)
    else:
        return tl.where(x == x, tl.maximum(tl.maximum(tl.abs(x), tl.abs(y)), tl.abs(z)), x)


@triton.jit
def distance_to(point: tl.tuple, query: tl.tuple, METRIC: tl.constexpr) -> tl.tensor:
    return norm(point[0] - query[0], point[1] - query[1], point[2] - query[2], METRIC)


@triton.jit
def gap_to(low: tl.tuple, high: tl.tuple, query: tl.tuple, METRIC: tl.constexpr) -> tl.tensor:
    """The distance to a box. Rounding never makes it exceed `distance_to` a point inside."""
    x = tl.maximum(low[0], tl.minimum(high[0], query[0]))
    y = tl.maximum(low[1], tl.minimum(high[1], query[1]))
    z = tl.maximum(low[2], tl.minimum(high[2], query[2]))
    return distance_to((x, y, z), query, METRIC)


@triton.jit
def precedes(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """Compares pairs of a distance and a row."""
    return (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


@triton.jit
def cloud_span(clouds: tl.tensor, count: tl.tensor, label: tl.tensor) -> tl.tuple:
    """The slots that each lane's cloud fills."""
    first = tl.zeros(label.shape, tl.int32)
    last = first
    while count > 0:
        half = count - (count >> 1)
        first += tl.where(tl.load(clouds + first + half - 1) < label, half, 0)
        last += tl.where(tl.load(clouds + last + half - 1) <= label, half, 0)
        count -= half
    return first, last


@triton.jit
def _test_box(
    boxes: tl.tensor, node: tl.tensor, query: tl.tuple, floor: tl.tensor, worst: tl.tuple, METRIC: tl.constexpr
) -> tl.tuple:
    """The distance to a node with its lowest row, and whether it could hold a point from `floor` to `worst`."""
    low, high = load_four(boxes, 2 * node), load_four(boxes, 2 * node + 1)
    gap = gap_to(low, high, query, METRIC), low[3]
    wanted = precedes(gap, worst)
    if floor is not None:
        x = tl.maximum(query[0] - low[0], high[0] - query[0])
        y = tl.maximum(query[1] - low[1], high[1] - query[1])
        z = tl.maximum(query[2] - low[2], high[2] - query[2])
        wanted &= norm(x, y, z, METRIC) >= floor
    return gap, wanted


@triton.jit
def start_walk(query: tl.tuple, live: tl.tensor) -> tl.tuple:
    """The node, trail and liveness that a walk starts from."""
    return tl.full(live.shape, 1, tl.int32), tl.zeros(live.shape, tl.int32), live & is_finite(*query)


@triton.jit
def next_leaf(
    boxes: tl.tensor,
    width: tl.tensor,
    walk: tl.tuple,
    query: tl.tuple,
    span: tl.tuple,
    floor: tl.tensor,
    worst: tl.tuple,
    METRIC: tl.constexpr,
) -> tl.tuple:
    """Move each live lane to its next leaf that could beat `worst`; a lane that has none left is live no more.

    `span` and `floor` may be None. With them, a walk keeps to those slots, and skips what is all nearer than that.
    """
    node, trail, live = walk
    back, moving = node >= width, live
    height = tl.where(back, 0, lowest_bit(width))
    while anywhere(moving):
        live &= ~(moving & back) | (trail != 0)
        moving &= live
        up = tl.where(moving & back, lowest_bit(trail) + 1, 0)
        seen = tl.where(up > 0, 2 * node >> up, 0)
        node, trail, height = node >> up, trail >> up, height + up
        left = tl.where(moving, 2 * node, 2)
        left_gap, to_left = _test_box(boxes, left, query, floor, worst, METRIC)
        right_gap, to_right = _test_box(boxes, left + 1, query, floor, worst, METRIC)
        to_left &= moving & (left != seen)
        to_right &= moving & (left + 1 != seen)
        if span is not None:
            middle = ((left + 1 << tl.maximum(height - 1, 0)) - width) * LEAF
            to_left &= span[0] < middle
            to_right &= span[1] > middle
        back = ~(to_left | to_right)
        node = tl.where(back, node, left + (to_right & (~to_left | precedes(right_gap, left_gap))).to(tl.int32))
        trail = tl.where(back, trail, 2 * trail + (to_left & to_right).to(tl.int32))
        height = tl.where(back, height, height - 1)
        moving &= node < width
    return node, trail, live


@triton.jit
def first_slot(walk: tl.tuple, width: tl.tensor) -> tl.tensor:
    """Where each lane's leaf starts. Lanes that are not live get a leaf that is safe to read."""
    return tl.where(walk[2], walk[0] - width, 0) * LEAF


@triton.jit
def nearest_one(
    leaves: tl.tensor,
    boxes: tl.tensor,
    width: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    squared: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
) -> tl.tuple:
    """The squared distance and row of the nearest point in a tree of one cloud, if it beats the ones given.

    Start from a known candidate, or from the furthest squared distance to accept and a row of -1.
    """
    real: tl.constexpr = leaves.dtype.element_ty
    query = x.to(real), y.to(real), z.to(real)
    squared, row = squared.to(real), row & NO_ROW
    walk = next_leaf(boxes, width, start_walk(query, live), query, None, None, (squared, row), L2)
    while anywhere(walk[2]):
        slot = first_slot(walk, width)
        for lane in tl.static_range(LEAF):
            point = load_four(leaves, slot + lane)
            found = distance_to(point, query, L2)
            better = walk[2] & (found < INF) & precedes((found, point[3]), (squared, row))
            squared, row = tl.where(better, found, squared), tl.where(better, point[3], row)
        walk = next_leaf(boxes, width, walk, query, None, None, (squared, row), L2)
    return squared, tl.where(row == NO_ROW, -1, row)
