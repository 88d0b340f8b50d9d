"""Open3D-ML's searches, for the arrays of any framework.

Row splits may be None for a single cloud. L2 distances are squared, as Open3D's are; radii are not.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from voxloom.compat.open3d.ml._arguments import batches_of
from voxloom.frameworks import Array, Op, Spec, common_framework
from voxloom.frameworks.base import FLOAT_TYPES, INTEGER_TYPES, compute_dtype
from voxloom.frameworks.checks import MAX_ROWS, as_integer, check_array, check_choice, check_matrix, check_same_rows
from voxloom.frameworks.lookup import find_framework
from voxloom.neighbors import tree
from voxloom.neighbors.arguments import as_length
from voxloom.neighbors.search import list_owners, list_specs, within
from voxloom.runtime.buffers import arange, cast, namespace
from voxloom.runtime.dispatch import Buffer

_METRICS = {"L2": tree.L2, "L1": tree.L1, "Linf": tree.LINF}


class SearchResult(NamedTuple):
    """Query q owns the entries `neighbors_row_splits[q]:neighbors_row_splits[q + 1]`."""

    neighbors_index: Array
    neighbors_row_splits: Array
    neighbors_distance: Array


class HashTable(NamedTuple):
    hash_table_index: Array
    hash_table_cell_splits: Array
    hash_table_splits: Array


def _limits(caller: str, radii: Buffer, metric: str, inclusive: bool) -> tuple[Buffer, Buffer]:
    """The radii in the units of the distances, and the furthest distances that they admit."""
    xp = namespace(radii)
    if not (radii >= 0).all():
        raise ValueError(f"{caller}: a radius is {float(radii.min())}. Pass radii that are at least 0.")
    with np.errstate(over="ignore"):
        scales = (radii * radii if metric == "L2" else radii).clip(max=xp.finfo(radii.dtype).max)
    return scales, scales if inclusive else xp.nextafter(scales, xp.full_like(scales, -1))


def _search(
    queries: Buffer,
    points: Buffer,
    query_splits: Buffer,
    point_splits: Buffer,
    radii: Buffer,
    *,
    caller: str,
    metric: str,
    ignore_query_point: bool,
    return_distances: bool,
    radius: float = math.inf,
    k: int | None = None,
    inclusive: bool = True,
    normalize: bool = False,
) -> tuple[Buffer, Buffer, Buffer]:
    xp = namespace(points)
    clouds = {"points_row_splits": (point_splits, points), "queries_row_splits": (query_splits, queries)}
    batch, query_batch = batches_of(caller, **clouds)
    if radii is None:
        with np.errstate(over="ignore"):
            radii = xp.asarray(np.full(1, radius, f"f{points.itemsize}"))
    scales, limits = _limits(caller, radii, metric, inclusive)
    limit, limits = (float(limits[0]), None) if len(limits) == 1 else (0.0, limits)
    options = {"limit": limit, "max_neighbors": k or MAX_ROWS, "metric": _METRICS[metric], "ordered": k is not None}
    distances, indices, splits = within(queries, points, query_batch, batch, limits, *tree.NO_TREE, **options)
    if normalize:
        distances /= scales[list_owners(splits, len(distances))]
    if ignore_query_point:
        kept = distances > 0
        splits = xp.concatenate([splits[:1], kept.cumsum(0)])[splits]
        distances, indices = distances[kept], indices[kept]
    return distances if return_distances else xp.zeros_like(distances[:0]), indices, splits


def _search_shapes(
    queries: Spec,
    points: Spec,
    query_splits: Spec | None,
    point_splits: Spec | None,
    radii: Spec | None,
    *,
    caller: str,
    metric: str,
    ignore_query_point: bool,
    return_distances: bool,
    radius: float = math.inf,
    k: int | None = None,
    inclusive: bool = True,
    normalize: bool = False,
) -> tuple[Spec, Spec, Spec]:
    return list_specs(queries)


_search_op = Op("open3d_search", _search, _search_shapes)


def _run(
    caller: str,
    points: Array,
    queries: Array,
    splits: tuple[Array, Array],
    radii: Array,
    index_dtype: str,
    **options: Any,
) -> SearchResult:
    named = {"points_row_splits": splits[0], "queries_row_splits": splits[1]}
    framework = common_framework(caller, points=points, queries=queries, radii=radii, **named)
    check_matrix(caller, framework, "points", points, 3)
    check_matrix(caller, framework, "queries", queries, 3)
    for name, vector in named.items():
        if vector is not None:
            check_array(caller, name, framework, vector, ("B + 1",), INTEGER_TYPES)
    check_choice(caller, "index_dtype", index_dtype, ("int32", "int64"))
    check_choice(caller, "metric", options["metric"], tuple(_METRICS))
    dtype = framework.dtype(points)
    real = [
        array if array is None else framework.astype(array, compute_dtype(dtype)) for array in (queries, points, radii)
    ]
    distances, indices, row_splits = _search_op(*real[:2], splits[1], splits[0], real[2], caller=caller, **options)
    return SearchResult(framework.astype(indices, index_dtype), row_splits, framework.astype(distances, dtype))


def _flags(metric: str, ignore_query_point: bool, distances: bool) -> dict[str, Any]:
    return {"metric": metric, "ignore_query_point": bool(ignore_query_point), "return_distances": bool(distances)}


def knn_search(
    points: Array,
    queries: Array,
    k: int,
    points_row_splits: Array,
    queries_row_splits: Array,
    index_dtype: str = "int32",
    metric: str = "L2",
    ignore_query_point: bool = False,
    return_distances: bool = False,
) -> SearchResult:
    """Find up to k points of each query's item, nearest first. `ignore_query_point` applies after choosing them."""
    k, splits = min(as_integer("knn_search", "k", k, 1, 2**63), MAX_ROWS), (points_row_splits, queries_row_splits)
    flags = _flags(metric, ignore_query_point, return_distances)
    return _run("knn_search", points, queries, splits, None, index_dtype, k=k, **flags)


