"""A point cloud, and what its coordinates and attributes mean."""

from voxloom.cloud.core import FAR, PointCloud, on_host
from voxloom.cloud.core import _Metadata as _Metadata  # clouds that 0.1.0 pickled look for it here

__all__ = ["FAR", "PointCloud", "on_host"]
