"""Stands in for `spconv.pytorch.utils`: voxelisation of tensors."""

from collections.abc import Sequence

import torch

from voxloom.compat.spconv._voxelizer import Voxelizer
from voxloom.frameworks import common_framework
from voxloom.frameworks.checks import check_array

__all__ = ["PointToVoxel", "gather_features_by_pc_voxel_id"]


class PointToVoxel(Voxelizer):
    """Voxelises scans on the device where they lie. It keeps no buffers, so threads can share it."""

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__(vsize_xyz, coors_range_xyz, num_point_features, max_num_voxels, max_num_points_per_voxel)
        self.device = torch.device(device)

    def __call__(
        self, pc: torch.Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[torch.Tensor, ...]:
        """Return the voxels (M, P, C), padded with zeros or their mean, their (z, y, x), and the points in each."""
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    def generate_voxel_with_id(
        self, pc: torch.Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[torch.Tensor, ...]:
        """As a call, and then each point's voxel, or -1."""
        voxels = self._voxelize(pc, empty_mean)
        return voxels.features, voxels.coords, voxels.counts, voxels.inverse


def gather_features_by_pc_voxel_id(
    seg_res_features: torch.Tensor, pc_voxel_id: torch.Tensor, invalid_value: float = 0
) -> torch.Tensor:
    """Give each point the row of its voxel, or `invalid_value` if it has none."""
    caller = "gather_features_by_pc_voxel_id"
    framework = common_framework(caller, pc_voxel_id=pc_voxel_id)
    check_array(caller, "pc_voxel_id", framework, pc_voxel_id, ("N",), ("int64", "int32"))  # uint8 would act as a mask
    voxels = len(seg_res_features)
    if ((pc_voxel_id < -1) | (pc_voxel_id >= voxels)).any():
        raise ValueError(
            f"{caller}: pc_voxel_id runs from {pc_voxel_id.min()} to {pc_voxel_id.max()}, but there are {voxels} "
            "voxels. Pass the features and the ids of one scan."
        )
    filler = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, filler])[pc_voxel_id.to(seg_res_features.device)]
