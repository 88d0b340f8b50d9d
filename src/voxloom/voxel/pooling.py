"""Voxel pooling."""

import math
from dataclasses import dataclass
from typing import Any

from voxloom.frameworks import Array, Framework, Op, Spec, array_tree
from voxloom.frameworks.base import FLOAT_TYPES, HALF_TYPES, compute_dtype
from voxloom.frameworks.checks import as_floats, check_choice
from voxloom.primitives import gather, reduction, segment_max
from voxloom.primitives.adjacency import output_rows
from voxloom.runtime.dispatch import KERNELS, Buffer, Kernel
from voxloom.voxel.grid import Grid
from voxloom.voxel.grouping import Groups, check_cloud, group_points, group_specs, sort_into_voxels

REDUCTIONS = ("mean", "sum", "max", "min", "nearest", "majority")
POSITIONS = ("mean", "center", "nearest")


@array_tree()
@dataclass(frozen=True, eq=False)
class Pooled:
    """The M occupied voxels, sorted by (batch, x, y, z).

    Attributes:
        points: (M, 3): a position for each voxel, in the type of the input points.
        features: (M, C) or (M,), or None if none were given.
        coords: (M, 3) int32 voxel indices.
        batch: (M,) int32: each voxel's cloud, or None if no batch was given.
        counts: (M,) int32: the number of points in each voxel.
        inverse: (N,) int64: each point's voxel, or -1 for a point that is not finite.
    """

    points: Array
    features: Array
    coords: Array
    batch: Array
    counts: Array
    inverse: Array


def voxel_pool(
    points: Array,
    features: Array,
    voxel_size: Any,
    *,
    batch: Array = None,
    reduce: str = "mean",
    position: str = "mean",
    origin: Any = 0,
) -> Pooled:
    """Merge the points that share a voxel, and their features.

    A point lies in voxel floor((point - origin) / voxel_size), worked out in the type of `points`
    (float32 for half types). Points with a NaN or an infinity are skipped. Gradients reach
    `features` and, unless `position` is "center", `points`.

    Args:
        points: (N, 3) floats.
        features: (N, C) or (N,) floats or integers, or None to thin the cloud only.
        voxel_size: A voxel's edge, in the units of `points`: one number, or one per axis.
        batch: (N,) integers from 0 that name each point's cloud, in any order. Clouds never merge.
        reduce: How features merge, channel by channel: "mean", "sum", "max", "min", "majority" (the
            commonest value; of several, the smallest), or "nearest" (the whole row of the point
            nearest to the voxel's centre). Among equal points, the lowest row is taken and gets the
            gradient. Features keep their type, except that integers have an int64 sum and a
            floating-point mean.
        position: Where a voxel's point lies: at the "mean" of its points, at its "center", or at
            the point "nearest" to that.
        origin: The low corner of voxel (0, 0, 0): one number, or one per axis.

    Raises:
        ValueError: If a point lies 2**31 voxels or more from the origin, or the points' type cannot
            hold `voxel_size` or `origin`.

    Examples:
        >>> import numpy as np
        >>> import voxloom as vl
        >>> points = np.array([[0.1, 0, 0], [0.3, 0, 0], [-0.2, 0, 0]])
        >>> pooled = vl.voxel_pool(points, np.array([[1.0], [3.0], [7.0]]), 0.5)
        >>> pooled.features.tolist(), pooled.coords[:, 0].tolist(), pooled.inverse.tolist()
        ([[7.0], [2.0]], [-1, 0], [1, 1, 0])
    """
    caller = "voxel_pool"
    framework = check_cloud(caller, points, features, batch)
    check_choice(caller, "reduce", reduce, REDUCTIONS)
    check_choice(caller, "position", position, POSITIONS)
    size, origin = as_floats(caller, "voxel_size", voxel_size, positive=True), as_floats(caller, "origin", origin)
    dtype = framework.dtype(points)
    plain_means = position == "mean" and dtype not in HALF_TYPES
    plain_features = features is None or (
        reduce == "mean" and framework.dtype(features) in FLOAT_TYPES and len(features.shape) == 2
    )
    if plain_means and plain_features and not framework.tracks(points, features):  # the commonest call, as one operator
        positions, merged, coords, clouds, counts, inverse = _mean(points, features, batch, size=size, origin=origin)
        features, clouds = None if features is None else merged, None if batch is None else clouds
        return Pooled(positions, features, coords, clouds, counts, inverse)
    grid, find_nearest = Grid(size, origin), reduce == "nearest"
    means = plain_means and not find_nearest and not framework.tracks(points)
    groups = group_points(caller, framework, points, batch, grid, means=means)
    positions, centres, nearest = groups.means, None, None
    if position != "mean" or find_nearest:
        centres = grid.centres(framework, groups.coords, compute_dtype(dtype))
    if not means:
        positions, nearest = voxel_positions(framework, points, centres, groups, position, find_nearest)
    if features is not None:
        features = reduce_groups(framework, features, groups, reduce, nearest)
    clouds = None if batch is None else groups.batch
    return Pooled(positions, features, groups.coords, clouds, groups.counts, groups.inverse)


