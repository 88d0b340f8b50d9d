"""Hard voxelisation: into a fixed number of slots per voxel, as pillar and voxel detectors take it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from voxloom.frameworks import Array, Call, Framework, Op, Spec, array_tree
from voxloom.frameworks.checks import MAX_ROWS, as_floats, as_integer
from voxloom.primitives import gather
from voxloom.runtime.dispatch import Buffer, Kernel
from voxloom.voxel.grid import Grid, boxed_grid
from voxloom.voxel.grouping import check_cloud

MAX_POINTS = 2**20


@array_tree()
@dataclass(frozen=True, eq=False)
class Voxels:
    """M voxels of P slots each, sorted by (batch, x, y, z).

    Attributes:
        features: (M, P, C) or (M, P): the rows of each voxel's first points, then zeros.
        coords: (M, 3) int32 voxel indices.
        batch: (M,) int32: each voxel's cloud, or None if no batch was given.
        counts: (M,) int32: the slots in use, at most P.
        inverse: (N,) int64: each point's voxel, whether or not it found a slot there, or -1 if it has none.
    """

    features: Array
    coords: Array
    batch: Array
    counts: Array
    inverse: Array


def voxelize(
    points: Array,
    features: Array,
    voxel_size: Any,
    *,
    max_points: int,
    max_voxels: int | None = None,
    bounds: Any = None,
    batch: Array = None,
) -> Voxels:
    """Lay out the features of each voxel's points side by side, padded with zeros.

    Both caps keep what comes first in the input, so shuffle the rows for a random sample.
    Points with a NaN or an infinity are skipped. Gradients reach the rows that found a slot.

    Args:
        points: (N, 3) floats.
        features: (N, C) or (N,) floats or integers, or None for the points themselves.
        voxel_size: A voxel's edge, in the units of `points`: one number, or one per axis.
        max_points: P, the number of slots in a voxel.
        max_voxels: The most voxels to keep of each cloud.
        bounds: The low and high corners of a box, as (2, 3) numbers. The grid then starts at the low
            corner and has round((high - low) / voxel_size) voxels along each axis; points outside
            it are skipped. By default it starts at 0 and has no end in either direction.
        batch: (N,) integers from 0 that name each point's cloud, in any order.

    Raises:
        ValueError: As `voxel_pool` does, and if the voxels would have about 2**31 slots or more.

    Examples:
        >>> import numpy as np
        >>> import voxloom as vl
        >>> points = np.array([[0.5, 0, 0], [1.5, 0, 0], [0.25, 0, 3], [9, 0, 0]])
        >>> pillars = vl.voxelize(points, None, (1, 1, 4), max_points=2, bounds=[(0, 0, 0), (2, 2, 4)])
        >>> pillars.features[:, :, 0].tolist(), pillars.counts.tolist(), pillars.inverse.tolist()
        ([[0.5, 0.25], [1.5, 0.0]], [2, 1], [0, 1, 0, -1])
    """
    caller = "voxelize"
    framework = check_cloud(caller, points, features, batch)
    size = as_floats(caller, "voxel_size", voxel_size, positive=True)
    if bounds is None:
        grid = Grid(size, (0.0, 0.0, 0.0))
    elif (isinstance(bounds, Sequence) and len(bounds) == 2) or tuple(getattr(bounds, "shape", ())[:1]) == (2,):
        low, high = as_floats(caller, "bounds[0]", bounds[0]), as_floats(caller, "bounds[1]", bounds[1])
        grid = boxed_grid(caller, size, low, high)
    else:
        raise ValueError(f"{caller}: bounds is {bounds!r}. Pass two corners, as in [(0, -40, -3), (70.4, 40, 1)].")
    features = points if features is None else features
    return fill_voxels(caller, framework, points, features, batch, grid, max_points, max_voxels)


def fill_voxels(
    caller: str,
    framework: Framework,
    points: Array,
    features: Array,
    batch: Array,
    grid: Grid,
    max_points: int,
    max_voxels: int | None,
    *,
    first_seen: bool = False,
) -> Voxels:
    """`voxelize` for checked arrays. `first_seen`, for one cloud, orders the voxels by their first points."""
    max_points = as_integer(caller, "max_points", max_points, 1, MAX_POINTS)
    max_voxels = MAX_ROWS if max_voxels is None else as_integer(caller, "max_voxels", max_voxels, 0, 2**63 - 1)
    caps = {"max_points": max_points, "max_voxels": min(max_voxels, MAX_ROWS), "first_seen": first_seen}
    slots, inverse, coords, clouds, counts = _plan(
        framework.widened(points), batch, caller=caller, **caps, **grid._asdict()
    )
    (filled,) = _fill(features[:, None] if len(features.shape) == 1 else features, slots, counts, max_points=max_points)
    filled = framework.reshape(filled, (framework.rows(counts), max_points, *features.shape[1:]))
    return Voxels(filled, coords, None if batch is None else clouds, counts, inverse)


def _plan_forward(
    points: Buffer, batch: Buffer, *, caller: str, max_points: int, max_voxels: int, first_seen: bool, **grid: Any
) -> tuple[Buffer, ...]:
    caps = {"max_points": max_points, "max_voxels": max_voxels, "first_seen": first_seen}
    return _hard_voxelize(points, batch, caller=caller, grid=Grid(**grid), **caps)


def _plan_shapes(
    points: Spec,
    batch: Spec | None,
    *,
    caller: str,
    max_points: int,
    max_voxels: int,
    first_seen: bool,
    size: tuple[float, ...],
    origin: tuple[float, ...],
    shape: tuple[int, ...] | None,
    upper: tuple[float, ...] | None,
    reciprocal: bool,
    reverse_axes: bool,
) -> tuple[Spec, Spec, Spec, Spec, Spec]:
    rows, vector = points.shape[:1], Spec((None,), "int32")
    return Spec(rows, "int32"), Spec(rows, "int64"), Spec((None, len(size)), "int32"), vector, vector


def _fill_shapes(x: Spec, slots: Spec, counts: Spec, *, max_points: int) -> tuple[Spec]:
    (voxels,) = counts.shape
    return (Spec((None if voxels is None else voxels * max_points, x.shape[1]), x.dtype),)


def _fill_vjp(call: Call, g: Array, needed: Sequence[bool]) -> tuple[Array]:
    return (gather(g, call.inputs[1]),)


# (points, batch, *, caller, grid, max_points, max_voxels, first_seen) -> (slots, inverse, coords, batch, counts), for
# the first `max_voxels` voxels to be seen of each cloud. `slots` (N,) int32 is each point's voxel * max_points + its
# rank there, or -1; the rest are the fields of Voxels. `points` is float32 or float64, and its columns past the grid's
# axes are ignored. Raises as `check_extent` and `check_slots` do.
_hard_voxelize = Kernel("hard_voxelize", "voxloom.voxel.{}.voxelization")
_plan = Op("hard_voxelize", _plan_forward, _plan_shapes)

# (x, slots, counts, *, max_points) -> (y,), of len(counts) * max_points rows: y[slots[j]] = x[j], and 0 elsewhere.
_fill = Op("fill_slots", Kernel("fill_slots", "voxloom.voxel.{}.voxelization"), _fill_shapes, wrt=(0,), vjp=_fill_vjp)
