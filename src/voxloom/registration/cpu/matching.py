"""Matching each moved source point to its nearest target point.

A search leaves a note: where the point was, its nearest row, and its distances to that and to the second nearest.
Until the point has moved far enough for the two to trade places, the note answers for it. Late in a run, that spares
nearly all searches. The rest are made in packets, in the order of the source tree's slots.

A packet holds nearby queries, one in each SIMD lane.
They want much the same leaves, so they share the walk and its mispredicted branches. A packet is an array of the tree's
type: x, y, z, the squared distance and the row that a box has to beat, and the least squared distance so far, `WIDTH`
of each. A trail for each height follows: the queries' distances to a group of boxes, and the order to visit those in.
"""

import math
from functools import reduce
from operator import or_

import numpy as np

from voxloom.neighbors.cpu.lanes import FAN, GROUP_VALUES, LEAF_VALUES, count_bits, squared_length
from voxloom.neighbors.cpu.walk import top_height
from voxloom.neighbors.tree import BOX_VALUES, LEAF, NO_ROW, SLOT_VALUES
from voxloom.registration.costs import dot
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.runtime.tracing import FLOAT64, Memory, Value, maximum, minimum, traced, trailing_zeros, where

WIDTH = 8
START = -1
BOUND, ROW, NEAREST, _TRAILS = range(3 * WIDTH, 7 * WIDTH, WIDTH)
_ORDER, _TRAIL = WIDTH * FAN, (WIDTH + 1) * FAN
PACKET_VALUES = _TRAILS + 10 * _TRAIL
_NOTE = 6 * WIDTH  # the notes of WIDTH slots lie as the head of a packet does
_BEYOND = 1.5  # how far past the limit a search looks, in squares, so that a point without a match can be spared too
_MARGIN = 1 + 1e-5  # for rounding
_RANGES = {real.bits // 8: (float(real.max), 8 * math.sqrt(real.tiny)) for real in map(np.finfo, "fd")}


def match_points(
    source: np.ndarray,
    leaves: np.ndarray,
    boxes: np.ndarray,
    notes: np.ndarray | None,
    *,
    rows: int,
    pose: tuple[float, ...],
    limit: float,
) -> tuple[np.ndarray, np.ndarray]:
    runs, matches = len(source) // (SLOT_VALUES * WIDTH), np.empty(rows + 1, np.int32)  # padding writes to the last
    if notes is None or not len(notes):
        notes = np.zeros(runs * _NOTE, leaves.dtype)
    largest, blur = _RANGES[leaves.itemsize]
    lengths = limit, min(_BEYOND * limit, largest), blur

    def match(start: int, stop: int) -> None:
        scratch = np.empty(PACKET_VALUES, leaves.dtype), np.empty(WIDTH, np.int64)
        _match_points(start, stop, source, leaves, boxes, notes, pose, lengths, *scratch, matches)

    parallel(match, runs, grain=4096 // WIDTH)
    return matches[:rows], notes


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


def _at(slot: Value, lanes: int, values: int) -> Value:
    """Where a slot's first value lies, if each run of so many lanes takes so many values."""
    return (slot & -lanes) * (values // lanes) + (slot & lanes - 1)


def _answer(source: Memory, slot: Value, matches: Memory, rows: Value, found: Value) -> None:
    matches[minimum(source.bits()[_at(slot, LEAF, LEAF_VALUES) + 3 * LEAF], rows)] = found


@traced
def _consult_notes(
    source: Memory,
    slot: Value,
    notes: Memory,
    pose: tuple[Value, ...],
    lengths: tuple[Value, ...],
    matches: Memory,
    rows: Value,
) -> Value:
    # Moves a run of points, and returns a bit for each that needs a search. The note of such a point moves with it.
    point = [source.run(_at(slot, LEAF, LEAF_VALUES) + axis * LEAF, WIDTH).to(FLOAT64) for axis in range(3)]
    moved = [(dot(pose[4 * axis :], point) + pose[4 * axis + 3]).to(notes.kind) for axis in range(3)]
    note, gate = notes + slot * (_NOTE // WIDTH), lengths[0].call("sqrt")
    before = [note.run(axis * WIDTH, WIDTH) for axis in range(3)]
    shift = squared_length([a - b for a, b in zip(moved, before)]).call("sqrt") * _MARGIN + lengths[2]
    nearest, second = (note.run(field, WIDTH).call("sqrt") for field in (NEAREST, BOUND))
    kept = (nearest + shift) * _MARGIN < minimum(second - shift, gate)
    spared = kept | (nearest > (shift + gate) * _MARGIN)
    x, y, z = (at - at for at in moved)
    wanted = (x + y + z).equals(0) & ~spared  # a point that is not finite has no match
    for axis in range(3):
        note[axis * WIDTH] = where(wanted, moved[axis], before[axis])
    found = where(kept, note.bits().run(ROW, WIDTH), -1)
    for lane in range(WIDTH):
        _answer(source, slot + lane, matches, rows, found[lane])
    return wanted.mask()


@traced
def _start_search(notes: Memory, slots: Memory, count: Value, reach: Value, packet: Memory) -> None:
    # Spare lanes repeat the last query.
    at = _at(slots[minimum(count.constant(0).counting(WIDTH), count - 1)], WIDTH, _NOTE)
    for axis in range(3):
        packet[axis * WIDTH] = (notes + axis * WIDTH)[at]
    packet[BOUND] = packet[NEAREST] = reach.spread(WIDTH)
    packet.bits().fill(ROW, WIDTH, NO_ROW)


@traced
def _scan_leaf(leaves: Memory, leaf: Value, packet: Memory) -> None:
    points, queries = leaves + leaf * LEAF_VALUES, [packet.run(axis * WIDTH, WIDTH) for axis in range(3)]
    best, best_row, second = packet.run(NEAREST, WIDTH), packet.bits().run(ROW, WIDTH), packet.run(BOUND, WIDTH)
    nearest, row = best.constant(math.inf), best_row.constant(NO_ROW)
    for i in range(LEAF):  # in order of row; padding is NaN
        distance = squared_length([queries[axis] - points[axis * LEAF + i] for axis in range(3)])
        second = minimum(maximum(nearest, distance), second)
        nearest, row = minimum(distance, nearest), where(distance < nearest, points.bits()[3 * LEAF + i], row)
    better = (nearest < best) | nearest.equals(best) & (row < best_row)
    packet[NEAREST], packet.bits()[ROW] = minimum(nearest, best), where(better, row, best_row)
    packet[BOUND] = minimum(maximum(nearest, best), second)


@traced
def _take_note(
    packet: Memory, lane: Value, source: Memory, slot: Value, notes: Memory, limit: Value, matches: Memory, rows: Value
) -> None:
    packet, note = packet + lane, notes + _at(slot, WIDTH, _NOTE)
    for field in (BOUND, ROW, NEAREST):
        note.bits()[field] = packet.bits()[field]
    row = packet.bits()[ROW]
    _answer(source, slot, matches, rows, where((row < NO_ROW) & (packet[NEAREST] <= limit), row, -1))


@cpu_kernel
def _match_points(
    start: int,
    stop: int,
    source: np.ndarray,
    leaves: np.ndarray,
    boxes: np.ndarray,
    notes: np.ndarray,
    pose: tuple[float, ...],
    lengths: tuple[float, float, float],
    packet: np.ndarray,
    slots: np.ndarray,
    matches: np.ndarray,
) -> None:
    # `lengths` is the limit, the reach of a search, and a distance below which squares lose their precision.
    # `slots` lists the points that wait for a search, which starts when those of the next run would not fit.
    count, rows = np.int64(0), len(matches) - 1
    for run in range(start, stop + 1):
        wanted = _consult_notes(source, run * WIDTH, notes, pose, lengths, matches, rows) if run < stop else 0
        if count and (run == stop or count + count_bits(wanted) > WIDTH):
            _start_search(notes, slots, count, lengths[1], packet)
            leaf = np.int64(START)
            while True:
                leaf = next_leaf(leaves, boxes, packet, leaf)
                if leaf < 0:
                    break
                _scan_leaf(leaves, leaf, packet)
            for lane in range(count):
                _take_note(packet, lane, source, slots[lane], notes, lengths[0], matches, rows)
            count = np.int64(0)
        while wanted:
            slots[count] = run * WIDTH + trailing_zeros(wanted)
            count, wanted = count + 1, wanted & wanted - 1
