"""Farthest point sampling, by position and by features."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from voxloom.frameworks import Op, Spec, common_framework
from voxloom.frameworks.base import FLOAT_TYPES
from voxloom.frameworks.checks import MAX_ROWS, as_integer, check_array, check_choice
from voxloom.neighbors.items import item_clouds
from voxloom.neighbors.sampling import farthest, farthest_in_matrix
from voxloom.runtime.buffers import cast, device_of, full, namespace, stable_order, to_device
from voxloom.runtime.dispatch import Buffer

_CEILING = 1e10  # mmcv's first guess at every squared distance


@lru_cache(8)
def _tie_order(size: int, device: Any) -> Buffer:
    """The indices in the order in which they win ties in mmcv's reduction over a block of up to 1,024 threads."""
    bits, index = min(size.bit_length() - 1, 10), np.arange(size)
    mirrored = sum(((index >> bit & 1) << bits - 1 - bit for bit in range(bits)), index * 0)
    return to_device(stable_order(mirrored), device)


def _sample(array: Buffer, *, count: int, matrix: bool) -> tuple[Buffer]:
    xp, (items, size, _) = namespace(array), array.shape
    if items * count == 0:
        return (full((items, count), 0, array),)
    if size == 0:
        raise ValueError(f"furthest_point_sample: num_points is {count}, but the clouds are empty. Pass some points.")
    order = _tie_order(size, device_of(array))
    if matrix:
        (places,) = farthest_in_matrix(array, order, count=count, ceiling=_CEILING)
    else:
        points = array.take(order, 1) if xp is np else array.index_select(1, order)
        (places,) = farthest(points, None, None, clouds=items, count=count, ceiling=_CEILING, repeat=True)
    return (cast(order[places.clip(0)], "int32"),)


def _sample_shapes(array: Spec, *, count: int, matrix: bool) -> tuple[Spec]:
    return (Spec((array.shape[0], count), "int32"),)


_furthest = Op("mmcv_furthest", _sample, _sample_shapes)


def _count(caller: str, num_points: int, array: Tensor) -> int:
    return as_integer(caller, "num_points", num_points, 0, MAX_ROWS // max(array.shape[0], 1))


def furthest_point_sample(points_xyz: Tensor, num_points: int) -> Tensor:
    """Choose points of `points_xyz` (B, N, 3), each the farthest from those before it, as (B, num_points) int32.

    The first is index 0, which repeats once the distinct points have run out.
    """
    caller = "furthest_point_sample"
    (points,) = item_clouds(caller, points_xyz=points_xyz)
    return _furthest(points, count=_count(caller, num_points, points), matrix=False)[0]


def furthest_point_sample_with_dist(points_dist: Tensor, num_points: int) -> Tensor:
    """The same as `furthest_point_sample`, from the (B, N, N) distances between all the points."""
    caller = "furthest_point_sample_with_dist"
    framework = common_framework(caller, points_dist=points_dist)
    size = points_dist.shape[1] if points_dist.ndim == 3 else "N"
    check_array(caller, "points_dist", framework, points_dist, ("B", size, size), FLOAT_TYPES)
    distances = framework.widened(points_dist)
    return _furthest(distances, count=_count(caller, num_points, distances), matrix=True)[0]


def _sample_by_features(points: Tensor, features: Tensor | None, count: int) -> Tensor:
    if features is None:
        raise ValueError("PointsSampler: features is None, which only 'D-FPS' accepts. Pass (B, C, N) features.")
    joined = torch.cat([points, features.mT], 2).detach()
    joined = joined.to(torch.promote_types(joined.dtype, torch.float32))
    return furthest_point_sample_with_dist(torch.cdist(joined, joined).square_(), count)


class PointsSampler(nn.Module):
    """Samples consecutive ranges of each cloud, and joins the indices.

    Args:
        num_point: How many points to take from each range.
        fps_mod_list: For each range: "D-FPS" samples by position, "F-FPS" by position and features, and "FS" does
            both, which gives twice as many.
        fps_sample_range_list: Where each range ends; -1 is the end of the cloud.
    """

    def __init__(
        self,
        num_point: Sequence[int],
        fps_mod_list: Sequence[str] = ("D-FPS",),
        fps_sample_range_list: Sequence[int] = (-1,),
    ) -> None:
        super().__init__()
        if not len(num_point) == len(fps_mod_list) == len(fps_sample_range_list):
            raise ValueError(
                f"PointsSampler: num_point, fps_mod_list and fps_sample_range_list are {num_point}, {fps_mod_list} "
                f"and {fps_sample_range_list}. Give each one entry per range."
            )
        for mode in fps_mod_list:
            check_choice("PointsSampler", "an entry of fps_mod_list", mode, ("D-FPS", "F-FPS", "FS"))
        self.num_point, self.fps_mod_list, self.fps_sample_range_list = num_point, fps_mod_list, fps_sample_range_list

    def forward(self, points_xyz: Tensor, features: Tensor | None) -> Tensor:
        """Sample `points_xyz` (B, N, 3), which have `features` (B, C, N), as (B, total) int32."""
        chosen, start, size = [], 0, points_xyz.shape[1]
        for count, mode, end in zip(self.num_point, self.fps_mod_list, self.fps_sample_range_list):
            stop = size if end == -1 else as_integer("PointsSampler", "the end of a range", end, start + 1, size)
            points = points_xyz[:, start:stop]
            if mode != "D-FPS":
                own = None if features is None else features[..., start:stop]
                chosen.append(_sample_by_features(points, own, count) + start)
            if mode != "F-FPS":
                chosen.append(furthest_point_sample(points, count) + start)
            start = stop
        return torch.cat(chosen, 1)
