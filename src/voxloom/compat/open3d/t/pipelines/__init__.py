"""Stands in for `open3d.t.pipelines`."""

from voxloom.compat.open3d.t.pipelines import registration

__all__ = ["registration"]
