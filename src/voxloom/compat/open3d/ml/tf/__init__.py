"""Stands in for the operators and layers of `open3d.ml.tf`."""

from voxloom.compat.open3d.ml.tf import layers, ops

__all__ = ["layers", "ops"]
