"""Points in boxes on the CPU. A coarse map of where boxes lie settles most points, and the others ask the tree."""

import math

import numpy as np

from voxloom.boxes.arguments import ROUNDING
from voxloom.boxes.cpu.geometry import frames_of, holds, labels_of
from voxloom.boxes.cpu.tree import FAN, STACK, build_tree, region_of, search
from voxloom.boxes.points import check_members
from voxloom.keys.cpu import sort_keys
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import parallel

_NONE = np.empty(0, np.int64)

_Grid = tuple[float, float, float, float]
"""The map's low x and y, and its cells per unit of each."""


def _arguments(points: np.ndarray, boxes: np.ndarray, batch: np.ndarray | None, box_batch: np.ndarray | None) -> tuple:
    frames, box_labels = frames_of(boxes), labels_of(box_batch, len(boxes))
    nodes, order = build_tree(frames, box_labels)
    side = min(math.isqrt(len(points)) // 2, 512) + 1
    cover = np.zeros((side + 1, side + 1), np.int32)
    grid = _map_boxes(frames, nodes[-1], cover)
    return points, labels_of(batch, 0), frames, box_labels, nodes, order, cover, grid, ROUNDING[points.itemsize]


def first_box(
    points: np.ndarray, boxes: np.ndarray, batch: np.ndarray | None, box_batch: np.ndarray | None
) -> tuple[np.ndarray]:
    lowest = np.empty(len(points), np.int64)
    parallel(_locate, len(points), *_arguments(points, boxes, batch, box_batch), lowest, _NONE, _NONE, grain=4096)
    return (lowest,)


def box_members(
    points: np.ndarray, boxes: np.ndarray, batch: np.ndarray | None, box_batch: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    arguments, counts = _arguments(points, boxes, batch, box_batch), np.empty(len(points), np.int64)
    parallel(_locate, len(points), *arguments, _NONE, counts, _NONE, grain=4096)
    owners = np.empty(check_members(int(counts.sum())), np.int64)
    if len(owners):
        starts = np.where(counts > 0, counts.cumsum() - counts, -1)
        parallel(_locate, len(points), *arguments, _NONE, starts, owners, grain=4096)
    owners, order = sort_keys(owners, len(boxes).bit_length())
    return np.arange(len(points)).repeat(counts)[order], owners.searchsorted(np.arange(len(boxes) + 1))


@cpu_inline
def _cell(cover: np.ndarray, grid: _Grid, x: float, y: float) -> tuple[int, int]:
    """The nearest cell of the map, or the first for NaN."""
    i, j, last = (x - grid[0]) * grid[2], (y - grid[1]) * grid[3], len(cover) - 2.0
    return int(min(i, last) if i > 0 else 0.0), int(min(j, last) if j > 0 else 0.0)


@cpu_kernel
def _map_boxes(frames: np.ndarray, root: np.ndarray, cover: np.ndarray) -> _Grid:
    # Counts the boxes over each cell, by marking their corners and then summing along both axes.
    low_x, low_y, high_x, high_y = np.inf, np.inf, -np.inf, -np.inf
    for lane in range(FAN):
        low_x, low_y = min(low_x, root[0, lane]), min(low_y, root[1, lane])
        high_x, high_y = max(high_x, root[3, lane]), max(high_y, root[4, lane])
    grid = low_x, low_y, (len(cover) - 1) / (high_x - low_x), (len(cover) - 1) / (high_y - low_y)
    for box in range(len(frames)):
        region = region_of(frames, box, 0)
        (i0, j0), (i1, j1) = _cell(cover, grid, region[0], region[1]), _cell(cover, grid, region[2], region[3])
        for i, j, sign in ((i0, j0, 1), (i0, j1 + 1, -1), (i1 + 1, j0, -1), (i1 + 1, j1 + 1, 1)):
            cover[i, j] += sign
    for i in range(len(cover)):
        total = 0
        for j in range(len(cover)):
            total += cover[i, j]
            cover[i, j] = total + (cover[i - 1, j] if i else 0)
    return grid


@cpu_kernel
def _locate(
    start: int,
    stop: int,
    points: np.ndarray,
    labels: np.ndarray,
    frames: np.ndarray,
    box_labels: np.ndarray,
    nodes: np.ndarray,
    order: np.ndarray,
    cover: np.ndarray,
    grid: _Grid,
    rounding: float,
    lowest: np.ndarray,
    tally: np.ndarray,
    owners: np.ndarray,
) -> None:
    # Gives each point's `lowest` box; or else counts its boxes in `tally`; or, where there are `owners`, lists them
    # there from `tally` on.
    waiting, found = np.empty(STACK, np.int64), np.empty(len(frames), np.int64)
    for i in range(start, stop):
        if len(owners) and tally[i] < 0:
            continue
        x, y, z = np.float64(points[i, 0]), np.float64(points[i, 1]), np.float64(points[i, 2])
        label, count, least = labels[i] if len(labels) else 0, 0, len(frames)
        covered = cover[_cell(cover, grid, x, y)] > 0
        for place in range(search(nodes, order, (x, y, x, y, float(label)), waiting, found) if covered else 0):
            box = found[place]
            if box_labels[box] == label and holds(frames, box, x, y, z, rounding):
                if len(owners):
                    owners[tally[i] + count] = box
                count, least = count + 1, min(least, box)
        if len(lowest):
            lowest[i] = least if count else -1
        elif not len(owners):
            tally[i] = count
