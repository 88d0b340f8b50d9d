"""RoI-aware pooling, and points in boxes."""

from functools import partial

import torch
from torch import Tensor

from voxloom.boxes import box_points, points_in_boxes
from voxloom.compat._unsupported import others_unsupported
from voxloom.compat.extensions._roi_pooling import roiaware_backward, roiaware_forward, with_margin

__getattr__ = others_unsupported("roiaware_pool3d_cuda")

# How far outside a footprint OpenPCDet still takes a point to be inside.
GPU_MARGIN, CPU_MARGIN = 1e-5, 1e-2

forward, backward = partial(roiaware_forward, margin=GPU_MARGIN), roiaware_backward


def points_in_boxes_gpu(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    """Fill `out`, (B, N), with the first of `boxes`, (B, M, 7), that holds each of `points`, (B, N, 3), or -1."""
    for item, (cloud, own) in enumerate(zip(points, with_margin(boxes, GPU_MARGIN), strict=True)):
        out[item] = points_in_boxes(cloud, own)


def points_in_boxes_cpu(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    """Fill `out`, (M, N), with 1 where a box holds a point, and 0 elsewhere."""
    held = box_points(points, with_margin(boxes, CPU_MARGIN))
    out.zero_()[torch.repeat_interleave(held.splits.diff()), held.indices] = 1
