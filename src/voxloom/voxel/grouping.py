"""The planner: which points share a voxel?"""

from typing import Any, Literal, NamedTuple

from voxloom.frameworks import Array, Framework, Op, Spec, common_framework
from voxloom.frameworks.checks import check_array, check_matrix, check_same_rows
from voxloom.primitives.adjacency import CSR, Adjacency
from voxloom.primitives.reduction import FEATURE_TYPES
from voxloom.runtime.dispatch import Buffer, Kernel
from voxloom.voxel.grid import Grid

Detail = Literal["members", "inverse", "voxels"]
"""How much a caller wants. With means on a grid that has only a size and an origin, it may do without the members, or
the inverse too. A kernel may then leave those empty."""


class Groups(NamedTuple):
    """N points sorted into M voxels. Integers are int32, except in `inverse`.

    Attributes:
        members: Each voxel's points, in ascending order. The skipped points follow the last split.
        inverse: (N,) int64: each point's voxel, or -1.
        coords: (M, D), sorted within each cloud.
        batch: (M,), ascending.
        counts: (M,).
        means: (M, 3): each voxel's mean point, without a gradient; or no rows, unless it was asked for.
    """

    members: CSR
    inverse: Array
    coords: Array
    batch: Array
    counts: Array
    means: Array

    @classmethod
    def of(cls, splits: Array, order: Array, *rest: Array) -> "Groups":
        """From the results of `sort_into_voxels`."""
        return cls(CSR(splits, order), *rest)

    def adjacency(self, framework: Framework, x: Array) -> Adjacency:
        """The plan that takes the rows of `x` to their voxels."""
        backward = CSR(None, framework.astype(self.inverse, "int32")[:, None]) if framework.tracks(x) else None
        return Adjacency(self.members, self.inverse, backward)


GroupSpecs = tuple[Spec, Spec, Spec, Spec, Spec, Spec, Spec]


def check_cloud(caller: str, points: Array, features: Array, batch: Array) -> Framework:
    """Check the arrays that describe a cloud, and return their framework."""
    framework = common_framework(caller, points=points, features=features, batch=batch)
    check_matrix(caller, framework, "points", points, 3, batch=batch)
    if features is not None:
        check_array(caller, "features", framework, features, ("N", "C")[: len(features.shape) or 2], FEATURE_TYPES)
        check_same_rows(caller, "features", features, "points", points)
    return framework


def group_points(
    caller: str, framework: Framework, points: Array, batch: Array, grid: Grid, *, means: bool = False
) -> Groups:
    """Sort points into the cells of a grid. Those that are not finite, or lie outside it, are skipped."""
    return Groups.of(*_group(framework.widened(points), batch, caller=caller, means=means, **grid._asdict()))


def group_specs(points: Spec, means: bool) -> GroupSpecs:
    """The results of `sort_into_voxels`, for a shape rule."""
    (rows, axes), vector = points.shape, Spec((None,), "int32")
    coords, positions = Spec((None, axes), "int32"), Spec((None if means else 0, 3), points.dtype)
    return vector, Spec((rows,), "int32"), Spec((rows,), "int64"), coords, vector, vector, positions


def _group_forward(points: Buffer, batch: Buffer, *, caller: str, means: bool, **grid: Any) -> tuple[Buffer, ...]:
    return sort_into_voxels(points, batch, caller=caller, grid=Grid(**grid), means=means)


def _group_shapes(
    points: Spec,
    batch: Spec | None,
    *,
    caller: str,
    means: bool,
    size: tuple[float, ...],
    origin: tuple[float, ...],
    shape: tuple[int, ...] | None,
    upper: tuple[float, ...] | None,
    reciprocal: bool,
    reverse_axes: bool,
) -> GroupSpecs:
    return group_specs(points, means)


# (points, batch, *, caller, grid, means, detail="members") -> (splits, order, inverse, coords, batch, counts, means),
# as in Groups. `points` is float32 or float64, and has three columns if `means` is set. Raises as `check_extent` does.
sort_into_voxels = Kernel("sort_into_voxels", "voxloom.voxel.{}.grouping")
_group = Op("group_points", _group_forward, _group_shapes)
