"""Points in boxes, and pooling in boxes. A box's z is that of its bottom, and a point on a side face is outside.

This also stands in for `mmcv.ops.points_in_boxes`.
"""

import torch
from torch import Tensor

from voxloom.boxes import box_points, points_in_boxes
from voxloom.boxes.arguments import ROUNDING
from voxloom.compat.extensions._roi_pooling import flat_items, roiaware_backward, roiaware_forward, roipoint_forward

__all__ = [
    "points_in_boxes_all_forward",
    "points_in_boxes_cpu_forward",
    "points_in_boxes_part_forward",
    "roiaware_pool3d_backward",
    "roiaware_pool3d_forward",
    "roipoint_pool3d_forward",
]


def _centred(boxes: Tensor) -> Tensor:
    """Native boxes, drawn in at the sides by twice what the native operators allow for rounding."""
    boxes = boxes.detach().to(torch.promote_types(boxes.dtype, torch.float32), copy=True)
    boxes[..., 2] += boxes[..., 5] / 2
    slack = ROUNDING[boxes.itemsize] * boxes[..., 3:5].sum(-1, keepdim=True)
    boxes[..., 3:5] -= 2 * slack.clamp(min=torch.finfo(boxes.dtype).tiny)  # so that a padding of zeros holds nothing
    return boxes


def _flat(caller: str, points: Tensor, boxes: Tensor) -> dict[str, Tensor]:
    arguments = flat_items(caller, points, boxes)
    return arguments | {"boxes": _centred(arguments["boxes"])}


def points_in_boxes_part(points: Tensor, boxes: Tensor) -> Tensor:
    """(B, N) int32: for each of `points` (B, N, 3), the first of `boxes` (B, M, 7) that holds it, or -1."""
    rows = points_in_boxes(**_flat("points_in_boxes_part", points, boxes))
    return (rows % max(boxes.shape[1], 1)).where(rows >= 0, -1).view(points.shape[:2]).int()


def points_in_boxes_all(points: Tensor, boxes: Tensor) -> Tensor:
    """(B, N, M) int32: 1 where one of `points` (B, N, 3) lies in one of `boxes` (B, M, 7)."""
    found = box_points(**_flat("points_in_boxes_all", points, boxes))
    owners = torch.repeat_interleave(found.splits.diff(), output_size=len(found.indices))
    inside = points.new_zeros((*points.shape[:2], boxes.shape[1]), dtype=torch.int32)
    inside.flatten(0, 1)[found.indices, owners % max(boxes.shape[1], 1)] = 1
    return inside


points_in_boxes_cpu = points_in_boxes_all


def points_in_boxes_part_forward(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    out.copy_(points_in_boxes_part(points, boxes))


def points_in_boxes_all_forward(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    out.copy_(points_in_boxes_all(points, boxes))


def points_in_boxes_cpu_forward(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    """For one item, with a row for each box."""
    out.copy_(points_in_boxes_all(points[None], boxes[None])[0].T)


def roiaware_pool3d_forward(
    rois: Tensor, points: Tensor, features: Tensor, argmax: Tensor, members: Tensor, out: Tensor, pool_method: int
) -> None:
    roiaware_forward(_centred(rois), points, features, argmax, members, out, pool_method)


roiaware_pool3d_backward = roiaware_backward


def roipoint_pool3d_forward(points: Tensor, boxes: Tensor, features: Tensor, out: Tensor, empty: Tensor) -> None:
    roipoint_forward(points, _centred(boxes), features, out, empty)
