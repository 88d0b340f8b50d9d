"""What the many copies of PointNet++'s operators share, for any framework. Layouts are those of `neighbors.items`."""

import math

import numpy as np

from voxloom.frameworks import Op, Spec
from voxloom.neighbors.arguments import check_pairs
from voxloom.neighbors.search import ball_query
from voxloom.neighbors.tree import L2, LINF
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
