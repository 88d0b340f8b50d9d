"""What the many copies of PointNet++'s operators share, for any framework. Layouts are those of `neighbors.items`."""

import math

import numpy as np

from voxloom.frameworks import Array, Op, Spec, common_framework
from voxloom.frameworks.base import FLOAT_TYPES, INTEGER_TYPES
from voxloom.frameworks.checks import MAX_ROWS, as_integer, check_array, check_same_rows
from voxloom.neighbors import items
from voxloom.neighbors.arguments import check_pairs
from voxloom.neighbors.search import ball_query
from voxloom.primitives import Adjacency, spmm
from voxloom.runtime.buffers import arange, full, namespace
from voxloom.runtime.dispatch import Buffer


def _ball_forward(
    queries: Buffer, points: Buffer, spans: Buffer, *, count: int, min_radius: float, max_radius: float
) -> tuple[Buffer]:
    shape, real = queries.shape[:-1], np.dtype(f"f{points.itemsize}").type
    check_pairs(math.prod(shape) * count)
    with np.errstate(over="ignore"):
        low, high = float(real(min_radius) ** 2), float(np.nextafter(real(max_radius) ** 2, real(0)))
    options = {"count": count, "low": low, "high": high, "absent": 0 if spans is None else -1}
    if spans is None:
        firsts = arange(math.prod(shape), points, "int64") // max(shape[1], 1) * points.shape[1]
        spans = namespace(points).stack([firsts, firsts + points.shape[1]], 1)
    return (ball_query(queries.reshape(-1, 3), points.reshape(-1, 3), spans, **options)[0].reshape(*shape, count),)


def _ball_shapes(
    queries: Spec, points: Spec, spans: Spec | None, *, count: int, min_radius: float, max_radius: float
) -> tuple[Spec]:
    return (Spec((*queries.shape[:-1], count), "int32"),)


# (queries (B, Q, 3), points (B, N, 3), None) -> (indices (B, Q, count),): the first points on the query, or from
# `min_radius` up to but excluding `max_radius`. They are padded with the first, and all 0 if there is none. Given the
# (Q, 2) rows of each query's item, the clouds are stacked instead, and an empty ball starts with -1.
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
    edges, weights = items.item_edges(caller, blank, indices, weights)
    rows = items.channels_last(framework.stop_gradient(gradient))
    check_same_rows(caller, "the gradient", rows, "indices", framework.reshape(indices, (-1, indices.shape[2])))
    scattered = spmm(rows, weights, Adjacency(edges.backward, rows))
    return items.channels_first(scattered, framework.permute(blank, (0, 2, 1)))
