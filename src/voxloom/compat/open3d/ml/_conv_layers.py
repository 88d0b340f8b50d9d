"""What Open3D's convolution layers compute, for any framework: lists planned from raw positions, then applied."""

import math
from typing import Any

import numpy as np

from voxloom.compat.open3d.ml._arguments import batches_of
from voxloom.compat.open3d.ml._conv import Convolution
from voxloom.compat.open3d.ml._search import SearchResult
from voxloom.frameworks import Array, Op, Spec, common_framework
from voxloom.frameworks.base import FLOAT_TYPES
from voxloom.frameworks.checks import MAX_ROWS, as_integers, check_array, check_same_rows
from voxloom.frameworks.lookup import find_framework
from voxloom.neighbors.search import list_owners, within
from voxloom.neighbors.tree import LINF, build_tree
from voxloom.runtime.buffers import cast, namespace
from voxloom.runtime.dispatch import Buffer
from voxloom.sparse import csr

_REACH = 0.51  # of the kernel's width, so that a point on the border of the last tap counts
_MAX_SIDE = 32


def kernel_side(caller: str, kernel_size: Any) -> int:
    """Check a layer's `kernel_size`, and return the side of its cube."""
    sides = as_integers(caller, "kernel_size", kernel_size, 3, 1, _MAX_SIDE)
    if len(set(sides)) != 1:
        raise ValueError(f"{caller}: kernel_size is {kernel_size!r}, which is no cube. Pass three equal sizes.")
    return sides[0]


def default_offset(side: int) -> list[float]:
    """An even kernel leans towards higher coordinates."""
    return [0.0 if side % 2 else -0.5] * 3


def convolve_positions(
    kernel: Array,
    features: Array,
    inp_positions: Array,
    out_positions: Array,
    voxel_size: Any,
    offset: Array,
    importance: Array = None,
    *,
    inp_row_splits: Array = None,
    out_row_splits: Array = None,
    normalize: bool = False,
    transposed: bool = False,
) -> tuple[Array, SearchResult]:
    """`SparseConv` or `SparseConvTranspose` before the bias, and the points in reach of each centre of the kernel.

    Args:
        kernel: (K, K, K, Cin, Cout), indexed by z, y, x.
        features: (N, Cin).
        inp_positions: (N, 3).
        out_positions: (M, 3).
        voxel_size: A number, or an array with one element.
        offset: (3,), in voxels.
        importance: For each input, or if `transposed` for each output.
        inp_row_splits: Where each cloud of a batch starts among the inputs.
        out_row_splits: The same among the outputs.
        normalize: Divide each output, or if `transposed` each input, by its number of neighbours.
        transposed: Whether the kernel is centred on the inputs.
    """
    caller = "SparseConvTranspose" if transposed else "SparseConv"
    call = Convolution.of(caller, kernel, features, 64)
    positions = {"inp_positions": inp_positions, "out_positions": out_positions}
    framework = common_framework(caller, inp_features=features, **positions, offset=offset)
    for name, array in positions.items():
        check_array(caller, name, framework, array, ("n", 3), ("float32", "float64"))
    check_same_rows(caller, "inp_features", features, "inp_positions", inp_positions)
    check_array(caller, "offset", framework, offset, (3,), FLOAT_TYPES)
    if find_framework(voxel_size) is not framework:
        voxel_size = framework.from_buffer(np.array([voxel_size], np.float64), features)
    dtype = framework.dtype(inp_positions)
    sides = [(inp_positions, inp_row_splits), (framework.astype(out_positions, dtype), out_row_splits)]
    (points, point_splits), (centers, center_splits) = sides[::-1] if transposed else sides
    arrays = centers, points, center_splits, point_splits, framework.reshape(voxel_size, (-1,)), offset
    splits, indices, taps = _plan(*arrays, caller=caller, side=kernel_side(caller, call.shape[:-2]))
    if transposed:
        graph = csr.WeightedCSR.of(*csr.reverse_lists(splits, indices, points, taps, caller=caller))
        graph = call.by_input(graph, importance, None, splits, normalize)
    else:
        graph = call.by_output(csr.WeightedCSR.of(splits, indices, taps), importance, normalize)
    return call.apply(graph), SearchResult(indices, splits, framework.astype(taps[:0], dtype))


def _plan_forward(
    centers: Buffer,
    points: Buffer,
    center_splits: Buffer,
    point_splits: Buffer,
    voxel_size: Buffer,
    offset: Buffer,
    *,
    caller: str,
    side: int,
) -> tuple[Buffer, ...]:
    # Distances are rounded step by step as Open3D rounds them, so that points on a border fall the same way.
    xp, number, sizes = namespace(points), np.float64 if points.itemsize == 8 else np.float32, voxel_size.tolist()
    least, most = float(np.finfo(number).tiny), float(np.finfo(number).max) / (4 * _MAX_SIDE)
    if len(sizes) != 1 or not least <= sizes[0] <= most:
        raise ValueError(f"{caller}: voxel_size is {sizes}. Pass one number from {least:.2g} to {most:.2g}.")
    if not all(map(math.isfinite, offset.tolist())):
        raise ValueError(f"{caller}: offset is {offset.tolist()}. Pass three finite numbers.")
    center_batch, batch = batches_of(caller, center_splits=(center_splits, centers), row_splits=(point_splits, points))
    size, offset = number(sizes[0]), xp.asarray(offset, dtype=points.dtype)
    width = size * number(side)
    search = {"limit": float(width * number(_REACH)), "max_neighbors": MAX_ROWS, "metric": LINF, "ordered": False}
    queries, tree = centers - offset * float(size), build_tree(points, batch)
    _, indices, splits = within(queries, points, center_batch, batch, None, *tree, **search)
    owners, taps = list_owners(splits, len(indices)), 0
    for axis in (2, 1, 0):
        along = (points[:, axis][indices] - centers[:, axis][owners]) * float(1 / width) * side + offset[axis]
        taps = taps * side + cast(xp.clip(along + side / 2, 0, side - 1), "int16")
    return splits, cast(indices, "int32"), taps


def _plan_shapes(
    centers: Spec,
    points: Spec,
    center_splits: Spec | None,
    point_splits: Spec | None,
    voxel_size: Spec,
    offset: Spec,
    *,
    caller: str,
    side: int,
) -> tuple[Spec, Spec, Spec]:
    rows = centers.shape[0]
    return Spec((None if rows is None else rows + 1,), "int64"), Spec((None,), "int32"), Spec((None,), "int16")


# Returns the splits, points and taps of a list for each centre of the kernel.
_plan = Op("open3d_plan_positions", _plan_forward, _plan_shapes)
