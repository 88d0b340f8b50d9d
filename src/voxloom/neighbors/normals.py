"""Surface normals.

A normal is the eigenvector of the neighbours' covariance with the least eigenvalue. That is the dominant one of the
covariance's adjugate, which the kernels square until one direction is left: no trigonometry, and no special cases.
"""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxloom.frameworks import Array, Framework, Op, Spec, common_framework
from voxloom.frameworks.base import FLOAT_TYPES, INTEGER_TYPES
from voxloom.frameworks.checks import MAX_ROWS, as_integer, check_array, check_matrix, check_same_rows
from voxloom.frameworks.lookup import find_framework
from voxloom.neighbors.arguments import as_length, squared_limit
from voxloom.neighbors.tree import plan_tree
from voxloom.runtime.dispatch import Buffer, Kernel

RIDGE = 1e-10
"""Added to a covariance of trace 1. It turns no eigenvector, and gives a line or a lone point an adjugate."""

SQUARINGS = 16
"""Enough to tell apart eigenvalues that differ by 0.03%."""

# (points, viewpoints, *tree, k, limit) -> (normals,). `viewpoints` is None, (1, 3) or (N, 3); `limit` is squared.
fit_normals = Kernel("fit_normals", "voxloom.neighbors.{}.normals")


def _fit(points: Buffer, *others: Buffer, k: int, max_distance: float) -> tuple[Buffer, ...]:
    return fit_normals(points, *others, k=k, limit=squared_limit(max_distance, points.itemsize))


def _fit_shapes(
    points: Spec, viewpoints: Spec | None, leaves: Spec, boxes: Spec, clouds: Spec, *, k: int, max_distance: float
) -> tuple[Spec]:
    return (points,)


_fit_normals = Op("fit_normals", _fit, _fit_shapes)


def estimate_normals(
    points: Array,
    *,
    k: int = 20,
    max_distance: float = math.inf,
    batch: Array = None,
    viewpoint: Array | Sequence[float] | None = None,
) -> Array:
    """Estimate each point's unit normal, from the plane that best fits its nearest points.

    Args:
        points: (N, 3) float.
        k: How many points to fit, the point itself included.
        max_distance: Points beyond it are left out of the fit.
        batch: (N,) integer labels, in any order. A fit then uses only points with the same label.
        viewpoint: Three numbers, or an (N, 3) array with a position for each point. Normals are turned to face it.
            Without one, a normal's largest component is positive.

    Returns:
        (N, 3), in the points' type and without gradient. Where the neighbours span no plane, the normal is still a
        unit vector, at right angles to their line if they have one. A point that is not finite gets NaN.

    >>> import numpy as np, voxloom as vl
    >>> floor = np.array([[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0]])
    >>> vl.estimate_normals(floor, viewpoint=(0, 0, -2))[:, 2].tolist()
    [-1.0, -1.0, -1.0, -1.0]
    """
    caller = "estimate_normals"
    framework = common_framework(caller, points=points, batch=batch)
    check_matrix(caller, framework, "points", points, 3, batch=batch)
    k, dtype = as_integer(caller, "k", k, 1, MAX_ROWS), framework.dtype(points)
    max_distance = as_length(caller, "max_distance", max_distance)
    points = framework.widened(points)
    viewpoints = None if viewpoint is None else _viewpoints(caller, framework, viewpoint, points)
    (normals,) = _fit_normals(points, viewpoints, *plan_tree(points, batch), k=k, max_distance=max_distance)
    return framework.astype(normals, dtype)


def _viewpoints(caller: str, framework: Framework, viewpoint: Any, points: Array) -> Array:
    if find_framework(viewpoint) is None or (isinstance(viewpoint, np.ndarray) and viewpoint.ndim < 2):
        position = list(viewpoint) if isinstance(viewpoint, Sequence) or getattr(viewpoint, "ndim", 0) > 0 else []
        dtype = framework.dtype(points)
        largest = float(np.finfo(dtype).max)
        if len(position) != 3 or not all(isinstance(x, numbers.Real) and math.fabs(x) <= largest for x in position):
            raise ValueError(
                f"{caller}: viewpoint is {viewpoint!r}. Pass three numbers that are finite in {dtype}, "
                "or an (N, 3) array."
            )
        viewpoint = framework.from_buffer(np.array(position, dtype), points)
    common_framework(caller, points=points, viewpoint=viewpoint)
    single = len(viewpoint.shape) == 1
    check_array(caller, "viewpoint", framework, viewpoint, (3,) if single else ("N", 3), FLOAT_TYPES + INTEGER_TYPES)
    if not single:
        check_same_rows(caller, "viewpoint", viewpoint, "points", points)
    return framework.astype(framework.reshape(viewpoint, (-1, 3)), framework.dtype(points))
