"""Carries features from one set of points to another."""

import math

from voxloom.frameworks import Array, Op, Spec, common_framework
from voxloom.frameworks.base import FLOAT_TYPES, INTEGER_TYPES, compute_dtype
from voxloom.frameworks.checks import (
    MAX_ROWS,
    as_integer,
    check_array,
    check_both_batched,
    check_matrix,
    check_same_rows,
)
from voxloom.neighbors.arguments import as_length
from voxloom.neighbors.search import find_nearest
from voxloom.neighbors.tree import NO_TREE
from voxloom.primitives import Adjacency, spmm
from voxloom.primitives.adjacency import CSR, edge_count
from voxloom.runtime.dispatch import Kernel


def _weight_shapes(squared: Spec, indices: Spec, *, power: float, dtype: str) -> tuple[Spec, Spec]:
    return Spec((edge_count(indices),), dtype), Spec(indices.shape, "int32")


# (squared, indices, power, dtype) -> (weights (Q * k,), columns (Q, k) int32), from the results of `nearest`.
# Weights go as (least distance / distance)**power, so none overflows. A column is -1 where its weight is 0.
_weights = Op(
    "inverse_distance_weights", Kernel("inverse_distance_weights", "voxloom.neighbors.{}.weights"), _weight_shapes
)


def interpolate(
    points: Array,
    features: Array,
    queries: Array,
    *,
    k: int = 3,
    power: float = 1,
    batch: Array = None,
    query_batch: Array = None,
) -> Array:
    """Average the features of each query's nearest points, weighted by 1 / distance**power.

    Args:
        points: (N, 3) float.
        features: (N, C) or (N,) floats. With k = 1 they may be integers, such as labels, which are copied.
        queries: (Q, 3) float.
        k: How many points to average, where there are that many.
        power: At least 0, which weighs the k points alike.
        batch: (N,) integer labels, in any order. A query then draws only on points with its own label.
        query_batch: (Q,) labels, if and only if there is a `batch`.

    Returns:
        (Q, C) or (Q,), in the features' type. A query that lies on a point takes that point's features, and one with
        no neighbour gets 0. Gradients reach the features only.

    >>> import numpy as np, voxloom as vl
    >>> points, features = np.array([[0.0, 0, 0], [3, 0, 0]]), np.array([[10.0], [40.0]])
    >>> vl.interpolate(points, features, np.array([[0.0, 0, 0], [1, 0, 0]])).tolist()
    [[10.0], [20.0]]
    """
    caller = "interpolate"
    framework = common_framework(
        caller, points=points, features=features, queries=queries, batch=batch, query_batch=query_batch
    )
    check_matrix(caller, framework, "points", points, 3, batch=batch)
    check_matrix(caller, framework, "queries", queries, 3, query_batch=query_batch)
    check_both_batched(caller, batch, "queries", query_batch)
    layout = ("N", "C")[: len(getattr(features, "shape", ())) or 2]
    check_array(caller, "features", framework, features, layout, FLOAT_TYPES + INTEGER_TYPES)
    check_same_rows(caller, "features", features, "points", points)
    k, power = as_integer(caller, "k", k, 1, MAX_ROWS), as_length(caller, "power", power)
    dtype, real = framework.dtype(features), compute_dtype(framework.dtype(points))
    if dtype in INTEGER_TYPES and k > 1:
        raise TypeError(
            f"{caller}: features has type {dtype}, and k is {k}. Pass k=1 to copy the nearest point's labels, or "
            "convert them to floats to average them."
        )
    arrays = framework.astype(queries, real), framework.astype(points, real), query_batch, batch, *NO_TREE
    found = find_nearest(*arrays, k=k, max_distance=math.inf, root=False, may_move=False)
    weights, columns = _weights(*found, power=power, dtype=compute_dtype(dtype))
    x = features[:, None] if len(layout) == 1 else features
    if dtype in INTEGER_TYPES:
        x, weights = x if dtype == "int32" else framework.astype(x, "int64"), None
    y = framework.astype(spmm(x, weights, Adjacency(CSR(None, columns), x)), dtype)
    return y[:, 0] if len(layout) == 1 else y
