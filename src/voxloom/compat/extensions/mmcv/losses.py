"""The operators inside the focal, Chamfer and rotated IoU losses."""

import torch
from torch import Tensor
from torch.autograd.functional import vjp
from torch.nn.functional import logsigmoid, pad

from voxloom.compat.extensions.mmcv.knn import knn_forward
from voxloom.compat.mmcv.ops import gather_points

__all__ = [
    "chamfer_distance_backward",
    "chamfer_distance_forward",
    "diff_iou_rotated_sort_vertices_forward",
    "sigmoid_focal_loss_backward",
    "sigmoid_focal_loss_forward",
]


def _focal_loss(logits: Tensor, target: Tensor, weight: Tensor, gamma: float, alpha: float) -> Tensor:
    """(N, C) losses. A target that is no class stands for the background, whose weight is 1."""
    positive = target[:, None] == torch.arange(logits.shape[1], device=logits.device)
    margin = logits.where(positive, -logits).to(torch.promote_types(logits.dtype, torch.float32))
    loss = -(gamma * logsigmoid(-margin)).exp() * logsigmoid(margin)
    loss = torch.where(positive, alpha * loss, (1 - alpha) * loss)
    return loss * weight.where(positive, 1).prod(1, keepdim=True) if weight.numel() else loss


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    output.copy_(_focal_loss(input, target, weight, gamma, alpha))


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    grad_input.copy_(vjp(lambda x: _focal_loss(x, target, weight, gamma, alpha).sum(), input)[1])


def chamfer_distance_forward(
    xyz1: Tensor, xyz2: Tensor, dist1: Tensor, dist2: Tensor, idx1: Tensor, idx2: Tensor
) -> None:
    """For each point of two (B, N, 2 or 3) clouds, the nearest of the other, and the squared distance to it."""
    xyz1, xyz2 = (pad(cloud, (0, max(3 - cloud.shape[2], 0))) for cloud in (xyz1, xyz2))
    knn_forward(xyz2, xyz1, idx1[..., None], dist1[..., None])
    knn_forward(xyz1, xyz2, idx2[..., None], dist2[..., None])


def chamfer_distance_backward(
    xyz1: Tensor, xyz2: Tensor, idx1: Tensor, idx2: Tensor, grad_dist1: Tensor, grad_dist2: Tensor, *grads: Tensor
) -> None:
    def distances(a: Tensor, b: Tensor) -> Tensor:
        return torch.cat([a.mT - gather_points(b.mT, idx1), b.mT - gather_points(a.mT, idx2)], 2).square().sum(1)

    for result, gradient in zip(grads, vjp(distances, (xyz1, xyz2), torch.cat([grad_dist1, grad_dist2], 1))[1]):
        result.copy_(gradient)


def diff_iou_rotated_sort_vertices_forward(vertices: Tensor, mask: Tensor, num_valid: Tensor) -> Tensor:
    """Order the valid ones of (B, N, V, 2) vertices anticlockwise about the origin, as (B, N, V + 1) indices.

    The first repeats to the end, which closes the polygon and adds no area. mmcv has room for eight vertices only, and
    goes wrong where edges coincide.
    """
    order = torch.atan2(vertices[..., 1], vertices[..., 0]).where(mask, torch.inf).argsort(dim=2, stable=True)
    valid = torch.arange(order.shape[2] + 1, device=order.device) < num_valid[..., None]
    return pad(order, (0, 1)).where(valid, order[..., :1]).int()
