"""From voxels back to points, by trilinear interpolation."""

from collections.abc import Sequence

from voxloom.frameworks import Array, Op, Spec, common_framework
from voxloom.frameworks.base import FLOAT_TYPES, compute_dtype
from voxloom.frameworks.checks import as_floats, check_array
from voxloom.primitives import CSR, Adjacency, spmm
from voxloom.runtime.buffers import cast, namespace
from voxloom.runtime.dispatch import Buffer
from voxloom.sparse import plans
from voxloom.sparse.sites import query_batch
from voxloom.sparse.tensor import SparseTensor, check_tensor


def devoxelize(
    x: SparseTensor,
    points: Array,
    voxel_size: float | Sequence[float],
    *,
    batch: Array = None,
    origin: float | Sequence[float] = 0,
) -> Array:
    """Interpolate a tensor's features at points, trilinearly between the centres of its voxels.

    The weights of the occupied corners are rescaled to sum to 1. A point with none, or that is not finite, gets 0.

    Args:
        x: Features on the voxels of `voxel_pool`, or of any lattice on D axes.
        points: (N, D) floats.
        voxel_size: For all axes or for each. Voxel c has its centre at origin + (c + ½) · voxel_size.
        batch: (N,) the cloud of each point. It may be left out if `x` holds one cloud.
        origin: For all axes or for each.

    Returns:
        (N, C), with gradients in the features.

    >>> import numpy as np, voxloom as vl
    >>> x = vl.SparseTensor(np.array([[10.0], [30.0]]), np.array([[0], [1]]))
    >>> vl.devoxelize(x, np.array([[0.75], [0.25], [9.0]]), 1).tolist()
    [[15.0], [10.0], [0.0]]
    """
    check_tensor("devoxelize", x)
    framework, axes = common_framework("devoxelize", x=x.features, points=points, batch=batch), x.sites.ndim
    check_array("devoxelize", "points", framework, points, ("N", axes), FLOAT_TYPES)
    batch = query_batch("devoxelize", x.sites, batch, "points", points)
    size = as_floats("devoxelize", "voxel_size", voxel_size, axes, positive=True)
    corners, fractions = _locate(points, voxel_size=size, origin=as_floats("devoxelize", "origin", origin, axes))
    table = plans.find(x.sites, corners, batch, (2,) * axes)
    columns, weights = _weigh(table, fractions, dtype=compute_dtype(framework.dtype(x.features)))
    return spmm(x.features, weights, Adjacency(CSR(None, columns), x.features))


def _locate_shapes(points: Spec, *, voxel_size: tuple[float, ...], origin: tuple[float, ...]) -> tuple[Spec, Spec]:
    return Spec(points.shape, "int32"), Spec(points.shape, compute_dtype(points.dtype))


def _lowest_corners(points: Buffer, *, voxel_size: Sequence[float], origin: Sequence[float]) -> tuple[Buffer, Buffer]:
    """The lowest of the voxel centres around each point, and how far past it the point lies; NaN if there is none."""
    xp, wide = namespace(points), cast(points, "float64")
    places = xp.stack([(wide[:, a] - start) / size - 0.5 for a, (size, start) in enumerate(zip(voxel_size, origin))], 1)
    inside = abs(places) < 2**31 - 1
    corners = xp.floor(xp.where(inside, places, 0))
    fractions = xp.where(inside, places - corners, xp.nan)
    return cast(corners, "int32"), cast(fractions, "float64" if points.itemsize == 8 else "float32")


def _weigh_shapes(table: Spec, fractions: Spec, *, dtype: str) -> tuple[Spec, Spec]:
    taps, rows = table.shape
    return Spec((rows, taps), "int32"), Spec((None if rows is None else rows * taps,), dtype)


def _corner_weights(table: Buffer, fractions: Buffer, *, dtype: str) -> tuple[Buffer, Buffer]:
    """For each point, the rows of its corners, or -1 for one without weight; and their weights, flat."""
    xp, weights = namespace(table), [1]
    for axis in range(fractions.shape[1]):
        weights = [weight * share for weight in weights for share in (1 - fractions[:, axis], fractions[:, axis])]
    stacked = xp.stack(weights, 1)
    used = (stacked > 0) & (table.T >= 0)
    stacked = xp.where(used, stacked, 0)
    totals = stacked.sum(1)[:, None]
    columns = xp.where(used, table.T, -1).reshape(-1).reshape(used.shape)  # contiguous
    return columns, cast(stacked / xp.where(totals > 0, totals, 1), dtype).reshape(-1)


_locate = Op("lowest_corners", _lowest_corners, _locate_shapes)
_weigh = Op("corner_weights", _corner_weights, _weigh_shapes)
