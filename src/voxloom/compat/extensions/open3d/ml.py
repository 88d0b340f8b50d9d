"""Stands in for `open3d.ml`."""

import sys

from voxloom.compat.extensions.open3d import stand_in_for
from voxloom.compat.open3d.ml import contrib

__path__, __getattr__ = stand_in_for("open3d.ml")

# Open3D gives this name to its compiled module without any import, unless it is taken.
sys.modules["open3d.ml.contrib"] = contrib
