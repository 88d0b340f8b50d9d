"""Stands in for `open3d.ml.torch.ops`."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from voxloom.compat.open3d.ml import _boxes, _continuous, _conv, _pointnet, _search, _voxel_pooling, _voxels
from voxloom.compat.open3d.ml._errors import refuses_as_open3d

# Open3D's operators also take the numbers that PyTorch's C++ side gives these types.
_INDEX_TYPES = {torch.int32: "int32", torch.int64: "int64", 3: "int32", 4: "int64"}


def _searching(function: Callable[..., Any]) -> Callable[..., Any]:
    """Accept PyTorch's index types, and row splits and a radius on the CPU beside points on another device."""
    names = list(inspect.signature(function).parameters)

    @wraps(function)
    def translated(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args), **kwargs)
        if "index_dtype" in given:
            given["index_dtype"] = _INDEX_TYPES.get(given["index_dtype"], given["index_dtype"])
        for name in ("points_row_splits", "queries_row_splits", "radius"):
            if isinstance(given.get(name), Tensor) and isinstance(given.get("points"), Tensor):
                given[name] = given[name].to(given["points"].device)
        return function(*map(given.pop, names[: len(args)]), *args[len(names) :], **given)

    return refuses_as_open3d(translated)


@refuses_as_open3d
def three_interpolate(points: Tensor, idx: Tensor, weights: Tensor) -> Tensor:
    """Sum the features `points` (B, C, M) at `idx` (B, N, 3), times `weights` (B, N, 3), into (B, C, N)."""
    return _pointnet.three_interpolate(points, idx, weights).contiguous()


@refuses_as_open3d
def three_interpolate_grad(points: Tensor, idx: Tensor, weights: Tensor, N: int) -> Tensor:
    """Carry `points`, the gradient of the result of `three_interpolate`, back to its (B, C, N) features."""
    return _pointnet.three_interpolate_grad(points, idx, weights, N).contiguous()


@refuses_as_open3d
def trilinear_devoxelize_forward(r: int, is_training: bool, coords: Tensor, features: Tensor) -> list[Tensor]:
    """Interpolate `features` (B, C, r, r, r) at `coords` (B, 3, N). Also returns what the backward operator takes."""
    return [array.contiguous() for array in _pointnet.trilinear_devoxelize(coords, features, r, is_training)]


@refuses_as_open3d
def trilinear_devoxelize_backward(grad_y: Tensor, indices: Tensor, weights: Tensor, r: int) -> Tensor:
    """The gradient of the features of `trilinear_devoxelize_forward`, flat: (B, C, r³)."""
    return _pointnet.trilinear_devoxelize_grad(grad_y, indices, weights, r).contiguous()


build_spatial_hash_table = _searching(_search.build_spatial_hash_table)
fixed_radius_search = _searching(_search.fixed_radius_search)
knn_search = _searching(_search.knn_search)
radius_search = _searching(_search.radius_search)
ball_query = refuses_as_open3d(_pointnet.ball_query)
furthest_point_sampling = refuses_as_open3d(_pointnet.furthest_point_sampling)
three_nn = refuses_as_open3d(_pointnet.three_nn)
nms = refuses_as_open3d(_boxes.nms)
roi_pool = refuses_as_open3d(_boxes.roi_pool)
invert_neighbors_list = refuses_as_open3d(_conv.invert_neighbors_list)
reduce_subarrays_sum = refuses_as_open3d(_conv.reduce_subarrays_sum)
sparse_conv = refuses_as_open3d(_conv.sparse_conv)
sparse_conv_backprop_filter = refuses_as_open3d(_conv.sparse_conv_backprop_filter)
sparse_conv_transpose = refuses_as_open3d(_conv.sparse_conv_transpose)
sparse_conv_transpose_backprop_filter = refuses_as_open3d(_conv.sparse_conv_transpose_backprop_filter)
continuous_conv = refuses_as_open3d(_continuous.continuous_conv)
continuous_conv_transpose = refuses_as_open3d(_continuous.continuous_conv_transpose)
ragged_to_dense = refuses_as_open3d(_voxels.ragged_to_dense)
voxel_pooling = refuses_as_open3d(_voxel_pooling.voxel_pooling)
voxelize = refuses_as_open3d(_voxels.voxelize)
