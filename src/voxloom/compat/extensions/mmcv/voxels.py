"""Voxelising, and dynamic scatter."""

from torch import Tensor
from torch.autograd.functional import vjp

from voxloom.compat.mmcv.ops.voxels import scatter_with_groups, voxelization
from voxloom.segments import segment_reduce

__all__ = [
    "dynamic_point_to_voxel_backward",
    "dynamic_point_to_voxel_forward",
    "dynamic_voxelize_forward",
    "hard_voxelize_forward",
]


def hard_voxelize_forward(
    points: Tensor,
    voxel_size: Tensor,
    coors_range: Tensor,
    voxels: Tensor,
    coors: Tensor,
    num_points_per_voxel: Tensor,
    voxel_num: Tensor,
    max_points: int,
    max_voxels: int,
    NDim: int = 3,
    deterministic: bool = True,
) -> None:
    found = voxelization(points, voxel_size, coors_range, max_points, max_voxels)
    for result, value in zip((voxels, coors, num_points_per_voxel), found):
        result[: len(value)] = value
    voxel_num.fill_(len(found[0]))


def dynamic_voxelize_forward(
    points: Tensor, voxel_size: Tensor, coors_range: Tensor, coors: Tensor, NDim: int = 3
) -> None:
    coors[:] = voxelization(points, voxel_size, coors_range, -1, -1)  # type: ignore[assignment]


def dynamic_point_to_voxel_forward(feats: Tensor, coors: Tensor, reduce_type: str) -> list[Tensor]:
    """Returns the voxels' features and coordinates, each point's voxel or -1, and each voxel's number of points."""
    merged, voxel_coors, groups = scatter_with_groups(feats, coors, reduce_type)
    return [merged, voxel_coors, groups.inverse.int(), groups.counts]


def dynamic_point_to_voxel_backward(
    grad_feats: Tensor, grad_out: Tensor, feats: Tensor, out: Tensor, voxels: Tensor, counts: Tensor, reduce_type: str
) -> None:
    grad_feats.copy_(vjp(lambda x: segment_reduce(x, voxels, len(out), reduce=reduce_type), feats, grad_out)[1])