def _mean_forward(
    points: Buffer, features: Buffer, batch: Buffer, *, size: tuple[float, ...], origin: tuple[float, ...]
) -> tuple[Buffer, ...]:
    splits, order, inverse, coords, clouds, counts, means = sort_into_voxels(
        points,
        batch,
        caller="voxel_pool",
        grid=Grid(size, origin),
        means=True,
        detail="inverse" if features is None else "members",
    )
    merged = means[:0] if features is None else _spmm_kernel(features, None, splits, order, None, counts, None)[0]
    return means, merged, coords, clouds, counts, inverse


def _mean_shapes(
    points: Spec, features: Spec | None, batch: Spec | None, *, size: tuple[float, ...], origin: tuple[float, ...]
) -> tuple[Spec, Spec, Spec, Spec, Spec, Spec]:
    _, _, inverse, coords, clouds, counts, means = group_specs(points, means=True)
    merged = Spec((0, 3), points.dtype) if features is None else Spec((None, features.shape[1]), features.dtype)
    return means, merged, coords, clouds, counts, inverse


def voxel_positions(
    framework: Framework, points: Array, centres: Array, groups: Groups, position: str, find_nearest: bool
) -> tuple[Array, Array]:
    """Return each voxel's position and, if that or `find_nearest` needs it, the row nearest to its centre."""
    nearest = None
    if find_nearest or position == "nearest":
        (nearest,) = _nearest_to_center(framework.widened(points), centres, *groups.members[:2], groups.inverse)
    if position == "center":
        return framework.astype(centres, framework.dtype(points)), nearest
    return reduce_groups(framework, points, groups, position, nearest), nearest


def reduce_groups(framework: Framework, x: Array, groups: Groups, reduce: str, nearest: Array = None) -> Array:
    """Merge the rows of `x` that share a voxel. For "nearest", that array names the row to take."""
    if len(x.shape) == 1:
        return reduce_groups(framework, x[:, None], groups, reduce, nearest)[:, 0]
    if reduce in reduction.REDUCTIONS:
        return reduction.reduce_rows(x, groups.adjacency(framework, x), reduce, groups.counts)
    dtype = framework.dtype(x)
    x = framework.astype(x, reduction.WIDER.get(dtype, dtype))
    return framework.astype(gather(x, nearest) if reduce == "nearest" else _majority(framework, x, groups), dtype)


def _majority(framework: Framework, x: Array, groups: Groups) -> Array:
    (commonest,) = _segment_mode(x, *groups.members[:2], groups.inverse)
    if framework.dtype(x) not in FLOAT_TYPES or not framework.tracks(x):
        return commonest
    # The same values again, as a maximum over the rows that hold them, which routes the gradient.
    wanted = gather(commonest, framework.astype(groups.inverse, "int32"))
    return segment_max(framework.where((x < wanted) | (x > wanted), -math.inf, x), groups.adjacency(framework, x))


def _nearest_shapes(points: Spec, centres: Spec, splits: Spec, order: Spec, inverse: Spec) -> tuple[Spec]:
    return (Spec(centres.shape[:1], "int32"),)


def _mode_shapes(x: Spec, splits: Spec, order: Spec, inverse: Spec) -> tuple[Spec]:
    return (Spec((output_rows(splits, order), x.shape[1]), x.dtype),)


_spmm_kernel = KERNELS["spmm"]

# (points, features, batch, *, size, origin) -> the fields of Pooled. Without features, theirs has no rows.
_mean = Op("voxel_mean", _mean_forward, _mean_shapes)

# (points, centres, splits, order, inverse) -> (rows,): the lowest row of those nearest to each centre, in int32.
_nearest_to_center = Op("nearest_to_center", Kernel("nearest_to_center", "voxloom.voxel.{}.selection"), _nearest_shapes)

# (x, splits, order, inverse) -> (values,): per voxel and channel, the least of the commonest values. A NaN wins.
_segment_mode = Op("segment_mode", Kernel("segment_mode", "voxloom.voxel.{}.selection"), _mode_shapes)
