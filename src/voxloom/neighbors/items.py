"""Batches of equal items, laid out (B, N, 3) and (B, C, N), with indices that count within an item.

This is the layout of PointNet++, and so of the drop-ins for mmcv and Open3D.
"""

import math
from collections.abc import Sequence

from voxloom.frameworks import Array, Call, Op, Spec, common_framework, framework_of
from voxloom.frameworks.base import FLOAT_TYPES, INTEGER_TYPES, compute_dtype
from voxloom.frameworks.checks import MAX_ROWS, check_array, check_same_rows
from voxloom.neighbors.search import find_nearest
from voxloom.neighbors.tree import NO_TREE
from voxloom.primitives import CSR, Adjacency, spmm
from voxloom.primitives.adjacency import NO_CSR
from voxloom.runtime.buffers import cast, namespace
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


def _flat_rows(indices: Buffer, features: Buffer, *, caller: str) -> tuple[Buffer]:
    size = features.shape[2]
    if indices.dtype != namespace(indices).int32:  # other types may not compare with the size
        indices = cast(indices, "int64")
    rows, outside = _item_rows(indices, size=size)
    if outside.item():
        raise ValueError(
            f"{caller}: the indices run from {int(indices.min())} to {int(indices.max())}, but an item has {size} "
            f"points. Pass indices from 0 to {size - 1}."
        )
    return (rows,)


def _row_shapes(indices: Spec, features: Spec, *, caller: str) -> tuple[Spec]:
    return (Spec(indices.shape, "int32"),)


# (indices (B, N, k) int32 or int64, size) -> (rows, outside): indices[b] + b * size in int32, and (1,) int32, which is
# 1 if any index lies outside its item and otherwise 0.
_item_rows = Kernel("item_rows", "voxloom.neighbors.{}.grouping")
_rows = Op("item_rows", _flat_rows, _row_shapes, strided=(1,))


def item_edges(caller: str, features: Array, indices: Array, weights: Array) -> tuple[Array, Array]:
    """Check (B, N, k) indices into (B, C, M) features. Return them as rows of all B * M, and the weights flat."""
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
    return _rows(indices, features, caller=caller)[0], weights


def weighted_gather(caller: str, features: Array, indices: Array, weights: Array = None) -> Array:
    """y[b, :, n] = Σ weights[b, n, j] · features[b, :, indices[b, n, j]]. Gradients reach the features only."""
    columns, weights = item_edges(caller, features, indices, weights)
    framework = framework_of(features)
    x = _as_rows(framework.permute(features, (0, 2, 1)))
    return _gather(x, weights, columns, *(transposed(columns, x) if framework.tracks(x) else NO_CSR))[0]


def transposed(columns: Array, source: Array) -> CSR:
    """For each row of `source`, the places of the result that gather it."""
    return Adjacency(CSR(None, _as_rows(columns)), source).backward


def scatter_rows(g: Array, weights: Array, columns: Array, backward: CSR) -> Array:
    """The gradient of `gather_transposed` in its rows, given that of its result and the `transposed` columns."""
    rows = _as_rows(_gather(g, None, None, *NO_CSR)[0])
    return spmm(rows, weights, Adjacency(backward, rows, CSR(None, _as_rows(columns))))


def _as_rows(array: Array) -> Array:
    """(B, N, C) as (B * N, C)."""
    framework = framework_of(array)
    size = array.shape[1] if array.shape[1] is not None else framework.rows(framework.permute(array, (1, 0, 2)))
    return framework.reshape(array, (framework.rows(array) * size, array.shape[2]))


def _gather_shapes(
    x: Spec,
    weights: Spec | None,
    columns: Spec | None,
    backward_splits: Spec | None = None,
    backward_columns: Spec | None = None,
    backward_edge_ids: Spec | None = None,
) -> tuple[Spec]:
    items, size = (columns or x).shape[:2]
    return (Spec((items, x.shape[-1], size), x.dtype),)


def _gather_vjp(call: Call, g: Array, needed: Sequence[bool]) -> tuple[Array, ...]:
    _, weights, columns, *backward = call.inputs
    return _gather(g, *call.inputs[1:]) if columns is None else (scatter_rows(g, weights, columns, CSR(*backward)),)


# (x (M, C), weights (B * N * k,) or None, columns (B, N, k)) -> (y,), where y[b, :, n] = Σ weights[b, n, j] ·
# x[columns[b, n, j]]. Without weights and columns, it transposes each item of an x of (B, N, C).
_kernel = Kernel("gather_transposed", "voxloom.neighbors.{}.grouping")
_gather = Op("gather_transposed", _kernel, _gather_shapes, wrt=(0,), vjp=_gather_vjp, arity=3)
