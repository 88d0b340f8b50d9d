"""Checks and conversions that the box functions share."""

from voxloom.frameworks import Array, common_framework
from voxloom.frameworks.base import compute_dtype
from voxloom.frameworks.checks import check_both_batched, check_matrix

MODES = ("3d", "bev")

ROUNDING = {4: 2.0**-21, 8: 2.0**-50}
"""By the bytes of a float: how far rounding may move an edge, as a share of the box's size.

No float is a right angle. Within this much, a point is on a face, and two boxes only touch.
"""


def points_and_boxes(caller: str, points: Array, boxes: Array, batch: Array, box_batch: Array) -> list[Array]:
    """Check the four arrays, and return them as the kernels take them."""
    framework = common_framework(caller, points=points, boxes=boxes, batch=batch, box_batch=box_batch)
    check_matrix(caller, framework, "points", points, 3, batch=batch)
    check_matrix(caller, framework, "boxes", boxes, 7, box_batch=box_batch)
    check_both_batched(caller, batch, "boxes", box_batch)
    dtype = compute_dtype(framework.dtype(points), framework.dtype(boxes))
    return [framework.astype(points, dtype), framework.astype(boxes, dtype), batch, box_batch]
