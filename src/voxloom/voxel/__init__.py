"""Merging the points that share a cell of a regular grid."""

from voxloom.voxel.pooling import Pooled, voxel_pool
from voxloom.voxel.voxelization import Voxels, voxelize

__all__ = ["Pooled", "Voxels", "voxel_pool", "voxelize"]
