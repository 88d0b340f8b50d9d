"""A drop-in for the point cloud operators of mmcv 2.2, which are in `ops`."""

from voxloom.compat.mmcv import ops

__all__ = ["ops"]
__version__ = "2.2.0"
