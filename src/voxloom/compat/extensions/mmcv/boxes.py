"""Overlap and non-maximum suppression of boxes. mmcv calls its angles clockwise, as on an image; they turn x to y."""

import torch
from torch import Tensor

from voxloom.boxes import box_iou, box_nms, box_overlap

__all__ = [
    "box_iou_rotated",
    "iou3d_boxes_overlap_bev_forward",
    "iou3d_nms3d_forward",
    "iou3d_nms3d_normal_forward",
    "nms",
    "nms_rotated",
]


def _from_rectangles(rectangles: Tensor) -> Tensor:
    """Boxes of height 1, from rows that start (x, y, width, length, angle)."""
    centres, sizes, angles = rectangles[:, :2], rectangles[:, 2:4], rectangles[:, 4:5]
    return torch.cat([centres, torch.zeros_like(angles), sizes, torch.ones_like(angles), angles], 1)


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool) -> None:
    """With `mode_flag` 1, the overlap is divided by the area of the first box instead of the union."""
    if not ious.numel():
        return
    a, b = _from_rectangles(boxes1.detach()), _from_rectangles(boxes2.detach())
    found = (box_overlap if mode_flag else box_iou)(a, b, mode="bev", aligned=bool(aligned)).reshape(len(a), -1)
    if mode_flag:
        found = (found / a[:, 3:4] / a[:, 4:5]).where(found > 0, 0)
    ious.copy_(found.view(ious.shape))


def iou3d_boxes_overlap_bev_forward(boxes_a: Tensor, boxes_b: Tensor, overlap: Tensor) -> None:
    overlap.copy_(box_overlap(boxes_a.detach(), boxes_b.detach(), mode="bev"))


def iou3d_nms3d_forward(boxes: Tensor, keep: Tensor, keep_num: Tensor, nms_overlap_thresh: float) -> None:
    """The boxes come best first. Only their footprints are compared."""
    kept = box_nms(boxes, boxes.new_zeros(len(boxes)), nms_overlap_thresh)
    keep[: len(kept)] = kept
    keep_num.fill_(len(kept))


def iou3d_nms3d_normal_forward(boxes: Tensor, keep: Tensor, keep_num: Tensor, nms_overlap_thresh: float) -> None:
    """The same, with every yaw taken as 0."""
    iou3d_nms3d_forward(torch.nn.functional.pad(boxes[:, :6], (0, 1)), keep, keep_num, nms_overlap_thresh)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """For upright rectangles (x1, y1, x2, y2), to whose sizes `offset` is added."""
    low, high = boxes.to(torch.promote_types(boxes.dtype, torch.float32)).split(2, 1)
    rectangles = torch.cat([(low + high) / 2, high - low + offset, torch.zeros_like(low[:, :1])], 1)
    return box_nms(_from_rectangles(rectangles), scores, iou_threshold)


def nms_rotated(
    dets: Tensor, scores: Tensor, order: Tensor, ordered: Tensor, labels: Tensor, iou_threshold: float, multi_label: int
) -> Tensor:
    """As in mmcv's kernels, labels have no effect."""
    return box_nms(_from_rectangles(dets), scores, iou_threshold)
