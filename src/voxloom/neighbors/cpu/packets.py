"""The SIMD steps of a search in which the 16 points of a leaf are the queries, one in each lane.

A *packet* is `stack` memory that holds their x, y and z, then each one's *limit* and *last row*: it takes the points
that are nearer than that squared distance, and those at it up to that row. Lanes that take no part have a limit of -1.
A *candidate* is a point that some lane could take, and goes by the place of its x in `leaves`.

Only distances are kept in order, since a vector of those is inserted with a minimum and a maximum per entry.
"""

from math import inf

from voxloom.neighbors.cpu.lanes import (
    FAN,
    GROUP_VALUES,
    LEAF_VALUES,
    Values,
    between,
    box_at,
    squared_length,
    store_gaps,
)
from voxloom.neighbors.tree import LEAF, NO_ROW
from voxloom.runtime.tracing import Memory, Real, Value, Variable, loop, maximum, minimum, traced, when, where

LIMIT, LAST_ROW, _BOUNDS = 3 * LEAF, 4 * LEAF, 5 * LEAF


def offsets_to(packet: Memory, point: Memory) -> list[Value]:
    """From each lane's query to a point in a leaf."""
    return [point[axis * LEAF] - packet.run(axis * LEAF, LEAF) for axis in range(3)]


def _never(lists: Memory) -> int:
    """An entry that no distance or row exceeds."""
    return 2 ** (lists.bits().kind.width - 1) - 1


def _clear(lists: Memory, k: Value) -> None:
    with loop(0, (k + 1) * LEAF, LEAF) as at:
        lists.bits().fill(at, LEAF, _never(lists))


def _insert(lists: Memory, k: Value, entries: Values) -> None:
    carried = [Variable(entry) for entry in entries]
    with loop(0, (k + 1) * LEAF, LEAF) as at:
        kept = lists.bits().run(at, LEAF)
        for entry in carried:
            kept, entry.value = minimum(kept, entry.value), maximum(kept, entry.value)
        lists.bits()[at] = kept


@traced
def open_packet(
    packet: Memory, lists: Memory, k: Value, leaves: Memory, leaf: Value, span: Values, limits: Memory, rows: Memory
) -> None:
    """Start a search for a leaf's finite points within a span of slots, each with a list of k + 1 distances."""
    point = [leaves.run(leaf * LEAF_VALUES + axis * LEAF, LEAF) for axis in range(3)]
    live = between(leaves, span[0] - leaf * LEAF, span[1] - leaf * LEAF, LEAF) & point[0].equals(point[0])
    for axis, values in enumerate(point):
        packet[axis * LEAF] = values
        packet[_BOUNDS + axis] = where(live, values, inf).across(minimum)[0]
        packet[_BOUNDS + 3 + axis] = where(live, values, -inf).across(maximum)[0]
    packet[LIMIT], packet.bits()[LAST_ROW] = (
        where(live, limits.run(leaf * LEAF, LEAF), -1),
        rows.run(leaf * LEAF, LEAF),
    )
    _clear(lists, k)


@traced
def measure_group(packet: Memory, boxes: Memory, group: Value, nodes: Values, gaps: Memory, at: Value) -> None:
    """`store_gaps` in `gaps[at:]`, from the box around the queries."""
    offsets = []
    for axis in range(3):
        low, high = (boxes.run(group * GROUP_VALUES + side * FAN, FAN) for side in (axis, axis + 3))
        offsets.append(maximum(maximum(low - packet[_BOUNDS + 3 + axis], packet[_BOUNDS + axis] - high), 0))
    store_gaps(squared_length(offsets), group, nodes, gaps + at)


@traced
def lanes_near(packet: Memory, boxes: Memory, node: Value) -> Value:
    """A bit for each lane whose limit takes in a node. One whose limit is 0 needs no more copies of its own point."""
    box, offsets, limit = boxes + box_at(node), [], packet.run(LIMIT, LEAF)
    for axis in range(3):
        query = packet.run(axis * LEAF, LEAF)
        offsets.append(maximum(box[axis * FAN], minimum(box[(axis + 3) * FAN], query)) - query)
    return ((squared_length(offsets) <= limit) & (limit > 0)).mask()


@traced
def add_candidates(
    packet: Memory, leaves: Memory, leaf: Value, span: Values, found: Memory, count: Value, fresh: Memory
) -> Value:
    """Add a leaf's candidates to the `count` that are `found`, put their distances in `fresh`, and say how many."""
    added = Variable(count.constant(0))
    with loop(maximum(span[0] - leaf * LEAF, 0), minimum(span[1] - leaf * LEAF, LEAF)) as lane:
        candidate = found[count + added.value] = leaf * LEAF_VALUES + lane
        distances = fresh[added.value * LEAF] = minimum(squared_length(offsets_to(packet, leaves + candidate)), inf)
        added.value -= (distances <= packet.run(LIMIT, LEAF)).mask() > 0
    return added.value


@traced
def keep_nearest(packet: Memory, lists: Memory, k: Value, fresh: Memory, count: Value) -> Real:
    """Insert distances into the lists, lower each limit to the k-th unless k is 0, and return the greatest limit."""
    packet, fresh = packet.bits(), fresh.bits()
    with when(k > 0):
        fresh.fill(count * LEAF, LEAF, _never(lists))
        with loop(0, count * LEAF, 2 * LEAF) as at:
            _insert(lists, k, [fresh.run(at, LEAF), fresh.run(at + LEAF, LEAF)])
        packet[LIMIT] = minimum(packet.run(LIMIT, LEAF), lists.bits().run((k - 1) * LEAF, LEAF))
    return packet.run(LIMIT, LEAF).across(maximum)[0].reals()


@traced
def break_ties(packet: Memory, lists: Memory, k: Value, leaves: Memory, found: Memory, count: Value) -> None:
    """Where over k candidates lie within a lane's limit, set its last row so that it takes k. Spoils the lists."""
    limit = packet.run(LIMIT, LEAF)
    with when((lists.run(k * LEAF, LEAF) <= limit).mask() > 0):
        _clear(lists, k)
        with loop(0, count) as i:
            point = leaves + found[i]
            distances = squared_length(offsets_to(packet, point))
            _insert(lists, k, [where(distances.equals(limit), point.bits()[3 * LEAF], NO_ROW) | (distances < limit)])
        packet.bits()[LAST_ROW] = lists.bits().run((k - 1) * LEAF, LEAF)
