"""Stands in for `open3d.t`."""

from voxloom.compat.open3d.t import pipelines

__all__ = ["pipelines"]
