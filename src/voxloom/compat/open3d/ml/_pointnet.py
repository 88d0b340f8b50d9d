"""The operators of Open3D-ML's PointNet++ and PVCNN, for arrays of any framework. Indices count within their item."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from voxloom.compat._pointnet2 import first_in_balls
from voxloom.frameworks import Array, Op, Spec, common_framework, framework_of
from voxloom.frameworks.base import FLOAT_TYPES, INTEGER_TYPES
from voxloom.frameworks.checks import MAX_ROWS, as_integer, check_array
from voxloom.neighbors import items
from voxloom.neighbors.arguments import as_length
from voxloom.neighbors.sampling import farthest
from voxloom.runtime.buffers import cast, full, namespace
from voxloom.runtime.dispatch import Buffer

_MAX_RESOLUTION = 1024


class ThreeNN(NamedTuple):
    dist: Array
    idx: Array


class Devoxelized(NamedTuple):
    outputs: Array
    indices: Array
    weights: Array


def furthest_point_sampling(points: Array, sample_size: int) -> Array:
    """Choose from `points` (B, N, 3), each the farthest from those before it, as (B, sample_size) int32.

    The first is index 0, which repeats once the distinct points have run out. Ties go to the lowest index.
    """
    caller = "furthest_point_sampling"
    (points,) = items.item_clouds(caller, points=points)
    count = as_integer(caller, "sample_size", sample_size, 0, MAX_ROWS // (points.shape[0] or 1))
    return _sample(points, count=count)[0]


def ball_query(xyz: Array, center: Array, radius: float, nsample: int) -> Array:
    """Find the first points of `xyz` (B, N, 3) that are nearer than `radius` to each of `center` (B, P, 3).

    The result is (B, P, nsample) int32, padded with the first hit, or all 0 if there is none.
    """
    caller = "ball_query"
    points, queries = items.item_clouds(caller, xyz=xyz, center=center)
    count, radius = as_integer(caller, "nsample", nsample, 1), as_length(caller, "radius", radius)
    return first_in_balls(queries, points, None, count=count, min_radius=0.0, max_radius=radius)[0]


def three_nn(query_pts: Array, data_pts: Array) -> ThreeNN:
    """Find the three nearest of `data_pts` (B, M, 3) for each of `query_pts` (B, N, 3), with squared distances."""
    points, queries = items.item_clouds("three_nn", data_pts=data_pts, query_pts=query_pts)
    squared, indices = items.nearest_in_items(points, queries, 3, root=False)
    spare = float(np.finfo(np.float32).max)
    return ThreeNN(framework_of(squared).where(squared < math.inf, squared, spare), indices)


def three_interpolate(points: Array, idx: Array, weights: Array) -> Array:
    """Sum the features `points` (B, C, M) at `idx` (B, N, 3), times `weights` (B, N, 3), into (B, C, N)."""
    return items.weighted_gather("three_interpolate", points, idx, weights)


def three_interpolate_grad(points: Array, idx: Array, weights: Array, N: int) -> Array:
    """Carry `points`, the gradient of the result of `three_interpolate`, back to its (B, C, N) features."""
    return items.weighted_scatter("three_interpolate_grad", points, idx, weights, N)


def trilinear_devoxelize(coords: Array, features: Array, resolution: int, is_training: bool) -> Devoxelized:
    """Interpolate a dense grid of `features` (B, C, R, R, R) at `coords` (B, 3, N), which run from 0 to R - 1.

    Returns:
        (B, C, N) features; and in training the (B, 8, N) flat indices and weights of the corners, else one 0 of each.
    """
    caller = "trilinear_devoxelize"
    framework = common_framework(caller, coords=coords, features=features)
    side = as_integer(caller, "resolution", resolution, 1, _MAX_RESOLUTION)
    check_array(caller, "coords", framework, coords, ("B", 3, "N"), FLOAT_TYPES)
    check_array(caller, "features", framework, features, ("B", "C", side, side, side), FLOAT_TYPES)
    corners = _corners(framework.widened(coords), side=side)
    flat = framework.reshape(features, (framework.rows(features), features.shape[1], side**3))
    outputs = items.weighted_gather(caller, flat, *(framework.permute(array, (0, 2, 1)) for array in corners))
    if not is_training:
        corners = tuple(framework.from_buffer(np.zeros(1, dtype), coords) for dtype in ("int32", "float32"))
    return Devoxelized(outputs, *corners)


def trilinear_devoxelize_grad(grad_y: Array, indices: Array, weights: Array, resolution: int) -> Array:
    """Carry the gradient of the outputs of `trilinear_devoxelize` back to its features, flat: (B, C, R³)."""
    caller = "trilinear_devoxelize_grad"
    framework = common_framework(caller, grad_y=grad_y, indices=indices, weights=weights)
    side = as_integer(caller, "resolution", resolution, 1, _MAX_RESOLUTION)
    check_array(caller, "indices", framework, indices, ("B", 8, "N"), INTEGER_TYPES)
    check_array(caller, "weights", framework, weights, ("B", 8, "N"), FLOAT_TYPES)
    indices, weights = (framework.permute(array, (0, 2, 1)) for array in (indices, weights))
    return items.weighted_scatter(caller, grad_y, indices, weights, side**3)


def _sample_forward(points: Buffer, *, count: int) -> tuple[Buffer]:
    if len(points) * count == 0:
        return (full((len(points), count), 0, points),)
    if points.shape[1] == 0:
        raise ValueError(f"furthest_point_sampling: sample_size is {count}, but the clouds are empty. Pass points.")
    (rows,) = farthest(points, None, None, clouds=len(points), count=count, ceiling=math.inf, repeat=True)
    return (cast(rows.clip(0), "int32"),)


def _sample_shapes(points: Spec, *, count: int) -> tuple[Spec]:
    return (Spec((points.shape[0], count), "int32"),)


def _corners_forward(coords: Buffer, *, side: int) -> tuple[Buffer, Buffer]:
    xp, outside = namespace(coords), ~((coords >= 0) & (coords <= side - 1))
    if outside.any():
        raise ValueError(
            f"trilinear_devoxelize: coords holds {float(coords[outside][0])}, which is outside the grid. "
            f"Clamp the coordinates from 0 to {side - 1}."
        )
    cells, beyond = (cast(xp.floor(coords), "int32"), cast(xp.ceil(coords), "int32")), coords - xp.floor(coords)
    shares, corners = (1 - beyond, beyond), list(itertools.product((0, 1), repeat=3))
    indices = [(cells[x][:, 0] * side + cells[y][:, 1]) * side + cells[z][:, 2] for x, y, z in corners]
    weights = [shares[x][:, 0] * shares[y][:, 1] * shares[z][:, 2] for x, y, z in corners]
    return xp.stack(indices, 1), xp.stack(weights, 1)


def _corners_shapes(coords: Spec, *, side: int) -> tuple[Spec, Spec]:
    shape = coords.shape[0], 8, coords.shape[2]
    return Spec(shape, "int32"), Spec(shape, coords.dtype)


_sample = Op("open3d_furthest", _sample_forward, _sample_shapes)
_corners = Op("open3d_trilinear_corners", _corners_forward, _corners_shapes)
