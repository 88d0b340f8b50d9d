"""`three_nn`, `knn` and `ball_query`."""

import torch
from torch import Tensor

from voxloom.compat._pointnet2 import first_in_balls
from voxloom.compat._stacks import stack_spans
from voxloom.frameworks import common_framework
from voxloom.frameworks.base import compute_dtype
from voxloom.frameworks.checks import as_integer, check_matrix
from voxloom.neighbors.arguments import as_length
from voxloom.neighbors.items import item_clouds, nearest_in_items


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
        return first_in_balls(queries, points, None, count=count, min_radius=radii[0], max_radius=radii[1])[0]
    framework = common_framework(caller, xyz=xyz, center_xyz=center_xyz)
    check_matrix(caller, framework, "xyz", xyz, 3)
    check_matrix(caller, framework, "center_xyz", center_xyz, 3)
    clouds = [framework.astype(cloud, compute_dtype(framework.dtype(xyz))) for cloud in (center_xyz, xyz)]
    spans = stack_spans(caller, xyz, center_xyz, xyz_batch_cnt=xyz_batch_cnt, center_xyz_batch_cnt=center_xyz_batch_cnt)
    return first_in_balls(*clouds, spans, count=count, min_radius=0.0, max_radius=radii[1])[0]
