"""Open3D's `VoxelPooling` layer, for PyTorch."""

from typing import Any

import torch

from voxloom.compat.open3d.ml._voxel_pooling import VoxelPoolingResult, voxel_pooling


class VoxelPooling(torch.nn.Module):
    """`voxel_pooling` as a layer, which by default places each voxel at its centre and takes the maximum."""

    def __init__(self, position_fn: str = "center", feature_fn: str = "max", **kwargs: Any) -> None:
        super().__init__()
        self.position_fn, self.feature_fn = position_fn, feature_fn

    def forward(self, positions: torch.Tensor, features: torch.Tensor, voxel_size: Any) -> VoxelPoolingResult:
        return voxel_pooling(positions, features, voxel_size, self.position_fn, self.feature_fn)
