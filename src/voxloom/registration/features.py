"""Descriptors of the shape around a point, which no rigid motion changes, and the matching of them."""

import math
from typing import Any

from voxloom.frameworks import Array, common_framework, framework_of
from voxloom.frameworks.base import FLOAT_TYPES, compute_dtype
from voxloom.frameworks.checks import MAX_ROWS, as_integer, check_array, check_same_rows
from voxloom.neighbors import PointIndex
from voxloom.neighbors.search import list_owners, within
from voxloom.neighbors.tree import L2
from voxloom.primitives import CSR, Adjacency, spmm
from voxloom.registration.options import as_length
from voxloom.registration.pyramid import Pyramid
from voxloom.registration.surface import finite_rows
from voxloom.runtime.buffers import cast, namespace
from voxloom.runtime.dispatch import Buffer, Kernel

# spfh(points (N, 3), normals, neighbors (E,) int64, splits (N + 1,) int64) -> (N, 33), in the points' type
# Rusu's simplified histograms, in percent, of each point against all of its list but the first, which is itself.
_spfh = Kernel("spfh", "voxloom.registration.{}.features")

# shell_histograms(points (N, 3), normals, others (M, 3), other_normals, neighbors (E,) int64, splits, *, radius)
#     -> float32 (N, 3 * 16), as `describe` explains
_shell_histograms = Kernel("shell_histograms", "voxloom.registration.{}.features")

# nearest_features(queries (N, C), features (M, C)) -> (int64 (N,), (N,)), for finite floats of one type and M > 0
# The lowest of the rows that are nearest to each query, and the squared distance.
_nearest_features = Kernel("nearest_features", "voxloom.registration.{}.consensus")

SUPPORT = 10
"""The radius that `describe` takes in, in voxels."""

BINS = (7, 4, 5)
"""A shell's bins for the elevation of a neighbour, for the slant of its normal, and for the angle between normals."""

ANGLE_BORDERS = tuple(math.cos((2 * border + 1) * math.pi / 11) for border in range(5))
"""The cosines at which FPFH's angle passes from one bin to the next, going either way from the middle one."""

_BLOCK = 2**15  # points whose lists are held at once


def fpfh(points: Array, normals: Array, radius: float, *, max_neighbors: int | None = 100) -> Array:
    """Describe the shape around each point by its Fast Point Feature Histogram (Rusu et al., 2009).

    The values are Open3D's: three histograms of 11 bins, each of which adds up to 200. They depend on the signs of the
    normals, so turn those of two clouds the same way, such as towards their sensors. There is no gradient.

    Args:
        points: (N, 3) float. Thin them first, to about a fifth of the radius.
        normals: (N, 3) float, of unit length.
        radius: How far a point's neighbours may lie. It may be inf, given `max_neighbors`.
        max_neighbors: Use only so many of the nearest, the point itself included. None uses all.

    Returns:
        (N, 33), float64 if the points are, else float32. A point without neighbours gets zeros, and so does one
        whose position or normal is not finite.

    Examples:
        >>> import numpy as np
        >>> import voxloom as vl
        >>> floor = np.array([[0.0, 0, 0], [1, 0, 0], [0, 1, 0]])
        >>> vl.registration.fpfh(floor, np.tile([0.0, 0, 1], (3, 1)), 2)[0, 5::11].tolist()
        [200.0, 200.0, 200.0]
    """
    caller = "fpfh"
    framework = common_framework(caller, points=points, normals=normals)
    for name, array in (("points", points), ("normals", normals)):
        check_array(caller, name, framework, array, ("N", 3), FLOAT_TYPES)
    check_same_rows(caller, "normals", normals, "points", points)
    radius = as_length(caller, "radius", radius, infinite=max_neighbors is not None)
    most = MAX_ROWS if max_neighbors is None else as_integer(caller, "max_neighbors", max_neighbors, 1, MAX_ROWS)
    dtype = compute_dtype(framework.dtype(points))
    positions, directions = (framework.to_buffer(framework.astype(array, dtype)) for array in (points, normals))
    arrays = namespace(positions)
    positions = arrays.where(finite_rows(directions)[:, None], positions, math.nan)

    found = PointIndex(positions).radius(positions, radius, max_neighbors=most)
    (simple,) = _spfh(positions, directions, found.indices, found.splits)
    # Neighbours count by the inverse square of their distance. Only ratios matter, so the furthest sets the unit.
    furthest = found.distances[found.splits[1:][list_owners(found.splits, len(found.indices))] - 1]
    weights = (furthest / arrays.where(found.distances > 0, found.distances, math.inf)) ** 2
    around = spmm(simple, weights, Adjacency(CSR(cast(found.splits, "int32"), cast(found.indices, "int32")), simple))
    totals = around[:, :11].sum(1)[:, None]
    return framework.from_buffer(simple + around * (100 / arrays.where(totals > 0, totals, 1)), points)


def describe(cloud: Pyramid, size: float) -> Buffer:
    """Return the descriptor of each point of a level, and keep it for the next call.

    FPFH needs normals that face one way, and a cloud in an unknown frame has no viewpoint to turn them to. So here
    a point's normal is turned to the side where its neighbours lie, and theirs count without a sign. The angles of each
    pair go into soft bins, in three shells. The roots of the shares make Euclidean distance Hellinger's.
    """
    surface = cloud.at(size)
    if surface.descriptors is None:
        # The breadth of the support matters more than its detail, so a quarter of the points stand for it.
        coarse = cloud.at(2 * size)
        parts: list[Buffer] = []
        normals = surface.normals[surface.nearest(coarse.points)[:, 0]]
        options: dict[str, Any] = {"max_neighbors": MAX_ROWS, "metric": L2, "ordered": False}
        for first in range(0, len(surface), _BLOCK):
            points, facing = surface.points[first : first + _BLOCK], surface.normals[first : first + _BLOCK]
            lists = within(
                points, coarse.points, None, None, None, *coarse.tree, limit=(SUPPORT * size) ** 2, **options
            )
            parts += _shell_histograms(points, facing, coarse.points, normals, *lists[1:], radius=SUPPORT * size)
        surface.descriptors = framework_of(surface.points).concat(parts, 0)
    return surface.descriptors


def nearest_features(queries: Buffer, features: Buffer) -> Buffer:
    """(N,) int64: the row of `features` (M, C) that is nearest to each of `queries` (N, C). M must be positive."""
    return _nearest_features(queries, features)[0]
