"""Stands in for `open3d.ml.torch.ops`."""

# ruff: noqa: F401

from voxloom.compat.open3d.ml._conv import (
    invert_neighbors_list,
    reduce_subarrays_sum,
    sparse_conv,
    sparse_conv_backprop_filter,
    sparse_conv_transpose,
    sparse_conv_transpose_backprop_filter,
)
from voxloom.compat.open3d.ml._voxel_pooling import voxel_pooling
from voxloom.compat.open3d.ml._voxels import ragged_to_dense, voxelize
from voxloom.compat.open3d.ml.torch._search import (
    build_spatial_hash_table,
    fixed_radius_search,
    knn_search,
    radius_search,
    three_interpolate,
    three_interpolate_grad,
    three_nn,
)
