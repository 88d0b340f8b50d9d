"""Suppression on the CPU: each box that is kept removes the worse ones that the tree finds near it."""

import numpy as np

from voxloom.boxes.arguments import ROUNDING
from voxloom.boxes.cpu.geometry import frames_of, labels_of, overlap
from voxloom.boxes.cpu.tree import STACK, build_tree, region_of, search
from voxloom.runtime.jit import cpu_kernel


def suppress_boxes(
    boxes: np.ndarray, order: np.ndarray, batch: np.ndarray | None, *, threshold: float, bev: bool
) -> tuple[np.ndarray]:
    frames, labels, kept = frames_of(boxes[order], bev), labels_of(batch, len(boxes))[order], np.ones(len(order), bool)
    _sweep(frames, labels, *build_tree(frames, labels), threshold, ROUNDING[boxes.itemsize], kept)
    return (order[kept],)


@cpu_kernel
def _sweep(
    frames: np.ndarray,
    labels: np.ndarray,
    nodes: np.ndarray,
    order: np.ndarray,
    threshold: float,
    rounding: float,
    kept: np.ndarray,
) -> None:
    waiting, found = np.empty(STACK, np.int64), np.empty(len(frames), np.int64)
    for i in range(len(frames)):
        if kept[i]:
            for place in range(search(nodes, order, region_of(frames, i, labels[i]), waiting, found)):
                j = found[place]
                if j > i and kept[j] and labels[j] == labels[i]:
                    kept[j] = overlap(frames, i, frames, j, True, rounding) <= threshold
