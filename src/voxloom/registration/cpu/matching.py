"""Matching each moved source point to its nearest target point.

A search leaves a note: where the point was, its nearest row, and its distances to that and to the second nearest.
Until the point has moved far enough for the two to trade places, the note answers for it. Late in a run, that spares
nearly all searches. The rest are made in packets, in the order of the source tree's slots.
"""

import math

import numpy as np

from voxloom.neighbors.cpu.lanes import LEAF_VALUES, count_bits, squared_length
from voxloom.neighbors.tree import LEAF, NO_ROW, SLOT_VALUES
from voxloom.registration.costs import dot
from voxloom.registration.cpu.packets import BOUND, NEAREST, PACKET_VALUES, ROW, START, WIDTH, next_leaf
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.runtime.tracing import FLOAT64, Memory, Value, maximum, minimum, traced, trailing_zeros, where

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
