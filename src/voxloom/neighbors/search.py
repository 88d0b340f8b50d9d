"""The searches, as kernels and operators."""

import math

from voxloom.frameworks import Op, Spec
from voxloom.neighbors.arguments import check_pairs, squared_limit
from voxloom.neighbors.tree import L2, local_tree
from voxloom.runtime.buffers import arange, namespace
from voxloom.runtime.dispatch import Buffer, Kernel

# (queries, points, query_batch, batch, *tree, k, limit) -> (squared, indices), each (Q, k)
#
# The k nearest points whose squared distance is at most `limit`, which is finite: nearest first, ties to the lowest
# row, padded with (inf, -1). Only equal labels match. Instead of labels, queries and points may both have a leading
# axis of items; indices then count within the item. The tree is three Nones unless voxloom's own kernels built one.
nearest = Kernel("nearest", "voxloom.neighbors.{}.nearest")

# (queries, points, query_batch, batch, limits, *tree, limit, max_neighbors, metric, ordered)
#     -> (distances, indices, splits)
#
# The same in lists of at most `max_neighbors`, with no padding and no leading axis. `limits` is None, or (Q,) and
# stands for `limit`. Unless `ordered`, a list may come in any order.
within = Kernel("within", "voxloom.neighbors.{}.within")

# (queries, points, spans, count, low, high, absent, metric) -> (indices (Q, count) int32,)
#
# Of the rows spans[q, 0] to spans[q, 1], the first `count` whose distance in `metric` is 0, or from `low` to `high`
# inclusive. They count from the start of the span, and are padded with the first; if there is none, with `absent`
# and then zeros. Without spans, queries and points have a leading axis of items, as the result then has too.
ball_query = Kernel("ball_query", "voxloom.neighbors.{}.ball")


def _root(squared: Buffer) -> Buffer:
    return namespace(squared).sqrt(squared, out=squared)


def _nearest(*arrays: Buffer, k: int, max_distance: float, root: bool, may_move: bool) -> tuple[Buffer, Buffer]:
    check_pairs(math.prod(arrays[0].shape[:-1]) * k)
    limit = squared_limit(max_distance, arrays[0].itemsize)
    squared, indices = nearest(*arrays[:4], *local_tree(arrays[4:], may_move), k=k, limit=limit)
    return _root(squared) if root else squared, indices


def _nearest_shapes(
    queries: Spec,
    points: Spec,
    query_batch: Spec | None,
    batch: Spec | None,
    leaves: Spec | None,
    boxes: Spec | None,
    clouds: Spec | None,
    *,
    k: int,
    max_distance: float,
    root: bool,
    may_move: bool,
) -> tuple[Spec, Spec]:
    shape = (*queries.shape[:-1], k)
    return Spec(shape, queries.dtype), Spec(shape, "int64")


def _within(*arrays: Buffer, radius: float, max_neighbors: int, may_move: bool) -> tuple[Buffer, ...]:
    limit, tree = squared_limit(radius, arrays[0].itemsize), local_tree(arrays[4:], may_move)
    squared, indices, splits = within(
        *arrays[:4], None, *tree, limit=limit, max_neighbors=max_neighbors, metric=L2, ordered=True
    )
    return _root(squared), indices, splits


def _within_shapes(
    queries: Spec,
    points: Spec,
    query_batch: Spec | None,
    batch: Spec | None,
    leaves: Spec | None,
    boxes: Spec | None,
    clouds: Spec | None,
    *,
    radius: float,
    max_neighbors: int,
    may_move: bool,
) -> tuple[Spec, Spec, Spec]:
    return list_specs(queries)


def list_specs(queries: Spec) -> tuple[Spec, Spec, Spec]:
    """The distances, indices and splits of a list per query, for a shape rule."""
    rows = queries.shape[0]
    return Spec((None,), queries.dtype), Spec((None,), "int64"), Spec((None if rows is None else rows + 1,), "int64")


def list_owners(splits: Buffer, count: int) -> Buffer:
    """The list that each of `count` entries is in."""
    return namespace(splits).searchsorted(splits, arange(count, splits, "int64"), side="right") - 1


def _owner_shapes(splits: Spec, entries: Spec) -> tuple[Spec]:
    return (Spec(entries.shape, "int64"),)


find_nearest = Op("nearest", _nearest, _nearest_shapes)
find_within = Op("within", _within, _within_shapes)
find_owners = Op("list_owners", lambda splits, entries: (list_owners(splits, entries.shape[0]),), _owner_shapes)
