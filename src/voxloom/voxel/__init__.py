"""Merging the points that share a cell of a regular grid."""

from voxloom.voxel.capping import Voxels, voxelize
from voxloom.voxel.pooling import Pooled, voxel_pool

__all__ = ["Pooled", "Voxels", "voxel_pool", "voxelize"]
