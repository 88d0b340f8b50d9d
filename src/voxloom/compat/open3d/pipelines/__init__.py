"""Stands in for `open3d.pipelines`."""

from voxloom.compat.open3d.pipelines import registration

__all__ = ["registration"]
