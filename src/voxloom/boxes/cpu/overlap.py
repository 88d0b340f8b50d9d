"""Overlaps on the CPU. In a matrix, only the pairs that the tree finds are written."""

import numpy as np

from voxloom.boxes.arguments import ROUNDING
from voxloom.boxes.cpu.geometry import frames_of, labels_of, overlap
from voxloom.boxes.cpu.tree import STACK, build_tree, region_of, search
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel


def intersect_boxes(a: np.ndarray, b: np.ndarray, *, bev: bool, iou: bool, aligned: bool) -> tuple[np.ndarray]:
    values = np.zeros(len(a) if aligned else (len(a), len(b)), a.dtype)
    rows, columns, rounding = frames_of(a, bev), frames_of(b, bev), ROUNDING[a.itemsize]
    if aligned:
        parallel(_row_by_row, len(a), rows, columns, iou, rounding, values, grain=2048)
    else:
        tree = build_tree(columns, labels_of(None, len(b)))
        parallel(_matrix, len(a), rows, columns, *tree, iou, rounding, values, grain=64)
    return (values,)


@cpu_kernel
def _row_by_row(
    start: int, stop: int, a: np.ndarray, b: np.ndarray, iou: bool, rounding: float, values: np.ndarray
) -> None:
    for i in range(start, stop):
        values[i] = overlap(a, i, b, i, iou, rounding)


@cpu_kernel
def _matrix(
    start: int,
    stop: int,
    a: np.ndarray,
    b: np.ndarray,
    nodes: np.ndarray,
    order: np.ndarray,
    iou: bool,
    rounding: float,
    values: np.ndarray,
) -> None:
    waiting, found = np.empty(STACK, np.int64), np.empty(len(b), np.int64)
    for i in range(start, stop):
        for place in range(search(nodes, order, region_of(a, i, 0), waiting, found)):
            values[i, found[place]] = overlap(a, i, b, found[place], iou, rounding)
