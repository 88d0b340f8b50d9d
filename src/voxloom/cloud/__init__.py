"""A point cloud, and what its coordinates and attributes mean."""

from voxloom.cloud.core import FAR, PointCloud, on_host

__all__ = ["FAR", "PointCloud", "on_host"]
