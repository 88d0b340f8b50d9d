"""From points to voxels, and back."""

from typing import Any

import numpy as np
import onnx_ir as ir

from voxloom.export.onnx.index import fields_around, pack, site_arrays
from voxloom.export.onnx.lists import list_lengths, spmm
from voxloom.export.onnx.values import (
    Value,
    constant,
    flat,
    forbid,
    full,
    int32,
    int64,
    length,
    op,
    outer,
    run_starts,
    sort,
    take,
    where_true,
)
from voxloom.voxel.grid import CELL_LIMIT, Axes, Grid

_DOUBLE = ir.DataType.DOUBLE


def group_points(points: Value, batch: Value, *, caller: str, means: bool, **options: Any) -> tuple[Value, ...]:
    grid, dtype = Grid(**options), points.dtype
    if grid != Grid(grid.size, grid.origin):
        raise NotImplementedError(f"{caller} on a bounded grid")
    finite = op.ReduceMin(int32(op.Abs(points) < constant(np.inf, dtype)), [1], keepdims=0)
    finite = op.Cast(finite, to=ir.DataType.BOOL)
    rows = where_true(finite)
    cells = op.Floor((op.Gather(points, rows) - constant(grid.origin, dtype)) / constant(grid.size, dtype))
    clouds = full(length(rows), 0) if batch is None else take(int64(batch), rows)
    clouds += forbid(op.Abs(cells) >= constant(CELL_LIMIT, dtype), "a point lies 2**31 voxels or more from the origin")
    clouds += forbid(clouds < 0, "batch is negative")
    columns = [clouds, *[op.Gather(op.Transpose(int64(cells)), axis) for axis in range(len(grid.size))]]
    fields = fields_around(columns)
    keys, order = sort(pack(fields, columns))
    starts, members = run_starts(keys), take(rows, order)
    splits = int32(op.Concat(where_true(starts), length(keys), axis=0))
    inverse = op.ScatterElements(full(length(points), -1), members, op.CumSum(int64(starts), 0) - 1)
    members, counts = int32(op.Concat(members, where_true(op.Not(finite)), axis=0)), list_lengths(splits)
    keys = op.Compress(keys, starts)
    positions = _mean(points if means else None, splits, members, counts, dtype)
    return splits, members, inverse, *site_arrays([field.unpack(keys) for field in fields]), counts, positions


def _mean(x: Value, splits: Value, members: Value, counts: Value, dtype: ir.DataType) -> Value:
    return constant(np.zeros((0, 3)), dtype) if x is None else spmm(x, None, splits, members, None, counts, None)


def voxel_mean(points: Value, features: Value, batch: Value, *, size: Axes, origin: Axes) -> tuple[Value, ...]:
    groups = group_points(points, batch, caller="voxel_pool", means=True, size=size, origin=origin)
    splits, members, inverse, coords, clouds, counts, positions = groups
    return positions, _mean(features, splits, members, counts, points.dtype), coords, clouds, counts, inverse


def lowest_corners(points: Value, *, voxel_size: Axes, origin: Axes) -> tuple[Value, Value]:
    places = (op.Cast(points, to=_DOUBLE) - constant(origin, _DOUBLE)) / constant(voxel_size, _DOUBLE)
    places -= constant(0.5, _DOUBLE)
    inside = op.Abs(places) < constant(CELL_LIMIT, _DOUBLE)
    corners = op.Floor(op.Where(inside, places, constant(0, _DOUBLE)))
    fractions = op.Where(inside, places - corners, constant(np.nan, _DOUBLE))
    return int32(corners), op.Cast(fractions, to=_DOUBLE if points.dtype == _DOUBLE else ir.DataType.FLOAT)


def corner_weights(table: Value, fractions: Value, *, dtype: str) -> tuple[Value, Value]:
    axes, (zero, one) = fractions.shape[1], (constant(value, fractions.dtype) for value in (0, 1))
    shares = [op.Gather(op.Transpose(fractions), [axis]) for axis in range(axes)]
    weights = outer(op.Mul, [op.Concat(one - share, share, axis=0) for share in shares], [2] * axes)
    used = op.And(weights > zero, int64(table) >= 0)
    weights = op.Where(used, weights, zero)
    totals = op.ReduceSum(weights, [0])
    weights = flat(op.Transpose(weights / op.Where(totals > zero, totals, one)))
    columns = op.Transpose(op.Where(used, table, -1))
    return columns, op.Cast(weights, to=_DOUBLE if dtype == "float64" else ir.DataType.FLOAT)
