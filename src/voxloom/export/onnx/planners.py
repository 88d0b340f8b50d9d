"""The planners of `sparse`, and the operators that say where its rows go."""

import functools
import math

from voxloom.export.onnx.index import Field, Index, fields_around, pack, reaches, site_arrays, site_columns
from voxloom.export.onnx.values import (
    INT32,
    Value,
    arange,
    constant,
    count_true,
    flat,
    forbid,
    full,
    int32,
    int64,
    length,
    op,
    opaque,
    outer,
    run_starts,
    sort,
    take,
    where_true,
    without_last,
)
from voxloom.sparse.window import Axes, Window


def index_sites(
    coords: Value, batch: Value, *, shape: Axes | None, batch_size: int | None, keep_index: bool
) -> tuple[Value, ...]:
    columns = site_columns(coords, batch)
    rows = where_true(op.Not(op.Equal(columns[0], -1)))
    real = [take(column, rows) for column in columns]
    fields = fields_around(real)
    keys, order = sort(pack(fields, real))
    clouds = 2**31 if batch_size is None else batch_size
    zero = forbid(_outside(real[0], 0, clouds), f"batch is not from 0 to {clouds - 1}, nor -1 for padding")
    zero += _forbid_strays(real[1:], shape)
    zero += forbid(op.Not(run_starts(keys)), "coords has a site more than once in a cloud: merge the duplicates")
    return *site_arrays([column + zero for column in columns]), opaque(Index(fields, keys + zero, take(rows, order)))


def _outside(values: Value, low: int, end: int) -> Value:
    return op.Or(values < low, values >= end)


def _forbid_strays(columns: list[Value], shape: Axes | None) -> Value:
    ranges = [(-(2**31), 2**31)] * len(columns) if shape is None else [(0, size) for size in shape]
    strays = functools.reduce(op.Or, [_outside(column, *limits) for column, limits in zip(columns, ranges)])
    return forbid(strays, f"coords lie outside {'int32' if shape is None else f'shape {tuple(shape)}'}")


def plan_submanifold(coords: Value, batch: Value, index: Value, **window: Axes) -> Value:
    if math.prod(window["kernel"]) == 1:
        return int32(op.Unsqueeze(op.Where(int64(batch) >= 0, arange(length(batch)), -1), [0]))
    return plan_onto(coords, batch, index, coords, batch, index, **window)


def plan_onto(
    coords: Value, batch: Value, index: Value, target_coords: Value, target_batch: Value, _: Value, **window: Axes
) -> Value:
    return index.meta["layout"].table(site_columns(target_coords, target_batch), Window(**window))


def find_sites(coords: Value, batch: Value, index: Value, queries: Value, query_batch: Value, *, kernel: Axes) -> Value:
    ones, zeros = (1,) * len(kernel), (0,) * len(kernel)
    return index.meta["layout"].table(site_columns(queries, query_batch), Window(kernel, ones, zeros, ones))


def plan_generated(
    coords: Value,
    batch: Value,
    index: Value,
    *,
    transposed: bool,
    shape: Axes | None,
    capacity: int | None,
    **geometry: Axes,
) -> tuple[Value, ...]:
    if capacity is not None:
        raise NotImplementedError("downsample with a capacity")
    window, inputs = Window(**geometry), site_columns(coords, batch)
    places = [op.Unsqueeze(inputs[0], [0])]
    linked = [places[0] >= 0]
    for axis, (column, stride, reach) in enumerate(zip(inputs[1:], window.stride, reaches(window))):
        place = column * stride + reach if transposed else (column - reach) / stride
        on_lattice = op.Equal(place, place) if transposed else op.Equal(place * stride + reach, column)
        linked.append(on_lattice if shape is None else op.And(on_lattice, op.Not(_outside(place, 0, shape[axis]))))
        places.append(place)
    fields, sizes = fields_around(places), (1, *window.kernel)
    keys = outer(op.Add, list(map(Field.pack, fields, places)), sizes)
    keys, _ = sort(op.Compress(flat(keys), flat(outer(op.And, linked, sizes))))
    keys = op.Compress(keys, run_starts(keys))
    outputs = [field.unpack(keys) for field in fields]
    outputs[0] += _forbid_strays(outputs[1:], None)
    new_index = Index(fields, keys, arange(length(keys)))
    if transposed:
        table = reverse_taps(new_index.table(inputs, window), keys)
    else:
        table = index.meta["layout"].table(outputs, window)
    return *site_arrays(outputs), opaque(new_index), table


def reverse_taps(table: Value, source: Value) -> Value:
    blank = full(op.Concat(length(table), length(source) + 1, axis=0), -1, INT32)  # gaps land in the last column
    outputs = op.Expand(int32(arange(length(table, 1))), op.Shape(table))
    return without_last(op.ScatterElements(blank, table, outputs, axis=1, reduction="max"), 1)


def last_cloud(batch: Value) -> Value:
    return op.ReduceMax(op.Concat(batch, constant([-1], INT32), axis=0))


def only_cloud(queries: Value, last_cloud: Value, *, caller: str) -> Value:
    zero = forbid(int64(last_cloud) > 0, f"{caller} was given no batch, but there are several clouds")
    return op.Expand(int32(zero), length(queries))


def _count_clouds(last_cloud: Value, batch_size: int | None) -> Value:
    return int64(last_cloud) + 1 if batch_size is None else constant([batch_size])


def clouds(batch: Value, last_cloud: Value, *, batch_size: int | None) -> Value:
    return full(op.Concat(_count_clouds(last_cloud, batch_size), constant([0]), axis=0), 0, INT32)


def dense_cells(
    coords: Value, batch: Value, last_cloud: Value, *, shape: Axes, batch_size: int | None
) -> tuple[Value, Value]:
    cells, *columns = site_columns(coords, batch)
    real, volume = cells >= 0, math.prod(shape)
    for size, column in zip(shape, columns):
        cells = cells * size + column
    cells = op.Where(real, cells, -1)
    blank = full(_count_clouds(last_cloud, batch_size) * volume + 1, -1, INT32)
    rows = op.ScatterElements(blank, cells, int32(arange(length(cells))), reduction="max")
    return op.Reshape(without_last(rows), [-1, volume]), int32(cells)


def true_rows(mask: Value) -> Value:
    return int32(where_true(mask))


def matched_rows(table: Value, batch: Value, other_batch: Value, *, caller: str) -> Value:
    mine, theirs, shared = (count_true(int64(array) >= 0) for array in (batch, other_batch, table))
    zero = forbid(op.Max(mine, theirs) > shared, f"{caller} was given tensors whose sites differ")
    return op.Add(flat(table), int32(zero))
