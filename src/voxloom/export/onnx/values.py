"""Building blocks for graphs of standard operators. Each adds its nodes to the graph that PyTorch is translating.

A Python integer, or a list of them, becomes an int64 constant, so indices are int64 until an operator returns them.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from onnxscript import opset18

OPSET = 18
op: Any = opset18

Value: TypeAlias = Any
"""A tensor of the graph, with arithmetic and comparisons. Only an operator's arguments know their type and shape."""

INT32, INT64 = ir.DataType.INT32, ir.DataType.INT64


def constant(values: Any, dtype: ir.DataType = INT64) -> Value:
    return op.Constant(value=ir.tensor(np.asarray(values, dtype.numpy())))


def int64(x: Value) -> Value:
    return op.Cast(x, to=INT64)


def int32(x: Value) -> Value:
    return op.Cast(x, to=INT32)


def length(x: Value, axis: int = 0) -> Value:
    """(1,): the size of an axis."""
    return op.Shape(x, start=axis, end=axis + 1)


def full(shape: Value, value: Any, dtype: ir.DataType = INT64) -> Value:
    return op.Expand(constant(value, dtype), shape)


def arange(count: Value) -> Value:
    return op.Range(0, op.Squeeze(count), 1)


def flat(x: Value) -> Value:
    return op.Reshape(x, [-1])


def take(vector: Value, places: Value) -> Value:
    """vector[places], both 1-D. ONNX Runtime's `Gather` is several times slower on single numbers."""
    return op.GatherElements(vector, places)


def without_last(x: Value, axis: int = 0) -> Value:
    return op.Slice(x, [0], [-1], [axis])


def with_last_row(x: Value, value: Any = 0) -> Value:
    """An operator's (N, C) argument with one more row, which an index of -1 then gathers."""
    return op.Concat(x, constant(np.full((1, x.shape[1]), value), x.dtype), axis=0)


def where_true(mask: Value) -> Value:
    return flat(op.NonZero(mask))


def count_true(mask: Value) -> Value:
    """(1,)."""
    return op.ReduceSum(int64(flat(mask)))


def sort(keys: Value) -> tuple[Value, Value]:
    """Keys in ascending order, and where each came from. Equal ones keep their order."""
    return op.TopK(keys, length(keys), largest=0)


def run_starts(keys: Value) -> Value:
    """Whether each of some sorted keys, all 0 or more, differs from the one before."""
    return keys > without_last(op.Concat(constant([-1]), keys, axis=0))


def forbid(flaws: Value, message: str) -> Value:
    """(1,) 0, to add to a result; but a run fails if any flaw is true. The runtime's error quotes the node's name."""
    zero = op.Gather([0], count_true(flaws))
    zero.producer().name = message
    return zero


def opaque(layout: Any = None) -> Value:
    """What stands for an index or a schedule. Later operators find the layout in its `meta`, so no node reads it."""
    value = constant([], INT32)
    value.meta["layout"] = layout
    return value


def scan(
    body: Callable[..., Value], dtype: ir.DataType, *sequences: tuple[Value, ir.DataType], state: Value = None
) -> Value:
    """A loop over the first axis of some sequences, which may not be empty.

    `body(node, *items)` makes its nodes by `node(name, inputs, attributes)`, and may read values from outside. Its
    results, of `dtype`, are stacked. With a `state`, that comes before the items, and each result replaces it.
    """
    tape, inputs = ir.tape.Tape(), [*[(state, dtype)] * (state is not None), *sequences]
    items = [ir.Value(type=ir.TensorType(kind)) for _, kind in inputs]
    result = body(tape.op, *items)
    result.type = ir.TensorType(dtype)
    graph = ir.Graph(items, [result], nodes=tape.nodes, name="step")
    return op.Scan(*[value for value, _ in inputs], body=graph, num_scan_inputs=len(sequences))


def outer(combine: Callable[[Value, Value], Value], parts: Sequence[Value], sizes: Sequence[int]) -> Value:
    """(Π sizes, M): each choice of one row from every (size, M) part, combined. The last part's rows go fastest."""
    result, count = parts[0], sizes[0]
    for part, size in zip(parts[1:], sizes[1:]):
        count *= size
        result = op.Reshape(combine(op.Unsqueeze(result, [1]), part), [count, -1])
    return result
