"""PointNet++ on stacked batches, whose items lie end to end with a count for each; and the voxel query."""

import torch
from torch import Tensor

from voxloom.compat._stacks import ranks, stack_batch
from voxloom.compat._unsupported import others_unsupported
from voxloom.compat.extensions.mmcv import points as mmcv
from voxloom.compat.extensions.openpcdet import after_sizes
from voxloom.compat.extensions.openpcdet._vector_pool import *  # noqa: F403
from voxloom.neighbors import PointIndex, voxel_query
from voxloom.neighbors.sampling import sample_per_cloud

__getattr__ = others_unsupported("pointnet2_stack_cuda")

farthest_point_sampling_wrapper = after_sizes(3, mmcv.furthest_point_sampling_forward)
furthest_point_sampling_wrapper = farthest_point_sampling_wrapper  # as forks of older releases spell it
group_points_wrapper = after_sizes(4, mmcv.stack_group_points_forward)
group_points_grad_wrapper = after_sizes(5, mmcv.stack_group_points_backward)

_THREAD_BITS = 10


def stack_farthest_point_sampling_wrapper(
    xyz: Tensor, temp: Tensor, counts: Tensor, idx: Tensor, sample_counts: Tensor
) -> None:
    """Fill `idx` with rows of the whole stack. Ties fall as in a reduction over 1,024 threads, by mirrored bits."""
    items = stack_batch("stack_farthest_point_sample", counts, len(xyz))
    threads = ranks(items)
    mirrored = sum((threads >> bit & 1) << _THREAD_BITS - 1 - bit for bit in range(_THREAD_BITS))
    order = ((items << _THREAD_BITS) + mirrored).argsort(stable=True)
    (places,) = sample_per_cloud(xyz[order].float(), items, None, sample_counts.long(), ceiling=1e10, repeat=True)
    if (places < 0).any():
        raise ValueError("stack_farthest_point_sample: an item has no finite point. Ask for no samples from it.")
    idx.copy_(order[places])


def ball_query_wrapper(
    b: int,
    m: int,
    radius: float,
    nsample: int,
    new_xyz: Tensor,
    new_counts: Tensor,
    xyz: Tensor,
    counts: Tensor,
    idx: Tensor,
) -> None:
    mmcv.stack_ball_query_forward(new_xyz, new_counts, xyz, counts, idx, radius, nsample)


def voxel_query_wrapper(
    m: int,
    z_size: int,
    y_size: int,
    x_size: int,
    nsample: int,
    radius: float,
    z_range: int,
    y_range: int,
    x_range: int,
    new_xyz: Tensor,
    xyz: Tensor,
    new_coords: Tensor,
    point_indices: Tensor,
    idx: Tensor,
) -> None:
    """Fill `idx` with rows of the whole stack, padded with the first. An empty ball gets -1, and then zeros."""
    reach = z_range, y_range, x_range
    rows = voxel_query(xyz, point_indices, new_xyz, new_coords, nsample, reach=reach, radius=radius)
    idx.copy_(rows.where(rows >= 0, rows[:, :1].clamp(min=0)))
    idx[:, 0] = rows[:, 0]


@torch.no_grad()
def three_nn_wrapper(
    unknown: Tensor, unknown_counts: Tensor, known: Tensor, known_counts: Tensor, dist2: Tensor, idx: Tensor
) -> None:
    """Fill `idx` with rows of the whole stack. A missing neighbour is the item's first row, at distance inf."""
    items = stack_batch("three_nn", unknown_counts, len(unknown))
    found = PointIndex(known, batch=stack_batch("three_nn", known_counts, len(known))).knn(unknown, 3, batch=items)
    firsts = (known_counts.cumsum(0) - known_counts).clamp(max=len(known) - 1)
    dist2.copy_(found.distances.square())
    idx.copy_(found.indices.where(found.indices >= 0, firsts[items, None]))


def three_interpolate_wrapper(features: Tensor, idx: Tensor, weight: Tensor, out: Tensor) -> None:
    mmcv.three_interpolate_forward(features.T[None], idx[None], weight[None], out.T[None])


def three_interpolate_grad_wrapper(grad_out: Tensor, idx: Tensor, weight: Tensor, grad_in: Tensor) -> None:
    mmcv.three_interpolate_backward(grad_out.T[None], idx[None], weight[None], grad_in.T[None])
