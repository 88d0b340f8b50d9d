"""The planner: which points share a voxel?"""

from typing import Any, NamedTuple

from voxloom.frameworks import Array, Framework, Op, Spec, common_framework
from voxloom.frameworks.base import FLOAT_TYPES, HALF_TYPES, INTEGER_TYPES
from voxloom.frameworks.checks import check_array, check_same_rows
from voxloom.primitives.adjacency import CSR, Adjacency
from voxloom.runtime.dispatch import Buffer, Kernel
from voxloom.voxel.grid import Grid

FEATURE_TYPES = (*FLOAT_TYPES, *(dtype for dtype in INTEGER_TYPES if dtype != "uint64"))


class Groups(NamedTuple):
    """N points sorted into M voxels. Integers are int32, except in `inverse`.

    Attributes:
        splits: (M + 1,): voxel i holds the points `order[splits[i]:splits[i + 1]]`, in ascending order.
        order: (N,), with the skipped points last.
        inverse: (N,) int64: each point's voxel, or -1.
        coords: (M, D), sorted within each cloud.
        batch: (M,), ascending.
        counts: (M,).
        means: (M, 3): each voxel's mean point, without a gradient, if it was asked for.
    """

    splits: Array
    order: Array
    inverse: Array
    coords: Array
    batch: Array
    counts: Array
    means: Array = None

    def edges(self, framework: Framework, x: Array) -> Adjacency:
        """The plan that takes the rows of `x` to their voxels."""
        backward = CSR(None, framework.astype(self.inverse, "int32")[:, None]) if framework.tracks(x) else None
        return Adjacency(CSR(self.splits, self.order), self.inverse, backward)


def check_cloud(caller: str, points: Array, features: Array, batch: Array, axes: int = 3) -> Framework:
    """Check the arrays that describe a cloud, and return their framework."""
    framework = common_framework(caller, points=points, features=features, batch=batch)
    check_array(caller, "points", framework, points, ("N", axes), FLOAT_TYPES)
    if features is not None:
        check_array(caller, "features", framework, features, ("N", "C"), FEATURE_TYPES)
        check_same_rows(caller, "features", features, "points", points)
    if batch is not None:
        check_array(caller, "batch", framework, batch, ("N",), INTEGER_TYPES)
        check_same_rows(caller, "batch", batch, "points", points)
    return framework


def widened(framework: Framework, array: Array) -> Array:
    """The array in float32, if it is of a half type."""
    return framework.astype(array, "float32") if framework.dtype(array) in HALF_TYPES else array


def group_points(
    caller: str, framework: Framework, points: Array, batch: Array, grid: Grid, *, means: bool = False
) -> Groups:
    """Sort points into the cells of a grid. Those that are not finite, or lie outside it, are skipped."""
    return Groups(*_group(widened(framework, points), batch, caller=caller, grid=tuple(grid), means=means))


def _group_forward(points: Buffer, batch: Buffer, *, grid: tuple[Any, ...], **options: Any) -> tuple[Buffer, ...]:
    return sort_into_voxels(points, batch, grid=Grid(*grid), **options)


def group_shapes(points: Spec, *_: Spec | None, means: bool = False, **options: Any) -> tuple[Spec, ...]:
    """The shape rule of an operator that returns the fields of `Groups`."""
    (rows, axes), vector = points.shape, Spec((None,), "int32")
    specs = vector, Spec((rows,), "int32"), Spec((rows,), "int64"), Spec((None, axes), "int32"), vector, vector
    return (*specs, Spec((None, 3), points.dtype)) if means else specs


# (points, batch, *, caller, grid, means) -> the fields of Groups, the last only with `means` (D is then 3). `points` is
# float32 or float64. Raises as `check_extent` does.
sort_into_voxels = Kernel("sort_into_voxels", "voxloom.voxel.{}.grouping")

_group = Op("group_points", _group_forward, group_shapes)
