"""`three_nn`, `knn` and `ball_query`."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxloom.compat.mmcv.ops._stacks import check_counts, stacked_spans
from voxloom.frameworks import Op, Spec, common_framework
from voxloom.frameworks.checks import as_integer
from voxloom.neighbors.arguments import as_length, check_cloud, check_pairs, search_dtype
from voxloom.neighbors.items import item_clouds, nearest_in_items
from voxloom.neighbors.search import ball_query as ball_query_kernel
from voxloom.runtime.buffers import arange, namespace
from voxloom.runtime.dispatch import Buffer


def three_nn(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """Find the three nearest of `source` (B, M, 3) for each of `target` (B, N, 3).

    Returns:
        Euclidean distances and int32 indices, (B, N, 3) each, nearest first and without gradient.
    """
    points, queries = item_clouds("three_nn", source=source, target=target)
    distances, indices = nearest_in_items(points, queries, 3, root=True)
    if target.dtype == torch.float64:
        distances = distances.nan_to_num(posinf=1e20)
    return distances.to(target.dtype), indices


def knn(k: int, xyz: Tensor, center_xyz: Tensor | None = None, transposed: bool = False) -> Tensor:
    """Find the k nearest of `xyz` (B, N, 3) for each of `center_xyz` (B, P, 3), which defaults to `xyz`.

    With `transposed`, they are (B, 3, N) and (B, 3, P). The result is (B, k, P) int32, nearest first.
    """
    clouds = {"xyz": xyz, "center_xyz": xyz if center_xyz is None else center_xyz}
    if transposed:
        clouds = {name: cloud.mT for name, cloud in clouds.items()}
    points, queries = item_clouds("knn", **clouds)
    return nearest_in_items(points, queries, as_integer("knn", "k", k, 1), root=False)[1].mT.contiguous()


def _ball(
    queries: Buffer, points: Buffer, counts: Buffer, query_counts: Buffer, *, count: int, radii: tuple[float, float]
) -> tuple[Buffer]:
    xp, shape, real = namespace(points), queries.shape[:-1], np.dtype(f"f{points.itemsize}").type
    check_pairs(math.prod(shape) * count)
    if counts is None:
        firsts = arange(math.prod(shape), points, "int64") // max(shape[1], 1) * points.shape[1]
        spans = xp.stack([firsts, firsts + points.shape[1]], 1)
    else:
        spans = stacked_spans("ball_query", points, counts, queries, query_counts)
    with np.errstate(over="ignore"):
        low, high = float(real(radii[0]) ** 2), float(np.nextafter(real(radii[1]) ** 2, real(0)))
    options = {"count": count, "low": low, "high": high, "absent": 0 if counts is None else -1}
    return (
        ball_query_kernel(queries.reshape(-1, 3), points.reshape(-1, 3), spans, **options)[0].reshape(*shape, count),
    )


def _ball_shapes(queries: Spec, *_: Spec | None, count: int, **options: Any) -> tuple[Spec]:
    return (Spec((*queries.shape[:-1], count), "int32"),)


_ball_query = Op("mmcv_ball_query", _ball, _ball_shapes)


def ball_query(
    min_radius: float,
    max_radius: float,
    sample_num: int,
    xyz: Tensor,
    center_xyz: Tensor,
    xyz_batch_cnt: Tensor | None = None,
    center_xyz_batch_cnt: Tensor | None = None,
) -> Tensor:
    """Find, in order of index, the first points of `xyz` (B, N, 3) near each of `center_xyz` (B, P, 3).

    A point counts if it lies on the centre, or from `min_radius` up to but excluding `max_radius`. The result is
    (B, P, sample_num) int32, padded with the first hit, or all 0 if there is none.

    With the two vectors of counts, the clouds are stacked, (N, 3) and (P, 3). Then `min_radius` is ignored, the result
    is (P, sample_num), and a centre with no hit gets -1 followed by zeros.
    """
    caller = "ball_query"
    radii = as_length(caller, "min_radius", min_radius), as_length(caller, "max_radius", max_radius)
    if radii[0] >= radii[1]:
        raise ValueError(
            f"{caller}: min_radius is {radii[0]} and max_radius is {radii[1]}. Make the first the smaller."
        )
    count = as_integer(caller, "sample_num", sample_num, 1)
    if xyz_batch_cnt is None and center_xyz_batch_cnt is None:
        points, queries = item_clouds(caller, xyz=xyz, center_xyz=center_xyz)
        return _ball_query(queries, points, None, None, count=count, radii=radii)[0]
    counts = {"xyz_batch_cnt": xyz_batch_cnt, "center_xyz_batch_cnt": center_xyz_batch_cnt}
    framework = common_framework(caller, xyz=xyz, center_xyz=center_xyz, **counts)
    check_counts(caller, framework, **counts)
    check_cloud(caller, framework, "xyz", xyz)
    check_cloud(caller, framework, "center_xyz", center_xyz)
    clouds = [framework.astype(cloud, search_dtype(framework.dtype(xyz))) for cloud in (center_xyz, xyz)]
    return _ball_query(*clouds, *counts.values(), count=count, radii=(0.0, radii[1]))[0]
