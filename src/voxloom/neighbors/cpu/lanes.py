"""The SIMD steps of one query's search: 8 boxes or 16 points at a time.

A row travels as the bits of an integer, in a float's place. Boxes and points are measured by the same operations in
the same order, with none fused, so a box is never further than a point inside it. Distances order as their bits do,
and are compared as integers where that is quicker.
"""

from collections.abc import Sequence
from math import inf
from typing import Any

from voxloom.neighbors.tree import L1, L2, LEAF, NO_ROW, SLOT_VALUES
from voxloom.runtime.tracing import Memory, Real, Value, Variable, loop, maximum, minimum, stack_of, traced, when, where

FAN = 8
"""The boxes of a node's great-grandchildren form a group, and are measured at once."""

GROUP_VALUES = 8 * FAN
"""A group holds low x, y, z, high x, y, z and the lowest rows, `FAN` of each, then padding."""

LEAF_VALUES = SLOT_VALUES * LEAF
"""A leaf holds x, y, z and the rows, `LEAF` of each."""

Values = Sequence[Value]
stack = stack_of(160)


def box_at(node: Value) -> Value:
    """Where a node's first value lies in `boxes`. The others follow in steps of `FAN`."""
    return (node >> 3) * GROUP_VALUES + (node & 7)


def squared_length(offsets: Values) -> Value:
    x, y, z = offsets
    return x.square() + y.square() + z.square()


def length(offsets: Values, metric: Value | int) -> Value:
    if not isinstance(metric, Value) and metric == L2:
        return squared_length(offsets)
    result = Variable(squared_length(offsets))
    with when(metric > L2, likely=False):  # type: ignore[arg-type]
        x, y, z = (offset.call("fabs") for offset in offsets)
        result.value = where(metric <= L1, x + y + z, maximum(maximum(x, y), z))  # type: ignore[arg-type]
    return result.value


def box_gaps(boxes: Memory, group: Value, query: Values, metric: Value) -> Value:
    sides = [boxes.run(group * GROUP_VALUES + side * FAN, FAN) for side in range(6)]
    return length([maximum(low, minimum(high, x)) - x for x, low, high in zip(query, sides, sides[3:])], metric)


def leaf_distances(leaves: Memory, leaf: Value, query: Values, metric: Value) -> Value:
    return length([leaves.run(leaf * LEAF_VALUES + i * LEAF, LEAF) - x for i, x in enumerate(query)], metric)


def between(like: Memory, first: Value, stop: Value, lanes: int) -> Value:
    """Flags the lanes from `first` up to `stop`, both of which fit 32 bits."""
    lane = like.bits().constant(0).counting(lanes)
    return (lane >= first) & (lane < stop)


def store_gaps(found: Value, group: Value, nodes: Values, gaps: Memory) -> None:
    """Write the distances to a group's boxes: infinite outside the inclusive range of `nodes`."""
    gaps[0] = where(between(gaps, nodes[0] - group * FAN, nodes[1] + 1 - group * FAN, FAN), found, inf)


@traced
def get_row(values: Memory, at: Value) -> Value:
    """The row that is stored at an index."""
    return values.bits()[at]


@traced
def row_in(leaves: Memory, leaf: Value, lane: Value) -> Value:
    """The row of one of a leaf's points."""
    return leaves.bits()[leaf * LEAF_VALUES + 3 * LEAF + lane]


@traced
def lowest_row(boxes: Memory, node: Value) -> Value:
    """The lowest row under a node."""
    return boxes.bits()[box_at(node) + 6 * FAN]


@traced
def count_bits(bits: Value) -> Value:
    return bits.bit_count()


@traced
def measure_boxes(
    boxes: Memory, group: Value, query: Values, metric: Value, nodes: Values, gaps: Memory, at: Value
) -> None:
    """`store_gaps` in `gaps[at:]`, from a query."""
    store_gaps(box_gaps(boxes, group, query, metric), group, nodes, gaps + at)


@traced
def measure_leaf(leaves: Memory, leaf: Value, query: Values, metric: Value, limit: Value, distances: Memory) -> Value:
    """Write the distances to a leaf's points, with infinity for NaN; return a bit for each one within `limit`."""
    found = leaf_distances(leaves, leaf, query, metric)
    distances[0] = minimum(found, inf)
    return (found <= limit).mask()


