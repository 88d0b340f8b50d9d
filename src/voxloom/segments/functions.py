"""The public functions."""

import math
from collections.abc import Callable, Sequence

from voxloom.frameworks import Array, common_framework, framework_of
from voxloom.frameworks.base import FLOAT_TYPES, INTEGER_TYPES
from voxloom.frameworks.checks import MAX_ROWS, as_integer, check_array, check_choice, check_same_rows
from voxloom.primitives.reduction import FEATURE_TYPES, REDUCTIONS
from voxloom.segments.grouping import Segments, group_rows
from voxloom.segments.softmax import softmax


def segment_reduce(features: Array, index: Array, count: int | None = None, *, reduce: str = "sum") -> Array:
    """Merge the rows that share an index, channel by channel.

    Args:
        features: (N, C) floats or integers. (N,) and (N, ...) serve too.
        index: (N,) integers, in any order: each row's segment, or -1 to skip the row.
        count: The number of segments. By default, the highest index plus one.
        reduce: "sum", "mean", "max" or "min". The gradient of an extreme goes to the lowest row that has it.

    Returns:
        (count, C). An empty segment gives 0. Features keep their type, except that integers have an int64 sum and a
        floating-point mean.

    >>> import numpy as np, voxloom as vl
    >>> vl.segment_reduce(np.array([1.0, 2, 3]), np.array([2, 0, 2]), 4, reduce="max").tolist()
    [2.0, 0.0, 3.0, 0.0]
    """
    check_choice("segment_reduce", "reduce", reduce, REDUCTIONS)
    segments = _plan("segment_reduce", features, index, count, FEATURE_TYPES)
    return _on_rows(lambda x: segments.reduce(x, reduce), features)


def segment_softmax(features: Array, index: Array, count: int | None = None) -> Array:
    """Take the softmax over the rows that share an index, channel by channel.

    Args:
        features: (N, C) floats. (N,) and (N, ...) serve too.
        index: (N,) integers, in any order: each row's segment, or -1 to skip the row.
        count: The number of segments. By default, the highest index plus one.

    Returns:
        Weights of the same shape and type, which sum to 1 in each segment. They are 0 in a skipped row, and wherever
        the feature is -inf, even if that leaves a segment with no weight at all.

    >>> import numpy as np, voxloom as vl
    >>> vl.segment_softmax(np.array([3.0, 9, 3, 7]), np.array([0, 1, 0, -1])).tolist()
    [0.5, 1.0, 0.5, 0.0]
    """
    segments = _plan("segment_softmax", features, index, count, FLOAT_TYPES)
    return _on_rows(lambda x: softmax(x, segments), features)


def _plan(caller: str, features: Array, index: Array, count: int | None, dtypes: Sequence[str]) -> Segments:
    framework = common_framework(caller, features=features, index=index)
    channels = ["C"] * (len(getattr(features, "shape", ())) - 1)
    check_array(caller, "features", framework, features, ("N", *channels), dtypes)
    check_array(caller, "index", framework, index, ("N",), INTEGER_TYPES)
    check_same_rows(caller, "index", index, "features", features)
    symbolic = framework.is_exporting() and type(count) is not int
    if count is not None and not symbolic:
        count = as_integer(caller, "count", count, 0, MAX_ROWS)
    return group_rows(caller, index, count)


def _on_rows(function: Callable[[Array], Array], features: Array) -> Array:
    """Apply a function of (N, C) arrays to one with any number of axes."""
    if len(features.shape) == 2:
        return function(features)
    framework, rest = framework_of(features), tuple(features.shape[1:])
    y = function(framework.reshape(features, (framework.rows(features), math.prod(rest))))
    return framework.reshape(y, (framework.rows(y), *rest))