def fixed_radius_search(
    points: Array,
    queries: Array,
    radius: float | Array,
    points_row_splits: Array,
    queries_row_splits: Array,
    hash_table_splits: Array = None,
    hash_table_index: Array = None,
    hash_table_cell_splits: Array = None,
    index_dtype: str = "int32",
    metric: str = "L2",
    ignore_query_point: bool = False,
    return_distances: bool = False,
) -> SearchResult:
    """Find the points of each query's item at `radius` or nearer, in no set order. The hash table is not needed."""
    caller, options = "fixed_radius_search", _flags(metric, ignore_query_point, return_distances)
    framework, radii = find_framework(radius), None
    if framework is None or framework is not find_framework(points):
        options["radius"] = as_length(caller, "radius", radius)
    else:
        radii = framework.reshape(radius, (-1,))
        check_array(caller, "radius", framework, radii, (1,), FLOAT_TYPES + INTEGER_TYPES)
    return _run(caller, points, queries, (points_row_splits, queries_row_splits), radii, index_dtype, **options)


def radius_search(
    points: Array,
    queries: Array,
    radii: Array,
    points_row_splits: Array,
    queries_row_splits: Array,
    index_dtype: str = "int32",
    metric: str = "L2",
    ignore_query_point: bool = False,
    return_distances: bool = False,
    normalize_distances: bool = False,
) -> SearchResult:
    """Find the points of each query's item that are nearer than that query's radius, in no set order."""
    caller, options = "radius_search", _flags(metric, ignore_query_point, return_distances)
    framework = common_framework(caller, radii=radii, queries=queries)
    check_array(caller, "radii", framework, radii, ("Q",), FLOAT_TYPES)
    check_matrix(caller, framework, "queries", queries, 3)
    check_same_rows(caller, "radii", radii, "queries", queries)
    options.update(inclusive=False, normalize=bool(normalize_distances))
    return _run(caller, points, queries, (points_row_splits, queries_row_splits), radii, index_dtype, **options)


def _one_cell_each(points: Buffer, splits: Buffer) -> tuple[Buffer, ...]:
    return arange(len(points), points), cast(splits, "int32") + 0, arange(len(splits), points)


def _hash_table_shapes(points: Spec, splits: Spec) -> tuple[Spec, Spec, Spec]:
    return Spec(points.shape[:1], "int32"), Spec(splits.shape, "int32"), Spec(splits.shape, "int32")


_hash_table = Op("open3d_hash_table", _one_cell_each, _hash_table_shapes)


def build_spatial_hash_table(
    points: Array,
    radius: float,
    points_row_splits: Array,
    hash_table_size_factor: float,
    max_hash_table_size: int = 2**25,
) -> HashTable:
    """Return a table with one cell for each item. The searches build a tree instead, and never read it."""
    caller = "build_spatial_hash_table"
    framework = common_framework(caller, points=points, points_row_splits=points_row_splits)
    check_matrix(caller, framework, "points", points, 3)
    check_array(caller, "points_row_splits", framework, points_row_splits, ("B + 1",), INTEGER_TYPES)
    return HashTable(*_hash_table(points, points_row_splits))
