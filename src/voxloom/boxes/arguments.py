"""Checks and conversions that the box functions share."""

from voxloom.frameworks import Array, Framework, common_framework
from voxloom.frameworks.base import FLOAT_TYPES, INTEGER_TYPES
from voxloom.frameworks.checks import check_array, check_same_rows

MODES = ("3d", "bev")

ROUNDING = {4: 2.0**-21, 8: 2.0**-50}
"""By the bytes of a float: how far rounding may move an edge, as a share of the box's size.

No float is a right angle. Within this much, a point is on a face, and two boxes only touch.
"""


def check_rows(caller: str, framework: Framework, name: str, array: Array, width: int, **batch: Array) -> None:
    """Require (N, width) floats, with an integer label for each row if there are any."""
    check_array(caller, name, framework, array, ("N", width), FLOAT_TYPES)
    for batch_name, labels in batch.items():
        if labels is not None:
            check_array(caller, batch_name, framework, labels, ("N",), INTEGER_TYPES)
            check_same_rows(caller, batch_name, labels, name, array)


def widened(framework: Framework, *arrays: Array) -> list[Array]:
    """The arrays in the one type that they are computed in."""
    dtype = "float64" if "float64" in [framework.dtype(array) for array in arrays] else "float32"
    return [framework.astype(array, dtype) for array in arrays]


def points_and_boxes(caller: str, points: Array, boxes: Array, batch: Array, box_batch: Array) -> list[Array]:
    """Check the four arrays, and return them as the kernels take them."""
    framework = common_framework(caller, points=points, boxes=boxes, batch=batch, box_batch=box_batch)
    check_rows(caller, framework, "points", points, 3, batch=batch)
    check_rows(caller, framework, "boxes", boxes, 7, box_batch=box_batch)
    if (batch is None) != (box_batch is None):
        has, lacks = ("boxes", "points") if batch is None else ("points", "boxes")
        raise ValueError(f"{caller}: the {has} have a batch, but the {lacks} have none. Pass one for both, or neither.")
    return [*widened(framework, points, boxes), batch, box_batch]
