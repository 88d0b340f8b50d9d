"""Points in boxes on the CPU: each point asks the tree."""

import numpy as np

from voxloom.boxes.arguments import ROUNDING
from voxloom.boxes.cpu.geometry import frames_of, holds, labels_of
from voxloom.boxes.cpu.tree import STACK, build_tree, search
from voxloom.boxes.points import check_members
from voxloom.keys.cpu import sort_keys
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel

_NONE = np.empty(0, np.int64)


def _arguments(points: np.ndarray, boxes: np.ndarray, batch: np.ndarray | None, box_batch: np.ndarray | None) -> tuple:
    frames, box_labels = frames_of(boxes), labels_of(box_batch, len(boxes))
    tree = build_tree(frames, box_labels)
    return points, labels_of(batch, 0), frames, box_labels, *tree, ROUNDING[points.itemsize]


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
        for place in range(search(nodes, order, (x, y, x, y, float(label)), waiting, found)):
            box = found[place]
            if box_labels[box] == label and holds(frames, box, x, y, z, rounding):
                if len(owners):
                    owners[tally[i] + count] = box
                count, least = count + 1, min(least, box)
        if len(lowest):
            lowest[i] = least if count else -1
        elif not len(owners):
            tally[i] = count
