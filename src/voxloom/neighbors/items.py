"""Batches of equal items, laid out (B, N, 3) and (B, C, N), with indices that count within an item.

This is the layout of PointNet++, and so of the drop-ins for mmcv and Open3D.
"""

import math
from collections.abc import Sequence

from voxloom.frameworks import Array, Call, Op, Spec, common_framework, framework_of
from voxloom.frameworks.base import FLOAT_TYPES, INTEGER_TYPES, compute_dtype
from voxloom.frameworks.checks import MAX_ROWS, as_integer, check_array, check_same_rows
from voxloom.neighbors.search import find_nearest
from voxloom.neighbors.tree import NO_TREE
from voxloom.runtime.buffers import cast, copy_as, extremes, full, namespace
from voxloom.runtime.dispatch import Buffer, Kernel


def _size(array: Array, axis: int) -> int | str:
    return "N" if array.shape[axis] is None else array.shape[axis]


def _check_total(caller: str, name: str, *sizes: int | None) -> None:
    total = math.prod([0 if size is None else size for size in sizes])
    if type(total) is int and total > MAX_ROWS:
        raise ValueError(f"{caller}: {name} has {total:,} rows in all, and the limit is {MAX_ROWS:,}. Split the batch.")


def item_clouds(caller: str, **clouds: Array) -> list[Array]:
    """Check (B, N, 3) arrays with the same B, and return them in the type that the first is searched in."""
    framework, items = common_framework(caller, **clouds), "B"
    for name, cloud in clouds.items():
        check_array(caller, name, framework, cloud, (items, "N", 3), FLOAT_TYPES)
        _check_total(caller, name, *cloud.shape[:2])
        items = _size(cloud, 0)  # type: ignore[assignment]
    (first_name, first), *others = clouds.items()
    for name, cloud in others:  # the sizes may be unknown while tracing
        check_same_rows(caller, name, cloud, first_name, first)
    return [framework.astype(cloud, compute_dtype(framework.dtype(first))) for cloud in clouds.values()]


def nearest_in_items(points: Array, queries: Array, k: int, root: bool) -> tuple[Array, Array]:
    """(B, Q, k) distances and int32 indices, given `item_clouds`. A missing neighbour is 0, at distance inf."""
    framework = framework_of(points)
    distances, indices = find_nearest(
        queries, points, None, None, *NO_TREE, k=k, max_distance=math.inf, root=root, may_move=False
    )
    return distances, framework.astype(framework.where(indices < 0, 0, indices), "int32")


def weighted_gather(caller: str, features: Array, indices: Array, weights: Array = None) -> Array:
    """y[b, :, n] = Σ weights[b, n, j] · features[b, :, indices[b, n, j]]. Gradients reach the features only."""
    return _gather(features, *_edges(caller, features, indices, weights))[0]


def weighted_scatter(caller: str, gradient: Array, indices: Array, weights: Array, size: int) -> Array:
    """Carry the (B, C, N) gradient of `weighted_gather` back to its (B, C, size) features."""
    framework = common_framework(caller, gradient=gradient, indices=indices)
    check_array(caller, "indices", framework, indices, ("B", "N", "k"), INTEGER_TYPES)
    check_array(caller, "the gradient", framework, gradient, ("B", "C", indices.shape[1] or "N"), FLOAT_TYPES)
    size = as_integer(caller, "the number of points", size, 0, MAX_ROWS // (gradient.shape[0] or 1))
    blank = framework.astype(_blank(gradient, size=size)[0], framework.dtype(gradient))
    edges = _edges(caller, blank, indices, weights)
    by_point = framework.permute(gradient, (2, 0, 1)), framework.permute(indices, (1, 0, 2))
    check_same_rows(caller, "the gradient", by_point[0], "indices", by_point[1])
    return _scatter(framework.stop_gradient(gradient), *edges, blank)[0]


def _edges(caller: str, features: Array, indices: Array, weights: Array) -> tuple[Array, Array]:
    """Check (B, N, k) indices into (B, C, M) features. Return them in int32, and the weights flat."""
    framework = common_framework(caller, features=features, indices=indices, weights=weights)
    check_array(caller, "features", framework, features, ("B", "C", "M"), FLOAT_TYPES)
    check_array(caller, "indices", framework, indices, (_size(features, 0), "N", "k"), INTEGER_TYPES)
    check_same_rows(caller, "indices", indices, "features", features)
    if indices.shape[2] == 0:
        raise ValueError(f"{caller}: indices has shape {tuple(indices.shape)}. Pass at least one index for each point.")
    _check_total(caller, "features", features.shape[0], features.shape[2])
    _check_total(caller, "indices", *indices.shape)
    if weights is not None:
        check_array(caller, "weights", framework, weights, [_size(indices, axis) for axis in range(3)], FLOAT_TYPES)
        weights = framework.reshape(framework.stop_gradient(weights), (-1,))
        check_same_rows(caller, "weights", weights, "indices", framework.reshape(indices, (-1,)))
        weights = framework.astype(weights, compute_dtype(framework.dtype(features)))
    return _checked(indices, features, caller=caller)[0], weights


def _check_indices(indices: Buffer, features: Buffer, *, caller: str) -> tuple[Buffer]:
    size, indices = features.shape[2], indices if indices.dtype == namespace(indices).int32 else cast(indices, "int64")
    low, high = extremes(indices) if math.prod(indices.shape) else (0, -1)
    if low < 0 or high >= size:
        raise ValueError(
            f"{caller}: the indices run from {low} to {high}, but an item has {size} points. "
            f"Pass indices from 0 to {size - 1}."
        )
    return (copy_as(indices, "int32"),)  # the gradient reads them later, and trusts them


def _checked_shapes(indices: Spec, features: Spec, *, caller: str) -> tuple[Spec]:
    return (Spec(indices.shape, "int32"),)


def _blank_forward(like: Buffer, *, size: int) -> tuple[Buffer]:
    return (full((len(like), 0, size), 0, like, "float32"),)


def _blank_shapes(like: Spec, *, size: int) -> tuple[Spec]:
    return (Spec((like.shape[0], 0, size), "float32"),)


def _gather_shapes(x: Spec, indices: Spec, weights: Spec | None) -> tuple[Spec]:
    return (Spec((*x.shape[:2], indices.shape[1]), x.dtype),)


def _gather_vjp(call: Call, g: Array, needed: Sequence[bool]) -> tuple[Array, ...]:
    return _scatter(g, *call.inputs[1:], framework_of(g).stop_gradient(call.inputs[0]))


def _scatter_shapes(g: Spec, indices: Spec, weights: Spec | None, source: Spec) -> tuple[Spec]:
    return (Spec((*g.shape[:2], source.shape[2]), g.dtype),)


def _scatter_vjp(call: Call, dx: Array, needed: Sequence[bool]) -> tuple[Array, ...]:
    return _gather(dx, *call.inputs[1:3])


_checked = Op("item_indices", _check_indices, _checked_shapes, strided=(1,))
_blank = Op("blank_items", _blank_forward, _blank_shapes, strided=(0,))

# Each is the other's gradient. Of the scatter's `source`, only the length of the last axis counts.
_KERNELS = "voxloom.neighbors.{}.grouping"
_gather = Op("gather_points", Kernel("gather_points", _KERNELS), _gather_shapes, wrt=(0,), vjp=_gather_vjp)
_scatter = Op(
    "scatter_points", Kernel("scatter_points", _KERNELS), _scatter_shapes, wrt=(0,), vjp=_scatter_vjp, strided=(3,)
)
