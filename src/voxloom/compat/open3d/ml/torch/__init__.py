"""Stands in for `open3d.ml.torch`."""

from voxloom.compat.open3d.ml.torch import classes

__all__ = ["classes"]
