"""Stands in for `open3d.ml.torch`."""

import sys

from voxloom.compat.extensions.open3d import stand_in_for
from voxloom.compat.open3d.ml import contrib as contrib

__path__, __getattr__ = stand_in_for("open3d.ml.torch")

# Open3D-ML imports some operators only if the wheel was built with them.
sys.modules["open3d"]._build_config["BUILD_PYTORCH_OPS"] = True
