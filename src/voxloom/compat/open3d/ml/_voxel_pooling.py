"""Open3D's voxel pooling, for arrays of any framework."""

from typing import Any, NamedTuple

import numpy as np

from voxloom.compat.open3d.ml._arguments import as_constant
from voxloom.frameworks import Array, Framework, Op, Spec, common_framework, framework_of
from voxloom.frameworks.base import FLOAT_TYPES
from voxloom.frameworks.checks import as_floats, check_array, check_choice, check_same_rows
from voxloom.neighbors import PointIndex
from voxloom.primitives.reduction import FEATURE_TYPES
from voxloom.runtime.dispatch import KERNELS, Buffer
from voxloom.voxel.grid import Grid
from voxloom.voxel.grouping import Groups, GroupSpecs, check_cloud, group_specs, sort_into_voxels
from voxloom.voxel.pooling import reduce_groups, voxel_positions

_POSITIONS = {"average": "mean", "nearest_neighbor": "nearest", "center": "center"}
_REDUCTIONS = {"average": "mean", "nearest_neighbor": "nearest", "max": "max"}


class VoxelPoolingResult(NamedTuple):
    pooled_positions: Array
    pooled_features: Array


def _prepare_pooling(
    caller: str, positions: Array, features: Array, voxel_size: Any, position_fn: str, feature_fn: str
) -> tuple[Framework, Array, Groups, Array, Array]:
    """Return the framework, the size as an array, the voxels, their positions, and the rows nearest their centres."""
    framework = check_cloud(caller, positions, features, None)
    check_array(caller, "features", framework, features, ("N", "C"), FEATURE_TYPES)
    check_choice(caller, "position_fn", position_fn, list(_POSITIONS))
    check_choice(caller, "feature_fn", feature_fn, list(_REDUCTIONS))
    points = framework.widened(positions)
    size = framework.reshape(
        as_constant(caller, "voxel_size", framework, voxel_size, points, framework.dtype(points)), (-1,)
    )
    groups = Groups.of(*_group(points, size, caller=caller))
    centres, find_nearest = None, feature_fn == "nearest_neighbor"
    if find_nearest or position_fn != "average":
        centres = framework.astype(groups.coords, framework.dtype(points)) * size + size / 2
    fixed = framework.stop_gradient(positions)
    return (
        framework,
        size,
        groups,
        *voxel_positions(framework, fixed, centres, groups, _POSITIONS[position_fn], find_nearest),
    )


def voxel_pooling(
    positions: Array,
    features: Array,
    voxel_size: Any,
    position_fn: str = "average",
    feature_fn: str = "average",
    debug: bool = False,
) -> VoxelPoolingResult:
    """Merge the points that share a voxel. Voxels come sorted by (x, y, z), and `debug`'s check is always made."""
    caller = "voxel_pooling"
    framework, _, groups, pooled, nearest = _prepare_pooling(
        caller, positions, features, voxel_size, position_fn, feature_fn
    )
    dtype = framework.dtype(features)
    if feature_fn == "average" and dtype not in FLOAT_TYPES:
        sums, counts = reduce_groups(framework, features, groups, "sum"), framework.astype(groups.counts, "int64")
        return VoxelPoolingResult(pooled, framework.astype(_truncated(framework, sums, counts[:, None]), dtype))
    merged = reduce_groups(framework, features, groups, _REDUCTIONS[feature_fn], nearest)
    if feature_fn == "max":  # Open3D's maximum starts from 0
        merged = framework.where(merged < 0, 0, merged)
    return VoxelPoolingResult(pooled, merged)


