"""What the many copies of PointNet++'s operators share, for any framework. Layouts are those of `neighbors.items`."""

import math

import numpy as np

from voxloom.frameworks import Array, Op, Spec, common_framework
from voxloom.frameworks.base import FLOAT_TYPES, INTEGER_TYPES
from voxloom.frameworks.checks import MAX_ROWS, as_integer, check_array, check_same_rows
from voxloom.neighbors import items
from voxloom.neighbors.arguments import check_pairs
from voxloom.neighbors.search import ball_query
from voxloom.neighbors.tree import L2, LINF
from voxloom.runtime.buffers import full
from voxloom.runtime.dispatch import Buffer


def _ball_forward(
    queries: Buffer,
    points: Buffer,
    spans: Buffer,
    *,
    count: int,
    min_radius: float,
    max_radius: float,
    closed: bool = False,
    cube: bool = False,
) -> tuple[Buffer]:
    check_pairs(math.prod(queries.shape[:-1]) * count)
    with np.errstate(over="ignore"):
        low, high = np.array([min_radius, max_radius], f"f{points.itemsize}") ** (1 if cube else 2)
        high = high if closed else np.nextafter(high, type(high)(0))
    options = {"count": count, "low": float(low), "high": float(high), "absent": 0 if spans is None else -1}
    return ball_query(queries, points, spans, **options, metric=LINF if cube else L2)


def _ball_shapes(
    queries: Spec,
    points: Spec,
    spans: Spec | None,
    *,
    count: int,
    min_radius: float,
    max_radius: float,
    closed: bool = False,
    cube: bool = False,
) -> tuple[Spec]:
    return (Spec((*queries.shape[:-1], count), "int32"),)


# (queries (B, Q, 3), points (B, N, 3), None) -> (indices (B, Q, count),): the first points on the query, or from
# `min_radius` up to `max_radius`, which only a `closed` ball includes. They are padded with the first, and all 0 if
# there is none. Given `stack_spans`, the clouds are stacked instead, and an empty ball starts with -1.
first_in_balls = Op("pointnet2_ball_query", _ball_forward, _ball_shapes)


def _blank_forward(like: Buffer, *, size: int) -> tuple[Buffer]:
    return (full((len(like), 1, size), 0, like, "float32"),)


def _blank_shapes(like: Spec, *, size: int) -> tuple[Spec]:
    return (Spec((like.shape[0], 1, size), "float32"),)


_blank = Op("pointnet2_blank_features", _blank_forward, _blank_shapes, strided=(0,))


def weighted_scatter(caller: str, gradient: Array, indices: Array, weights: Array, size: int) -> Array:
    """Carry the (B, C, N) gradient of `items.weighted_gather` back to its (B, C, size) features."""
    framework = common_framework(caller, gradient=gradient, indices=indices)
    check_array(caller, "indices", framework, indices, ("B", "N", "k"), INTEGER_TYPES)
    check_array(caller, "the gradient", framework, gradient, ("B", "C", indices.shape[1] or "N"), FLOAT_TYPES)
    size = as_integer(caller, "the number of points", size, 0, MAX_ROWS // (gradient.shape[0] or 1))
    blank = framework.astype(_blank(gradient, size=size)[0], framework.dtype(gradient))
    columns, weights = items.item_edges(caller, blank, indices, weights)
    check_same_rows(caller, "the gradient", gradient, "indices", indices)
    by_point = framework.permute(gradient, (2, 0, 1)), framework.permute(indices, (1, 0, 2))
    check_same_rows(caller, "the gradient", by_point[0], "indices", by_point[1])
    backward = items.transposed(columns, framework.reshape(blank, (-1,)))
    rows = items.scatter_rows(framework.stop_gradient(gradient), weights, columns, backward)
    return framework.permute(framework.reshape(rows, (framework.rows(blank), size, rows.shape[1])), (0, 2, 1))
