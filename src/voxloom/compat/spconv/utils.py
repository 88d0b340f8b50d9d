"""Stands in for `spconv.utils`: the voxelisers that data loaders call on NumPy arrays."""

import numpy as np

from voxloom.compat.cumm.tensorview import Tensor
from voxloom.compat.spconv._voxelizer import Voxelizer

__all__ = ["Point2VoxelCPU1d", "Point2VoxelCPU2d", "Point2VoxelCPU3d", "Point2VoxelCPU4d"]


class _Point2VoxelCPU(Voxelizer):
    def point_to_voxel(self, points: Tensor, clear_voxels: bool = True) -> tuple[Tensor, ...]:
        """Return the voxels (M, P, C), always padded with zeros, their (z, y, x), and the number of points in each."""
        return self._wrapped(points, False)

    def point_to_voxel_empty_mean(self, points: Tensor, clear_voxels: bool = True) -> tuple[Tensor, ...]:
        """`point_to_voxel`, with each voxel padded with the mean of its points."""
        return self._wrapped(points, True)

    def _wrapped(self, points: Tensor, empty_mean: bool) -> tuple[Tensor, ...]:
        # With the real cumm installed beside this package, `points` may be one of its tensors.
        scan = points.numpy_view() if hasattr(points, "numpy_view") else points
        if not isinstance(scan, np.ndarray):
            raise TypeError(
                f"{type(self).__name__}: points is of type {type(points).__name__}. Pass a NumPy array, or wrap one "
                "with tensorview.from_numpy."
            )
        voxels = self._voxelize(scan, empty_mean)
        return Tensor(voxels.features), Tensor(voxels.coords), Tensor(voxels.counts)


class Point2VoxelCPU1d(_Point2VoxelCPU):
    """Voxelises points on a line."""


class Point2VoxelCPU2d(_Point2VoxelCPU):
    """Voxelises points in a plane."""


class Point2VoxelCPU3d(_Point2VoxelCPU):
    """Voxelises points in space."""


class Point2VoxelCPU4d(_Point2VoxelCPU):
    """Voxelises points in space and time."""