def _truncated(framework: Framework, numerator: Array, denominator: Array) -> Array:
    return framework.where(numerator < 0, -(-numerator // denominator), numerator // denominator)


def voxel_pooling_grad(
    positions: Array,
    features: Array,
    voxel_size: Any,
    pooled_positions: Array,
    pooled_features_gradient: Array,
    position_fn: str = "average",
    feature_fn: str = "average",
) -> Array:
    """The gradient of `features`, given one for each voxel that `pooled_positions` names, in any order."""
    caller, gradient = "voxel_pooling_grad", pooled_features_gradient
    framework, size, groups, pooled, nearest = _prepare_pooling(
        caller, positions, features, voxel_size, position_fn, feature_fn
    )
    common_framework(caller, positions=positions, pooled_positions=pooled_positions, pooled_features_gradient=gradient)
    check_array(caller, "pooled_positions", framework, pooled_positions, ("M", 3), [framework.dtype(positions)])
    layout = ("M", "C" if features.shape[1] is None else features.shape[1])
    check_array(caller, "pooled_features_gradient", framework, gradient, layout, [framework.dtype(features)])
    check_same_rows(caller, "pooled_features_gradient", gradient, "pooled_positions", pooled_positions)
    given, pooled = framework.widened(pooled_positions), framework.widened(pooled)
    plan = *groups.members[:2], groups.inverse, groups.coords, groups.counts
    return _spread(features, gradient, given, pooled, size, nearest, *plan, reduce=_REDUCTIONS[feature_fn])[0]


def _pooling_grid(caller: str, size: Buffer) -> Grid:
    return Grid(as_floats(caller, "voxel_size", size, positive=True), (0.0, 0.0, 0.0), reciprocal=True)


def _group_forward(points: Buffer, size: Buffer, *, caller: str) -> tuple[Buffer, ...]:
    return sort_into_voxels(points, None, caller=caller, grid=_pooling_grid(caller, size), means=False)


def _named_voxels(given: np.ndarray, pooled: np.ndarray, coords: np.ndarray, grid: Grid) -> np.ndarray:
    """The voxel that each given position stands for.

    A mean can round into the next cell, so a position that is a voxel's own, but for rounding, names that voxel.
    """
    by_cell = (
        PointIndex(coords.astype(float))
        .knn(grid.cells("voxel_pooling_grad", given).astype(float), 1, max_distance=0.5)
        .indices[:, 0]
    )
    closest = PointIndex(pooled.astype(float)).knn(given.astype(float), 1)
    rounding = 16 * np.finfo(given.dtype).eps * np.abs(given).max(1)
    voxels = np.where(closest.distances[:, 0] <= rounding, closest.indices[:, 0], by_cell)
    repeated = np.bincount(voxels + 1)[voxels + 1] > 1
    for row in np.flatnonzero((voxels < 0) | repeated)[:1]:
        cause = "lies in no occupied voxel" if voxels[row] < 0 else "shares its voxel with another row"
        raise ValueError(
            f"voxel_pooling_grad: pooled_positions[{row}] is {given[row].tolist()}, which {cause}. "
            "Pass the positions that voxel_pooling returned for these points."
        )
    return voxels


def _spread_forward(*buffers: Buffer, reduce: str) -> tuple[Buffer]:
    framework = framework_of(buffers[0])
    on_host: list[Buffer] = [buffer if buffer is None else framework.to_numpy(buffer) for buffer in buffers]
    x, g, given, pooled, size, nearest, splits, order, inverse, coords, counts = on_host
    gradient = np.zeros((len(pooled) + 1, x.shape[1]), g.dtype)  # the last row is for skipped points
    gradient[_named_voxels(given, pooled, coords, _pooling_grid("voxel_pooling_grad", size))] = g
    if reduce == "mean":
        gradient[:-1] = gradient[:-1] / counts[:, None]
        return (framework.from_buffer(gradient[inverse], buffers[0]),)
    if reduce == "max":
        maxima, winners = KERNELS["segment_max"](x.astype(float), splits, order, smallest=False, winners=True)
        gradient[:-1][maxima < 0] = 0
    dx = np.zeros_like(x)
    dx[winners if reduce == "max" else nearest[:, None], np.arange(x.shape[1])] = gradient[:-1]
    return (framework.from_buffer(dx, buffers[0]),)


def _group_shapes(points: Spec, size: Spec, *, caller: str) -> GroupSpecs:
    return group_specs(points, means=False)


def _spread_shapes(
    features: Spec,
    gradient: Spec,
    given: Spec,
    pooled: Spec,
    size: Spec,
    nearest: Spec | None,
    splits: Spec,
    order: Spec,
    inverse: Spec,
    coords: Spec,
    counts: Spec,
    *,
    reduce: str,
) -> tuple[Spec]:
    return (features,)


_group = Op("open3d_group_points", _group_forward, _group_shapes)
_spread = Op("open3d_voxel_pooling_grad", _spread_forward, _spread_shapes)
