"""Open3D's voxel operators, for arrays of any framework.

Sizes and ranges reach the operators as arrays, as they do in Open3D, so a graph may compute them.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from voxloom.frameworks import Array, Framework, Op, Spec, common_framework, framework_of
from voxloom.frameworks.base import FLOAT_TYPES, INTEGER_TYPES
from voxloom.frameworks.checks import MAX_ROWS, as_integer, check_array, check_choice, check_same_rows
from voxloom.frameworks.lookup import find_framework
from voxloom.neighbors import PointIndex
from voxloom.primitives.edges import output_rows
from voxloom.runtime.buffers import arange, cast, namespace
from voxloom.runtime.dispatch import KERNELS, Buffer
from voxloom.voxel.extent import within_cap
from voxloom.voxel.grid import Grid, as_axes
from voxloom.voxel.grouping import Groups, check_cloud, group_shapes, sort_into_voxels, widened
from voxloom.voxel.pooling import place_voxels, reduce_groups

_POSITIONS = {"average": "mean", "nearest_neighbor": "nearest", "center": "center"}
_REDUCTIONS = {"average": "mean", "nearest_neighbor": "nearest", "max": "max"}
_NO_CAP = 2**63 - 1
_MAX_AXES = 8


class VoxelPoolingResult(NamedTuple):
    pooled_positions: Array
    pooled_features: Array


class VoxelizeResult(NamedTuple):
    voxel_coords: Array
    voxel_point_indices: Array
    voxel_point_row_splits: Array
    voxel_batch_splits: Array


def _beside(framework: Framework, value: Any, like: Array, dtype: str) -> Array:
    """Numbers, or an array that Open3D lets stay on the host, as a constant on the device of `like`."""
    own = find_framework(value)
    if own is framework and framework.device(value) == framework.device(like):
        return framework.astype(framework.stop_gradient(value), dtype)
    return framework.astype(framework.from_buffer(np.array(value if own is None else own.to_numpy(value)), like), dtype)


def _prepare_pooling(
    caller: str, positions: Array, features: Array, voxel_size: Any, position_fn: str, feature_fn: str
) -> tuple[Framework, Array, Groups, Array, Array]:
    """Return the framework, the size as an array, the voxels, their positions, and the rows nearest their centres."""
    framework = check_cloud(caller, positions, features, None)
    common_framework(caller, features=features)
    check_choice(caller, "position_fn", position_fn, list(_POSITIONS))
    check_choice(caller, "feature_fn", feature_fn, list(_REDUCTIONS))
    points = widened(framework, positions)
    size = framework.reshape(_beside(framework, voxel_size, points, framework.dtype(points)), (-1,))
    groups = Groups(*_group(points, size, caller=caller))
    centres, find_nearest = None, feature_fn == "nearest_neighbor"
    if find_nearest or position_fn != "average":
        centres = framework.astype(groups.coords, framework.dtype(points)) * size + size / 2
    fixed = framework.stop_gradient(positions)
    return (
        framework,
        size,
        groups,
        *place_voxels(framework, fixed, centres, groups, _POSITIONS[position_fn], find_nearest),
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
    if feature_fn == "max":  # Open3D's maximum starts from 0, yet its gradient still goes to the greatest input
        finite = framework.where(merged == -math.inf, 0, merged) if dtype in FLOAT_TYPES else merged
        merged = framework.where(merged < 0, finite - framework.stop_gradient(finite), merged)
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
    return _spread(
        features, gradient, pooled_positions, pooled, size, nearest, *groups[:6], reduce=_REDUCTIONS[feature_fn]
    )[0]


def _pooling_grid(caller: str, size: Buffer) -> Grid:
    return Grid(as_axes(caller, "voxel_size", size, positive=True), (0.0, 0.0, 0.0), reciprocal=True)


def _group_forward(points: Buffer, size: Buffer, *, caller: str) -> tuple[Buffer, ...]:
    return sort_into_voxels(points, None, caller=caller, grid=_pooling_grid(caller, size), means=False)


def _named_voxels(given: np.ndarray, pooled: np.ndarray, coords: np.ndarray, grid: Grid) -> np.ndarray:
    """The voxel that each given position stands for.

    A mean can round into the next cell, so a position that is a voxel's own, but for rounding, names that voxel.
    """
    by_cell = PointIndex(coords.astype(float)).knn(grid.cells("voxel_pooling_grad", given).astype(float), 1, max_distance=0.5).indices[:, 0]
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
    x, g, given, pooled, size, nearest, *plan = on_host
    groups = Groups(*plan)
    gradient = np.zeros((len(pooled) + 1, x.shape[1]), g.dtype)  # the last row is for skipped points
    gradient[_named_voxels(given, pooled, groups.coords, _pooling_grid("voxel_pooling_grad", size))] = g
    if reduce == "mean":
        gradient[:-1] = gradient[:-1] / groups.counts[:, None]
        return (framework.from_buffer(gradient[groups.inverse], buffers[0]),)
    if reduce == "max":
        winners = KERNELS["maximum"](x.astype(float), groups.splits, groups.order, smallest=False, winners=True)[1]
    dx = np.zeros_like(x)
    dx[winners if reduce == "max" else nearest[:, None], np.arange(x.shape[1])] = gradient[:-1]
    return (framework.from_buffer(dx, buffers[0]),)


def voxelize(
    points: Array,
    row_splits: Array,
    voxel_size: Any,
    points_range_min: Any,
    points_range_max: Any,
    max_points_per_voxel: int = _NO_CAP,
    max_voxels: int = _NO_CAP,
) -> VoxelizeResult:
    """List the points of each voxel in a closed box. Voxels are sorted by batch item, then with axis 0 fastest."""
    caller = "voxelize"
    framework = common_framework(caller, points=points)
    check_array(caller, "points", framework, points, ("N", "D"), FLOAT_TYPES)
    if points.shape[1] is not None and not 1 <= points.shape[1] <= _MAX_AXES:
        raise ValueError(
            f"{caller}: points has shape {tuple(points.shape)}. Pass 1 to {_MAX_AXES} coordinates a point."
        )
    points = widened(framework, points)
    box = [
        _beside(framework, v, points, framework.dtype(points)) for v in (voxel_size, points_range_min, points_range_max)
    ]
    width = min(as_integer(caller, "max_points_per_voxel", max_points_per_voxel, 0, _NO_CAP), MAX_ROWS)
    most = min(as_integer(caller, "max_voxels", max_voxels, 0, _NO_CAP), MAX_ROWS)
    splits = _as_splits(caller, framework, row_splits, points)
    return VoxelizeResult(*_voxelize(points, splits, *box, width=width, most=most))


def _as_splits(caller: str, framework: Framework, row_splits: Array, like: Array) -> Array:
    check_array(
        caller, "row_splits", common_framework(caller, row_splits=row_splits), row_splits, ("B",), INTEGER_TYPES
    )
    return _beside(framework, row_splits, like, "int64")


def _check_splits(caller: str, splits: Buffer, rows: int, *, whole: bool) -> None:
    ends = splits[:1].tolist() + splits[-1:].tolist()
    if not ends or ends[0] < 0 or ends[1] > rows or (whole and ends != [0, rows]) or (splits[1:] < splits[:-1]).any():
        raise ValueError(
            f"{caller}: row_splits is {splits}. Pass numbers that rise from 0 to the number of rows, {rows}."
        )


def _voxelize_forward(
    points: Buffer, splits: Buffer, size: Buffer, low: Buffer, high: Buffer, *, width: int, most: int
) -> tuple[Buffer, ...]:
    caller, xp, (rows, axes) = "voxelize", namespace(points), points.shape
    _check_splits(caller, splits, rows, whole=True)
    edges, origin = (
        as_axes(caller, "voxel_size", size, axes, positive=True),
        as_axes(caller, "points_range_min", low, axes),
    )
    grid = Grid(edges, origin, upper=as_axes(caller, "points_range_max", high, axes), reciprocal=True, backwards=True)
    batch = None if len(splits) == 2 else xp.searchsorted(splits, arange(rows, splits, "int64"), side="right") - 1
    groups = Groups(*sort_into_voxels(points, batch, caller=caller, grid=grid, means=False))
    members, starts = groups.order[: int(groups.splits[-1])], groups.splits
    coords, clouds = groups.coords, groups.batch
    if len(clouds) > most or len(members) > width:
        kept, voxel = within_cap(clouds, most), groups.inverse[members]
        members = members[kept[voxel] & (arange(len(members), members) - starts[voxel] < width)]
        starts = xp.concat([starts[:1], cast(groups.counts[kept].clip(max=width).cumsum(0), "int32")])
        coords, clouds = coords[kept], clouds[kept]
    items = xp.searchsorted(clouds, arange(len(splits), clouds))
    return (
        xp.stack([coords[:, -1 - axis] for axis in range(axes)], 1),
        cast(members, "int64"),
        cast(starts, "int64"),
        items,
    )


def _voxelize_shapes(points: Spec, splits: Spec, *_: Spec, **options: int) -> tuple[Spec, ...]:
    lists = Spec((None,), "int64")
    return Spec((None, points.shape[1]), "int32"), lists, lists, splits


def ragged_to_dense(values: Array, row_splits: Array, out_col_size: Any, default_value: Any) -> Array:
    """Lay out lists as the rows of a table, cut short or padded with `default_value`. There is no gradient."""
    caller = "ragged_to_dense"
    framework = common_framework(caller, values=values)
    default, splits = (
        _beside(framework, default_value, values, framework.dtype(values)),
        _as_splits(caller, framework, row_splits, values),
    )
    if not len(values.shape):
        raise ValueError(f"{caller}: values is a scalar. Pass the items of all lists, end to end.")
    item = ["any" if size is None else size for size in values.shape[1:]]
    check_array(caller, "default_value", framework, default, item, [framework.dtype(values)])
    if find_framework(out_col_size) is None:
        return _pad(values, splits, default, None, width=as_integer(caller, "out_col_size", out_col_size, 0))[0]
    return _pad(values, splits, default, _beside(framework, out_col_size, values, "int64"), width=None)[0]


def _pad_forward(values: Buffer, splits: Buffer, default: Buffer, size: Buffer, *, width: int | None) -> tuple[Buffer]:
    caller, xp = "ragged_to_dense", namespace(values)
    _check_splits(caller, splits, len(values), whole=False)
    width = as_integer(caller, "out_col_size", size.item() if width is None else width, 0, MAX_ROWS // len(splits))
    rows = splits[:-1, None] + arange(width, splits, "int64")
    return (xp.concat([values, default.reshape(1, *values.shape[1:])])[xp.where(rows < splits[1:, None], rows, -1)],)


def _pad_shapes(values: Spec, splits: Spec, *_: Spec | None, width: int | None) -> tuple[Spec]:
    return (Spec((output_rows(splits, values), width, *values.shape[1:]), values.dtype),)


_group = Op("open3d_group_points", _group_forward, group_shapes)
_spread = Op("open3d_voxel_pooling_grad", _spread_forward, lambda features, *_, reduce: (features,))
_voxelize = Op("open3d_voxelize", _voxelize_forward, _voxelize_shapes)
_pad = Op("open3d_ragged_to_dense", _pad_forward, _pad_shapes)
