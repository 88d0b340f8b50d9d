"""The operators of PointNet++. Features are (B, C, N) and indices count within their item, unless stacked."""

from functools import partial

import torch
from torch import Tensor
from torch.autograd.functional import vjp

from voxloom.compat._stacks import stack_group
from voxloom.compat.mmcv import ops
from voxloom.neighbors.items import weighted_gather, weighted_scatter
from voxloom.primitives import CSR, Adjacency, spmm

__all__ = [
    "assign_score_withk_backward",
    "assign_score_withk_forward",
    "ball_query_forward",
    "furthest_point_sampling_forward",
    "furthest_point_sampling_with_dist_forward",
    "gather_points_backward",
    "gather_points_forward",
    "group_points_backward",
    "group_points_forward",
    "stack_ball_query_forward",
    "stack_group_points_backward",
    "stack_group_points_forward",
    "three_interpolate_backward",
    "three_interpolate_forward",
]


def furthest_point_sampling_forward(points: Tensor, temp: Tensor, idx: Tensor, **sizes: int) -> None:
    idx.copy_(ops.furthest_point_sample(points, idx.shape[1]))


def furthest_point_sampling_with_dist_forward(distances: Tensor, temp: Tensor, idx: Tensor, **sizes: int) -> None:
    idx.copy_(ops.furthest_point_sample_with_dist(distances, idx.shape[1]))


def ball_query_forward(
    new_xyz: Tensor, xyz: Tensor, idx: Tensor, *, min_radius: float, max_radius: float, **sizes: int
) -> None:
    idx.copy_(ops.ball_query(min_radius, max_radius, idx.shape[2], xyz, new_xyz))


def stack_ball_query_forward(
    new_xyz: Tensor, new_counts: Tensor, xyz: Tensor, counts: Tensor, idx: Tensor, max_radius: float, nsample: int
) -> None:
    idx.copy_(ops.ball_query(0, max_radius, nsample, xyz, new_xyz, counts, new_counts))


def three_interpolate_forward(features: Tensor, idx: Tensor, weight: Tensor, out: Tensor, **sizes: int) -> None:
    out.copy_(weighted_gather("three_interpolate", features, idx, weight))


def three_interpolate_backward(grad_out: Tensor, idx: Tensor, weight: Tensor, grad_in: Tensor, **sizes: int) -> None:
    grad_in.copy_(weighted_scatter("three_interpolate", grad_out, idx, weight, grad_in.shape[2]))


def group_points_forward(features: Tensor, idx: Tensor, out: Tensor, **sizes: int) -> None:
    out.copy_(weighted_gather("group_points", features, idx.flatten(1)[..., None]).unflatten(2, idx.shape[1:]))


def group_points_backward(grad_out: Tensor, idx: Tensor, grad_in: Tensor, **sizes: int) -> None:
    indices = idx.flatten(1)[..., None]
    grad_in.copy_(weighted_scatter("group_points", grad_out.flatten(2), indices, None, grad_in.shape[2]))


gather_points_forward, gather_points_backward = group_points_forward, group_points_backward


def stack_group_points_forward(
    features: Tensor, counts: Tensor, idx: Tensor, idx_counts: Tensor, out: Tensor, **sizes: int
) -> None:
    out.copy_(stack_group(features, idx, counts, idx_counts).mT)


def stack_group_points_backward(
    grad_out: Tensor, idx: Tensor, idx_counts: Tensor, counts: Tensor, grad_in: Tensor, **sizes: int
) -> None:
    grad_in.copy_(vjp(lambda x: stack_group(x, idx, counts, idx_counts), grad_in, grad_out.mT)[1])


def _assign_scores(points: Tensor, centers: Tensor, scores: Tensor, knn_idx: Tensor) -> Tensor:
    """PAConv's y[b, :, n, k] = Σ scores[b, n, k, m] · (points[b, knn_idx[b, n, k], m] - centers[b, its first, m])."""
    items, size, banks, _ = points.shape
    weights = scores.flatten().to(torch.promote_types(points.dtype, torch.float32))
    rows = torch.arange(items * size * banks, dtype=torch.int32, device=points.device).view(items, size, banks)
    present = (knn_idx >= 0) & (knn_idx < size)

    def weigh(features: Tensor, indices: Tensor) -> Tensor:
        named = rows[torch.arange(items, device=rows.device)[:, None, None], indices.clamp(0, size - 1)]
        columns, x = named.where(present[..., None], -1).flatten(0, 2), features.flatten(0, 2)
        return spmm(x, weights, Adjacency(CSR(None, columns), x))

    return (weigh(points, knn_idx) - weigh(centers, knn_idx[..., :1])).unflatten(0, knn_idx.shape).movedim(3, 1)


def assign_score_withk_forward(
    points: Tensor, centers: Tensor, scores: Tensor, knn_idx: Tensor, out: Tensor, **sizes: int
) -> None:
    out.copy_(_assign_scores(points, centers, scores, knn_idx))


def assign_score_withk_backward(
    grad_out: Tensor, points: Tensor, centers: Tensor, scores: Tensor, knn_idx: Tensor, *grads: Tensor, **sizes: int
) -> None:
    _, gradients = vjp(partial(_assign_scores, knn_idx=knn_idx), (points, centers, scores), grad_out)
    for result, gradient in zip(grads, gradients):
        result.copy_(gradient)
