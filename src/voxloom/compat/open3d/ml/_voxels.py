"""Open3D's lists of the points in each voxel, and their padding, for arrays of any framework."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from voxloom.compat.open3d.ml._arguments import as_constant, batches_of
from voxloom.frameworks import Array, Framework, Op, Spec, common_framework
from voxloom.frameworks.base import FLOAT_TYPES, INTEGER_TYPES
from voxloom.frameworks.checks import MAX_ROWS, as_floats, as_integer, check_array
from voxloom.frameworks.lookup import find_framework
from voxloom.primitives.adjacency import output_rows
from voxloom.runtime.buffers import arange, cast, namespace
from voxloom.runtime.dispatch import Buffer
from voxloom.voxel.grid import Grid
from voxloom.voxel.grouping import Groups, sort_into_voxels
from voxloom.voxel.limits import within_cap

_NO_CAP = 2**63 - 1
_MAX_AXES = 8


class VoxelizeResult(NamedTuple):
    voxel_coords: Array
    voxel_point_indices: Array
    voxel_point_row_splits: Array
    voxel_batch_splits: Array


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
    points = framework.widened(points)
    given = {"voxel_size": voxel_size, "points_range_min": points_range_min, "points_range_max": points_range_max}
    box = [as_constant(caller, name, framework, v, points, framework.dtype(points)) for name, v in given.items()]
    max_points = min(as_integer(caller, "max_points_per_voxel", max_points_per_voxel, 0, _NO_CAP), MAX_ROWS)
    max_voxels = min(as_integer(caller, "max_voxels", max_voxels, 0, _NO_CAP), MAX_ROWS)
    splits = _as_indices(caller, "row_splits", framework, row_splits, ("B",), points)
    return VoxelizeResult(*_voxelize(points, splits, *box, max_points=max_points, max_voxels=max_voxels))


def _as_indices(caller: str, name: str, framework: Framework, array: Array, shape: Sequence[Any], like: Array) -> Array:
    check_array(caller, name, common_framework(caller, **{name: array}), array, shape, INTEGER_TYPES)
    return as_constant(caller, name, framework, array, like, "int64")


def _voxelize_forward(
    points: Buffer, splits: Buffer, size: Buffer, low: Buffer, high: Buffer, *, max_points: int, max_voxels: int
) -> tuple[Buffer, ...]:
    caller, xp, axes = "voxelize", namespace(points), points.shape[1]
    (batch,) = batches_of(caller, row_splits=(splits, points))
    edges = as_floats(caller, "voxel_size", size, axes, positive=True)
    origin = as_floats(caller, "points_range_min", low, axes)
    grid = Grid(
        edges, origin, upper=as_floats(caller, "points_range_max", high, axes), reciprocal=True, reverse_axes=True
    )
    groups = Groups.of(*sort_into_voxels(points, batch, caller=caller, grid=grid, means=False))
    members, starts = groups.members.columns[: int(groups.members.splits[-1])], groups.members.splits
    coords, clouds = groups.coords, groups.batch
    if len(clouds) > max_voxels or len(members) > max_points:
        kept, voxel = within_cap(clouds, max_voxels), groups.inverse[members]
        members = members[kept[voxel] & (arange(len(members), members) - starts[voxel] < max_points)]
        starts = xp.concatenate([starts[:1], cast(groups.counts[kept].clip(max=max_points).cumsum(0), "int32")])
        coords, clouds = coords[kept], clouds[kept]
    items = xp.searchsorted(clouds, arange(len(splits), clouds))
    coords = xp.stack([coords[:, -1 - axis] for axis in range(axes)], 1)
    return coords, cast(members, "int64"), cast(starts, "int64"), items


def _voxelize_shapes(
    points: Spec, splits: Spec, size: Spec, low: Spec, high: Spec, *, max_points: int, max_voxels: int
) -> tuple[Spec, Spec, Spec, Spec]:
    lists = Spec((None,), "int64")
    return Spec((None, points.shape[1]), "int32"), lists, lists, splits


def ragged_to_dense(values: Array, row_splits: Array, out_col_size: Any, default_value: Any) -> Array:
    """Lay out lists as the rows of a table, cut short or padded with `default_value`. There is no gradient."""
    caller = "ragged_to_dense"
    framework = common_framework(caller, values=values)
    default = as_constant(caller, "default_value", framework, default_value, values, framework.dtype(values))
    splits = _as_indices(caller, "row_splits", framework, row_splits, ("B",), values)
    if not len(values.shape):
        raise ValueError(f"{caller}: values is a scalar. Pass the items of all lists, end to end.")
    item = ["any" if size is None else size for size in values.shape[1:]]
    check_array(caller, "default_value", framework, default, item, [framework.dtype(values)])
    if find_framework(out_col_size) is None:
        return _pad(values, splits, default, None, width=as_integer(caller, "out_col_size", out_col_size, 0))[0]
    size = _as_indices(caller, "out_col_size", framework, out_col_size, (1,) if len(out_col_size.shape) else (), values)
    return _pad(values, splits, default, size, width=None)[0]


def _pad_forward(values: Buffer, splits: Buffer, default: Buffer, size: Buffer, *, width: int | None) -> tuple[Buffer]:
    caller, xp = "ragged_to_dense", namespace(values)
    if not len(splits) or splits[0] < 0 or splits[-1] > len(values) or (splits[1:] < splits[:-1]).any():
        raise ValueError(f"{caller}: row_splits is {splits}. Pass splits that rise from 0 to at most {len(values)}.")
    width = as_integer(caller, "out_col_size", size.item() if width is None else width, 0, MAX_ROWS // len(splits))
    rows = splits[:-1, None] + arange(width, splits, "int64")
    padded = xp.concatenate([values, default.reshape(1, *values.shape[1:])])
    return (padded[xp.where(rows < splits[1:, None], rows, -1)],)


def _pad_shapes(values: Spec, splits: Spec, default: Spec, size: Spec | None, *, width: int | None) -> tuple[Spec]:
    return (Spec((output_rows(splits, values), width, *values.shape[1:]), values.dtype),)


_voxelize = Op("open3d_voxelize", _voxelize_forward, _voxelize_shapes)
_pad = Op("open3d_ragged_to_dense", _pad_forward, _pad_shapes)