def _take(values: Memory, lanes: int, rows: Memory | None = None) -> tuple[Value, Value]:
    loaded, infinite = values.bits().run(0, lanes), values.constant(inf).bits()
    least = loaded.across(minimum)
    tied = Variable(loaded.equals(least).mask())
    if rows is not None:
        with when((tied.value & tied.value - 1 > 0) & (least[0] < infinite), likely=False):
            tied_rows = where(loaded.equals(least), rows.run(0, lanes), NO_ROW)
            tied.value &= tied_rows.equals(tied_rows.across(minimum)).mask()
    lane = tied.value.trailing_zeros()
    values.bits()[0] = where(loaded.constant(0).counting(lanes).equals(lane), infinite, loaded)
    return least[0].reals(), lane


@traced
def take_box(gaps: Memory, at: Value, boxes: Memory, group: Value) -> tuple[Real, Value]:
    """The least of a group's `gaps[at:]` and its lane, where it becomes infinite. A tie goes to the lowest row."""
    return _take(gaps + at, FAN, boxes.bits() + (group * GROUP_VALUES + 6 * FAN))


@traced
def take_point(distances: Memory) -> tuple[Real, Value]:
    """The same for a leaf, whose points of one cloud are in order of row."""
    return _take(distances, LEAF)


@traced
def clear_list(best: Memory, size: Value, distance: Value) -> None:
    """Fill a sorted list with a distance that no row has. It has `size` distances, a multiple of 8, then rows."""
    with loop(0, size, FAN) as at:
        best[at] = distance.spread(FAN)
        best.bits().fill(at + size, FAN, NO_ROW)


@traced
def insert(best: Memory, size: Value, distance: Value, row: Value) -> None:
    """Insert into a sorted list, whose last entry drops out."""
    best = best.bits()
    new, new_row = distance.bits().spread(FAN), row.to(best.kind).spread(FAN)
    carry, row_carry = Variable(new), Variable(new_row)

    def handed_on(values: Value, carry: Variable) -> Value:
        shifted, carry.value = carry.value.shuffled(range(FAN - 1, 2 * FAN - 1), values), values
        return shifted

    with loop(0, size, FAN) as at:
        old, old_row = best.run(at, FAN), best.run(at + size, FAN)
        moves = new + (new_row < old_row) < old
        # A minimum, since LLVM turns a choice by `moves` into a masked store, which is slow on AMD.
        best[at] = minimum(old, handed_on(maximum(old, new), carry))
        best[at + size] = where(moves, handed_on(where(moves, old_row, new_row), row_carry), old_row)


@traced
def write_list(best: Memory, size: Value, k: Value, distances: Memory, indices: Memory, first: Value) -> None:
    """Write the first k entries of a sorted list, padded with -1 at infinity."""
    with loop(0, k) as j:
        row = best.bits()[size + j]
        distances[first + j] = where(row < NO_ROW, best[j].bits(), best.constant(inf).bits()).reals()
        indices[first + j] = where(row < NO_ROW, row, -1)


@traced
def lower_gaps(gaps: Memory, rows: Memory, at: Value, distances: Memory, taken: Value) -> None:
    """Lower a leaf's entries of `gaps` to its distances, and to -1 where the int32 `rows` hold `taken`."""
    found = where(rows.run(at, LEAF).equals(taken), -1.0, distances.run(0, LEAF))
    gaps.bits()[at] = minimum(found.bits(), gaps.bits().run(at, LEAF))


def _farthest_finder(lanes: int) -> Any:
    @traced
    def find(gaps: Memory, rows: Memory, at: Value) -> tuple[Real, Value]:
        loaded = gaps.run(at, lanes)
        most = loaded.across(maximum)
        return most[0], where(loaded.equals(most), rows.run(at, lanes), NO_ROW).across(minimum)[0]

    return find


# (gaps, rows, at) -> the greatest gap of a run, and the lowest of the int32 rows that have it.
farthest_box, farthest_point = _farthest_finder(FAN), _farthest_finder(LEAF)
