"""Overlaps of footprints, and suppression."""

import torch
from torch import Tensor

from voxloom.boxes import box_iou, box_nms, box_overlap
from voxloom.compat._unsupported import others_unsupported

__getattr__ = others_unsupported("iou3d_nms_cuda")


@torch.no_grad()
def boxes_overlap_bev_gpu(a: Tensor, b: Tensor, out: Tensor) -> None:
    out.copy_(box_overlap(a, b, mode="bev"))


@torch.no_grad()
def boxes_aligned_overlap_bev_gpu(a: Tensor, b: Tensor, out: Tensor) -> None:
    out.copy_(box_overlap(a, b, mode="bev", aligned=True).view_as(out))


@torch.no_grad()
def boxes_iou_bev_gpu(a: Tensor, b: Tensor, out: Tensor) -> None:
    out.copy_(box_iou(a, b, mode="bev"))


@torch.no_grad()
def boxes_aligned_iou_bev_cpu(a: Tensor, b: Tensor, out: Tensor) -> None:
    out.copy_(box_iou(a, b, mode="bev", aligned=True).view_as(out))


paired_boxes_overlap_bev_gpu, boxes_iou_bev_cpu = boxes_aligned_overlap_bev_gpu, boxes_iou_bev_gpu


def nms_gpu(boxes: Tensor, keep: Tensor, threshold: float) -> int:
    """Of boxes that come best first, write the rows kept at the start of `keep`, and count them."""
    rows = box_nms(boxes, boxes.new_zeros(len(boxes)), threshold)
    keep[: len(rows)].copy_(rows)
    return len(rows)


def nms_normal_gpu(boxes: Tensor, keep: Tensor, threshold: float) -> int:
    """The same, ignoring yaw."""
    return nms_gpu(torch.nn.functional.pad(boxes[:, :6], (0, 1)), keep, threshold)
