"""The index of a set of sites: their keys in order, which a binary search looks through.

Sites are lists of int64 columns, (batch, *coords).
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from voxloom.export.onnx.values import (
    INT64,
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
    scan,
    take,
)
from voxloom.sparse.window import Window

_END = 2**62  # of the keys


def site_columns(coords: Value, batch: Value) -> list[Value]:
    """From an operator's (M, D) coords, and its batch or None."""
    by_axis = op.Transpose(int64(coords))
    clouds = full(length(coords), 0) if batch is None else int64(batch)
    return [clouds, *[op.Gather(by_axis, axis) for axis in range(coords.shape[1])]]


def site_arrays(columns: Sequence[Value]) -> tuple[Value, Value]:
    """Int32 coords and batch."""
    return int32(op.Concat(*[op.Unsqueeze(column, [1]) for column in columns[1:]], axis=1)), int32(columns[0])


class Field(NamedTuple):
    """One column's digit of a key: its least value, how many it has, and what a step of it is worth. All are (1,).

    The digit after the last is kept free. Values outside the box take that, or -1, which borrows and comes to the same.
    """

    low: Value
    extent: Value
    stride: Value

    def pack(self, values: Value) -> Value:
        return op.Min(op.Max(values - self.low, -1), self.extent) * self.stride

    def unpack(self, keys: Value) -> Value:
        return op.Mod(keys / self.stride, self.extent + 1) + self.low


def fields_around(columns: Sequence[Value]) -> list[Field]:
    """The fields of the box around some values on each axis, which may have any shape."""
    lows = [op.ReduceMin(op.Concat(flat(column), constant([2**60]), axis=0)) for column in columns]
    highs = [op.ReduceMax(op.Concat(flat(column), low, axis=0)) for column, low in zip(columns, lows)]
    extents = [high - low + 1 for low, high in zip(lows, highs)]
    volume = op.ReduceProd(op.Cast(op.Concat(*extents, axis=0) + 1, to=ir.DataType.FLOAT))
    stride = forbid(volume > float(_END), "the box around the sites has over 2**62 cells: drop stray sites") + 1
    fields: list[Field] = []
    for low, extent in zip(lows[::-1], extents[::-1]):
        fields.insert(0, Field(low, extent, stride))
        stride = stride * (extent + 1)
    return fields


def pack(fields: Sequence[Field], columns: Sequence[Value]) -> Value:
    return functools.reduce(operator.add, map(Field.pack, fields, columns))


def reaches(window: Window) -> list[Value]:
    """For each axis, (size, 1): how far each tap lies from output · stride."""
    return [constant([[t * d - p] for t in range(k)]) for k, _, p, d in zip(*window)]


class Index:
    """Distinct keys in ascending order, and the row of each."""

    def __init__(self, fields: Sequence[Field], keys: Value, rows: Value) -> None:
        room, powers = length(keys) + 1, constant([2**bit for bit in range(31, -1, -1)])
        self.fields, self.steps = fields, op.Compress(powers, powers <= room)
        self.keys = op.Concat(keys, full(room, _END * 3 // 2), axis=0)  # so that no step leaves the array
        self.rows = op.Concat(int32(rows), int32(constant([-1])), axis=0)

    def table(self, outputs: Sequence[Value], window: Window) -> Value:
        """(taps, M) int32: the row under each tap of each output, or -1."""
        places = [column * stride + reach for column, stride, reach in zip(outputs[1:], window.stride, reaches(window))]
        *leading, last = map(Field.pack, self.fields, [op.Unsqueeze(outputs[0], [0]), *places])
        lines, count = outer(op.Add, leading, (1, *window.kernel)), math.prod(window.kernel[:-1])
        found, at, hit = [], None, None
        for tap in range(window.kernel[-1]):
            wanted = flat(lines + op.Gather(last, tap))
            # Adjacent keys are adjacent in the index, so one search serves a whole line of taps.
            at = at + int64(hit) if tap and window.dilation[-1] == 1 else self._search(wanted)
            hit = op.Equal(take(self.keys, at), wanted)
            found.append(op.Reshape(take(self.rows, op.Where(hit, at, -1)), [count, 1, -1]))
        return op.Reshape(op.Concat(*found, axis=1), [math.prod(window.kernel), -1])

    def _search(self, wanted: Value) -> Value:
        """How many keys are less than each."""
        one = constant(1)

        def halve(node: Any, at: Value, step: Value) -> Value:
            probed = node("GatherElements", [self.keys, node("Add", [at, node("Sub", [step, one])])])
            beyond = node("Cast", [node("Less", [probed, wanted])], {"to": INT64})
            return node("Add", [at, node("Mul", [beyond, step])])

        return scan(halve, INT64, (self.steps, INT64), state=full(length(wanted), 0))
