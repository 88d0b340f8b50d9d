"""What spconv's voxelisers for NumPy and for PyTorch have in common."""

import math
from collections.abc import Sequence
from dataclasses import replace

from voxloom.compat._detectors import detector_grid, detector_voxels
from voxloom.frameworks import Array, framework_of
from voxloom.runtime.buffers import arange
from voxloom.voxel import Voxels


class Voxelizer:
    """Holds the settings under spconv's names. Those with an entry per axis are in (z, y, x) order."""

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        self._grid = grid = detector_grid(type(self).__name__, vsize_xyz, coors_range_xyz)
        assert grid.shape is not None
        self.ndim = len(grid.size)
        self.vsize, self.grid_size = list(grid.size[::-1]), list(grid.shape[::-1])
        self.grid_stride = [math.prod(self.grid_size[axis + 1 :]) for axis in range(self.ndim)]
        self.coors_range = [*grid.origin[::-1], *[float(high) for high in coors_range_xyz[self.ndim :]][::-1]]
        self.num_point_features = num_point_features
        self.max_num_voxels, self.max_num_points_per_voxel = max_num_voxels, max_num_points_per_voxel

    def _voxelize(self, scan: Array, empty_mean: bool) -> Voxels:
        caller, slots = type(self).__name__, self.max_num_points_per_voxel
        voxels = detector_voxels(caller, scan, self._grid, slots, self.max_num_voxels)
        if scan.shape[1] != self.num_point_features:
            raise ValueError(
                f"{caller}: points has {scan.shape[1]} columns, but num_point_features is {self.num_point_features}. "
                "Make them equal."
            )
        if not empty_mean:
            return voxels
        framework, counts = framework_of(scan), voxels.counts[:, None, None]
        means = framework.astype(framework.widened(voxels.features).sum(1)[:, None] / counts, framework.dtype(scan))
        used = arange(slots, counts)[:, None] < counts
        return replace(voxels, features=framework.where(used, voxels.features, means))
