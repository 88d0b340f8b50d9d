"""Stands in for `open3d.ml.tf`."""

from voxloom.compat.extensions.open3d import stand_in_for
from voxloom.compat.open3d.ml import contrib as contrib

__path__, __getattr__ = stand_in_for("open3d.ml.tf")
