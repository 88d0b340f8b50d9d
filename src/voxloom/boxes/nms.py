"""Non-maximum suppression."""

import math
import numbers

from voxloom.boxes.arguments import MODES
from voxloom.frameworks import Array, Op, Spec, common_framework
from voxloom.frameworks.base import FLOAT_TYPES
from voxloom.frameworks.checks import check_array, check_choice, check_matrix, check_same_rows
from voxloom.runtime.buffers import namespace, stable_order
from voxloom.runtime.dispatch import Buffer, Kernel

# (boxes, order, batch, threshold, bev) -> (rows (K,) int64,)
#
# Takes the rows in `order`, and keeps each whose IoU with every kept box of its label is at most `threshold`.
suppress_boxes = Kernel("suppress_boxes", "voxloom.boxes.{}.nms")


def _suppress(boxes: Buffer, scores: Buffer, batch: Buffer, *, threshold: float, bev: bool) -> tuple[Buffer, ...]:
    xp = namespace(boxes)
    order = stable_order(xp.nan_to_num(-scores, nan=math.inf))
    return suppress_boxes(boxes, order, batch, threshold=threshold, bev=bev)


def _nms_shapes(boxes: Spec, scores: Spec, batch: Spec | None, *, threshold: float, bev: bool) -> tuple[Spec]:
    return (Spec((None,), "int64"),)


_nms = Op("box_nms", _suppress, _nms_shapes)


def box_nms(boxes: Array, scores: Array, threshold: float, *, batch: Array = None, mode: str = "bev") -> Array:
    """Keep the best boxes, and remove each that overlaps a better one that was kept.

    Args:
        boxes: (N, 7) float, as in `box_iou`.
        scores: (N,) float. Higher is better, ties go to the lowest row, and NaN comes last.
        threshold: From 0 to 1. A box is removed by an IoU above this.
        batch: (N,) integer labels, such as clouds or classes, in any order. A box removes only those of its own label.
        mode: "bev" compares footprints, and "3d" volumes.

    Returns:
        The int64 rows that are kept, best first.

    >>> import numpy as np, voxloom as vl
    >>> boxes = np.array([[x, 0, 0, 4, 2, 1, 0] for x in (2.0, 0.0, 1.0)])
    >>> vl.box_nms(boxes, np.array([0.7, 0.9, 0.8]), 0.5).tolist()
    [1, 0]
    """
    caller = "box_nms"
    framework = common_framework(caller, boxes=boxes, scores=scores, batch=batch)
    check_matrix(caller, framework, "boxes", boxes, 7, batch=batch)
    check_array(caller, "scores", framework, scores, ("N",), FLOAT_TYPES)
    check_same_rows(caller, "scores", scores, "boxes", boxes)
    check_choice(caller, "mode", mode, MODES)
    if not (isinstance(threshold, numbers.Real) or getattr(threshold, "shape", None) == ()):
        raise TypeError(f"{caller}: threshold is {threshold!r}. Pass one number.")
    if not 0 <= threshold <= 1:
        raise ValueError(f"{caller}: threshold is {threshold}. Pass an IoU from 0 to 1.")
    return _nms(framework.widened(boxes), scores, batch, threshold=float(threshold), bev=mode == "bev")[0]
