"""Stands in for `open3d.ml.torch.layers`."""

# ruff: noqa: F401

from voxloom.compat.open3d.ml.torch._convolutions import SparseConv, SparseConvTranspose
from voxloom.compat.open3d.ml.torch._search import FixedRadiusSearch, KNNSearch, RadiusSearch
from voxloom.compat.open3d.ml.torch._voxels import VoxelPooling
