"""Stands in for the operators and layers of `open3d.ml.torch`."""

from voxloom.compat.open3d.ml.torch import classes, layers, ops

__all__ = ["classes", "layers", "ops"]
