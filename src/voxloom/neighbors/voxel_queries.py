"""The voxel query of Voxel R-CNN: neighbours read from a dense table of voxels, with no search."""

import math
from collections.abc import Sequence

from voxloom.frameworks import Array, Op, Spec, common_framework
from voxloom.frameworks.base import INTEGER_TYPES, compute_dtype
from voxloom.frameworks.checks import MAX_ROWS, as_integer, as_integers, check_array, check_matrix, check_same_rows
from voxloom.neighbors.arguments import as_length, check_pairs, squared_limit
from voxloom.runtime.buffers import cast
from voxloom.runtime.dispatch import Buffer, Kernel

# (queries, points, cells (Q, 4) int64, table, count, reach, limit) -> (rows (Q, count) int64,)
#
# Scans the table, last axis fastest, within `reach` of each query's cell. Lists the first rows found there whose
# squared distance is at most `limit`, padded with -1.
scan_voxels = Kernel("scan_voxels", "voxloom.neighbors.{}.voxel_queries")


def _scan(
    queries: Buffer, points: Buffer, cells: Buffer, table: Buffer, *, count: int, reach: tuple[int, ...], radius: float
) -> tuple[Buffer, ...]:
    check_pairs(len(queries) * count)
    if math.prod(table.shape[1:]) > MAX_ROWS:
        raise ValueError(f"voxel_query: table has shape {tuple(table.shape)}. Keep a cloud to {MAX_ROWS:,} voxels.")
    if 0 not in table.shape and int(table.max()) >= len(points):
        raise ValueError(
            f"voxel_query: table holds {int(table.max()):,}, but there are {len(points):,} points. "
            "Fill it with their rows, and with -1 where there is none."
        )
    cells, limit = cast(cells, "int64").clip(-(2**40), 2**40), squared_limit(radius, points.itemsize)
    return scan_voxels(queries, points, cells, table, count=count, reach=reach, limit=limit)


def _scan_shapes(
    queries: Spec, points: Spec, cells: Spec, table: Spec, *, count: int, reach: tuple[int, ...], radius: float
) -> tuple[Spec]:
    return (Spec((queries.shape[0], count), "int64"),)


_voxel_query = Op("voxel_query", _scan, _scan_shapes)


def voxel_query(
    points: Array, table: Array, queries: Array, cells: Array, count: int, *, reach: int | Sequence[int], radius: float
) -> Array:
    """Find points near each query by looking in the voxels around it.

    Args:
        points: (N, 3) float, such as the centres of a sparse tensor's voxels.
        table: (B, X, Y, Z) int32 or int64: the row of the point in each voxel of each cloud, or -1.
        queries: (Q, 3) float.
        cells: (Q, 4) integers: each query's cloud and voxel, which may lie outside the table.
        count: The most points to find for a query.
        reach: How many voxels to look on each side: one number, or one for each axis of the table.
        radius: Points farther from the query are left out; one at exactly this distance is kept.

    Returns:
        (Q, count) int64 rows of the points, in the table's order, padded with -1.

    >>> import numpy as np
    >>> points, table = np.array([[0.5, 0, 0], [2.5, 0, 0], [3.5, 0, 0]]), np.array([0, -1, 1, 2]).reshape(1, 4, 1, 1)
    >>> voxel_query(points, table, np.array([[1.5, 0, 0]]), np.array([[0, 1, 0, 0]]), 3, reach=1, radius=5).tolist()
    [[0, 1, -1]]
    """
    caller = "voxel_query"
    framework = common_framework(caller, points=points, table=table, queries=queries, cells=cells)
    check_matrix(caller, framework, "points", points, 3)
    check_matrix(caller, framework, "queries", queries, 3)
    check_array(caller, "table", framework, table, ("B", "X", "Y", "Z"), ("int32", "int64"))
    check_array(caller, "cells", framework, cells, ("Q", 4), INTEGER_TYPES)
    check_same_rows(caller, "cells", cells, "queries", queries)
    count, reach = as_integer(caller, "count", count, 1, MAX_ROWS), as_integers(caller, "reach", reach, 3, 0)
    clouds = [framework.astype(cloud, compute_dtype(framework.dtype(points))) for cloud in (queries, points)]
    return _voxel_query(*clouds, cells, table, count=count, reach=reach, radius=as_length(caller, "radius", radius))[0]
