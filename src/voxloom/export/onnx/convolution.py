"""Convolution: a matrix product for each tile of output rows that use the same few taps.

Gathering every tap of every row would multiply mostly zeros, in memory of taps × rows × channels. A product for each
tap would scatter its rows, and a scatter copies its whole target. So the taps are dealt into a few bands. For each, the
outputs are sorted by which of its taps they use, and a loop gathers and multiplies one tile of them at a time.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from voxloom.export.onnx.lists import merge_taps
from voxloom.export.onnx.values import (
    INT32,
    INT64,
    Value,
    arange,
    constant,
    flat,
    full,
    int64,
    length,
    op,
    opaque,
    scan,
    sort,
    take,
    with_last_row,
)

_BAND = 9  # taps, at most. Fewer sort into purer tiles, but each band costs a pass over the result
_TILE = 256  # rows


class _Band(NamedTuple):
    """The schedule of some taps.

    Attributes:
        taps: Those that each tile uses, one tile after another.
        inputs: Likewise each tile's (rows, its taps) block of the table, flat.
        starts: (tiles, 1): where each tile's taps start.
        ends: Likewise.
        places: (M,): where each output lies among the tiles' rows.
    """

    taps: Value
    inputs: Value
    starts: Value
    ends: Value
    places: Value


def _bands(table: Value) -> list[_Band]:
    if "bands" not in table.meta:
        taps = table.shape[0]
        count = -(-taps // _BAND)
        limits = itertools.pairwise(taps * band // count for band in range(count + 1))
        table.meta["bands"] = [_band(table, first, stop) for first, stop in limits]
    return table.meta["bands"]


def _band(table: Value, first: int, stop: int) -> _Band:
    width, rows = stop - first, length(table, 1)
    spare = full(op.Concat(constant([width]), _TILE - op.Mod(rows, _TILE), axis=0), -1, INT32)  # so there is a tile
    band = op.Concat(op.Slice(table, [first], [stop]), spare, axis=1)
    masks = op.ReduceSum(int64(band >= constant(0, INT32)) * constant([[2**t] for t in range(width)]), [0], keepdims=0)
    gray_code = [rank ^ rank >> 1 for rank in range(2**width)]  # in its order, neighbours differ by one tap
    _, order = sort(take(constant(np.argsort(gray_code)), masks))
    tiles = op.Reshape(op.Gather(op.Transpose(band), order), [-1, _TILE, width])
    used = op.ReduceMax(tiles, [1]) >= constant(0, INT32)
    counts = op.ReduceSum(int64(used), [2], keepdims=0)
    ends = op.CumSum(counts, 0)
    return _Band(
        op.Mod(flat(op.NonZero(flat(used))), width) + first,
        op.Compress(flat(tiles), flat(op.Expand(used, op.Shape(tiles)))),
        ends - counts,
        ends,
        op.Slice(op.ScatterElements(order, order, arange(length(order))), [0], rows),
    )


def _products(x: Value, weight: Value, band: _Band, dtype: Any, c_out: int) -> Value:
    """(M, c_out): the sum over one band's taps. `x` ends with a row of zeros."""
    tile, by_row, by_channel = constant([_TILE]), constant([_TILE, -1]), constant([-1, c_out])

    def multiply(node: Any, start: Value, end: Value) -> Value:
        rows = node("Slice", [band.inputs, node("Mul", [start, tile]), node("Mul", [end, tile])])
        inputs = node("Reshape", [node("Gather", [x, rows]), by_row])
        weights = node("Reshape", [node("Gather", [weight, node("Slice", [band.taps, start, end])]), by_channel])
        return node("MatMul", [inputs, weights])

    tiles = scan(multiply, dtype, (band.starts, INT64), (band.ends, INT64))
    return op.Gather(op.Reshape(tiles, by_channel), band.places)


def _convolve(x: Value, weight: Value, table: Value, shape: Any, groups: int) -> Value:
    taps, c_in, channels = shape
    if c_in == 1 and channels == groups:
        return merge_taps(x, table, "Add", 0, weight)
    padded, c_out, parts = with_last_row(x), channels // groups, []
    for group in range(groups):
        inputs, weights = padded, weight
        if groups > 1:
            inputs = op.Slice(padded, [group * c_in], [(group + 1) * c_in], [1])
            weights = op.Slice(weight, [group * c_out], [(group + 1) * c_out], [2])
        if taps == 1:
            parts.append(op.Gather(inputs, flat(table)) @ op.Squeeze(weights, [0]))
        else:
            parts.append(
                functools.reduce(op.Add, (_products(inputs, weights, b, x.dtype, c_out) for b in _bands(table)))
            )
    return parts[0] if groups == 1 else op.Concat(*parts, axis=1)


def fused_conv(
    x: Value,
    weight: Value,
    table: Value,
    schedule: Value,
    *steps: Value,
    groups: int,
    mirror: bool,
    eps: float,
    relu: bool,
) -> Value:
    bias, mean, variance, scale, shift = (step if step is None else op.Cast(step, to=x.dtype) for step in steps[:5])
    shape, residual = tuple(weight.shape), steps[5]
    if mean is not None:  # the runtime folds these as it loads the file
        factor = scale / op.Sqrt(variance + constant(eps, x.dtype))
        weight, bias = weight * factor, (-mean if bias is None else bias - mean) * factor + shift
    y = functools.reduce(
        op.Add, [term for term in (_convolve(x, weight, table, shape, groups), bias, residual) if term is not None]
    )
    return op.Relu(y) if relu else y


def schedule_taps(table: Value, *, lean: bool) -> Value:
    return opaque()
