"""Matching each moved source point to its nearest target point. A packet is a run of the source tree's slots."""

import math

import numpy as np

from voxloom.neighbors.cpu.lanes import LEAF_VALUES
from voxloom.neighbors.tree import LEAF, NO_ROW, SLOT_VALUES
from voxloom.registration.costs import dot
from voxloom.registration.cpu.packets import (
    BOUND,
    PACKET_VALUES,
    ROW,
    START,
    WIDTH,
    next_leaf,
    offsets_to_leaf,
    squared_length,
)
from voxloom.registration.cpu.tracing import FLOAT64, Memory, Value, minimum, traced, where
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel


def match_points(
    source: np.ndarray, leaves: np.ndarray, boxes: np.ndarray, *, rows: int, pose: tuple[float, ...], limit: float
) -> tuple[np.ndarray]:
    matches = np.empty(rows + 1, np.int32)  # padding writes to the last

    def match(start: int, stop: int) -> None:
        _match_points(start, stop, source, leaves, boxes, pose, limit, np.empty(PACKET_VALUES, leaves.dtype), matches)

    parallel(match, len(source) // (SLOT_VALUES * WIDTH), grain=3072 // WIDTH)
    return (matches[:rows],)


@traced
def _move(source: Memory, at: Value, pose: tuple[Value, ...], limit: Value, packet: Memory) -> None:
    # A query that is not finite gets a bound of -1, which nothing beats.
    point = [source.run(at + axis * LEAF, WIDTH).to(FLOAT64) for axis in range(3)]
    moved = [(dot(pose[4 * axis :], point) + pose[4 * axis + 3]).to(packet.kind) for axis in range(3)]
    live = sum(x - x for x in moved).equals(0)  # type: ignore[union-attr]
    for axis in range(3):
        packet[axis * WIDTH] = where(live, moved[axis], 0)
    packet[BOUND] = where(live, limit, -1)
    packet.bits().fill(ROW, WIDTH, NO_ROW)


@traced
def _scan_leaf(leaves: Memory, leaf: Value, packet: Memory) -> None:
    rows, nearest, row = leaves.bits() + (leaf * LEAF_VALUES + 3 * LEAF), math.inf, NO_ROW
    for i, offset in enumerate(offsets_to_leaf(leaves, leaf, packet)):  # in order of row
        distance = squared_length(offset)
        nearest, row = minimum(distance, nearest), where(distance < nearest, rows[i], row)  # type: ignore[assignment]
    bound, best = packet.run(BOUND, WIDTH), packet.bits().run(ROW, WIDTH)
    better = (bound > nearest) | bound.equals(nearest) & (best > row)
    packet[BOUND], packet.bits()[ROW] = minimum(bound, nearest), where(better, row, best)


@traced
def _write(source: Memory, at: Value, packet: Memory, matches: Memory, rows: Value) -> None:
    found = packet.bits().run(ROW, WIDTH)
    found = where(found < NO_ROW, found, -1)
    for lane in range(WIDTH):
        matches[minimum(source.bits()[at + (3 * LEAF + lane)], rows)] = found[lane]


@cpu_kernel
def _match_points(
    start: int,
    stop: int,
    source: np.ndarray,
    leaves: np.ndarray,
    boxes: np.ndarray,
    pose: tuple[float, ...],
    limit: float,
    packet: np.ndarray,
    matches: np.ndarray,
) -> None:
    for slot in range(start * WIDTH, stop * WIDTH, WIDTH):
        at, leaf = slot // LEAF * LEAF_VALUES + slot % LEAF, np.int64(START)
        _move(source, at, pose, limit, packet)
        while True:
            leaf = next_leaf(leaves, boxes, packet, leaf)
            if leaf < 0:
                break
            _scan_leaf(leaves, leaf, packet)
        _write(source, at, packet, matches, len(matches) - 1)
