"""Gathering features by index, and the grouping layers of PointNet++."""

import torch
from torch import Tensor, nn

from voxloom.compat._stacks import stack_group
from voxloom.compat.mmcv.ops.searches import ball_query, knn
from voxloom.frameworks import common_framework
from voxloom.frameworks.base import INTEGER_TYPES
from voxloom.frameworks.checks import check_array
from voxloom.neighbors.items import weighted_gather


def three_interpolate(features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    """Sum `features` (B, C, M) at `indices` (B, N, 3), times `weight` (B, N, 3), into (B, C, N).

    Gradients reach the features only.
    """
    return weighted_gather("three_interpolate", features, indices, weight)


def gather_points(features: Tensor, indices: Tensor) -> Tensor:
    """Gather `features` (B, C, N) at `indices` (B, P), into (B, C, P)."""
    caller = "gather_points"
    check_array(caller, "indices", common_framework(caller, indices=indices), indices, ("B", "P"), INTEGER_TYPES)
    return weighted_gather(caller, features, indices[..., None])


def grouping_operation(
    features: Tensor,
    indices: Tensor,
    features_batch_cnt: Tensor | None = None,
    indices_batch_cnt: Tensor | None = None,
) -> Tensor:
    """Gather `features` (B, C, N) at `indices` (B, P, S), into (B, C, P, S).

    With the two vectors of counts they are stacked, (N, C) and (P, S), and the result is (P, C, S). There an index
    outside its item gives zeros.
    """
    if features_batch_cnt is not None or indices_batch_cnt is not None:
        return stack_group(features, indices, features_batch_cnt, indices_batch_cnt).mT.contiguous()
    caller = "grouping_operation"
    check_array(caller, "indices", common_framework(caller, indices=indices), indices, ("B", "P", "S"), INTEGER_TYPES)
    return weighted_gather(caller, features, indices.flatten(1)[..., None]).unflatten(2, indices.shape[1:])


def _resampled(indices: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's distinct indices, ascending, then random draws from them; and how many are distinct."""
    ascending = indices.sort(-1).values
    repeated = ascending.diff(dim=-1, prepend=ascending[..., :1] - 1) == 0
    distinct = ascending.gather(-1, repeated.byte().argsort(dim=-1, stable=True))
    counts, places = (~repeated).sum(-1, keepdim=True), torch.arange(indices.shape[-1], device=indices.device)
    draws = torch.randint(2**62, indices.shape, device=indices.device) % counts
    return distinct.gather(-1, torch.where(places < counts, places, draws)), counts[..., 0]


class QueryAndGroup(nn.Module):
    """Groups the points around each centre, by `ball_query`, or by `knn` if `max_radius` is None.

    Args:
        max_radius: The ball's radius.
        sample_num: The points in a group.
        min_radius: Nearer points are left out.
        use_xyz: Put each point's offset from its centre before its features.
        return_grouped_xyz: Also return the points' positions, (B, 3, P, S).
        normalize_xyz: Divide the offsets by `max_radius`.
        uniform_sample: Pad a group with random members, instead of with its first.
        return_unique_cnt: With `uniform_sample`, also return each group's size before padding, (B, P), on the CPU.
        return_grouped_idx: Also return the indices, (B, P, S).
    """

    def __init__(
        self,
        max_radius: float | None,
        sample_num: int,
        min_radius: float = 0.0,
        use_xyz: bool = True,
        return_grouped_xyz: bool = False,
        normalize_xyz: bool = False,
        uniform_sample: bool = False,
        return_unique_cnt: bool = False,
        return_grouped_idx: bool = False,
    ) -> None:
        super().__init__()
        if return_unique_cnt and not uniform_sample:
            raise ValueError("QueryAndGroup: return_unique_cnt is set, but uniform_sample is not. Set both.")
        if normalize_xyz and max_radius is None:
            raise ValueError("QueryAndGroup: normalize_xyz is set, but max_radius is None. Pass a radius.")
        self.max_radius, self.min_radius, self.sample_num = max_radius, min_radius, sample_num
        self.use_xyz, self.normalize_xyz, self.uniform_sample = use_xyz, normalize_xyz, uniform_sample
        self.return_grouped_xyz, self.return_grouped_idx = return_grouped_xyz, return_grouped_idx
        self.return_unique_cnt = return_unique_cnt

    def forward(
        self, points_xyz: Tensor, center_xyz: Tensor, features: Tensor | None = None
    ) -> Tensor | tuple[Tensor, ...]:
        """Group `points_xyz` (B, N, 3) and `features` (B, C, N) around `center_xyz` (B, P, 3), as (B, 3 + C, P, S)."""
        if features is None and not self.use_xyz:
            raise ValueError("QueryAndGroup: there are no features, and use_xyz is off. Pass features, or set it.")
        if self.max_radius is None:
            indices = knn(self.sample_num, points_xyz, center_xyz).mT.contiguous()
        else:
            indices = ball_query(self.min_radius, self.max_radius, self.sample_num, points_xyz, center_xyz)
        if self.uniform_sample:
            indices, sizes = _resampled(indices)
        positions = grouping_operation(points_xyz.mT, indices)
        parts = [] if features is None else [grouping_operation(features, indices)]
        if self.use_xyz:
            offsets = positions - center_xyz.mT[..., None]
            parts.insert(0, offsets / self.max_radius if self.normalize_xyz else offsets)  # type: ignore[operator]
        results = [torch.cat(parts, 1) if len(parts) > 1 else parts[0]]
        if self.return_grouped_xyz:
            results.append(positions)
        if self.return_unique_cnt:
            results.append(sizes.float().cpu())
        if self.return_grouped_idx:
            results.append(indices)
        return tuple(results) if len(results) > 1 else results[0]


class GroupAll(nn.Module):
    """Makes one group of all the points. With `use_xyz`, their positions come before their features."""

    def __init__(self, use_xyz: bool = True) -> None:
        super().__init__()
        self.use_xyz = use_xyz

    def forward(self, xyz: Tensor, new_xyz: Tensor | None, features: Tensor | None = None) -> Tensor:
        """Group `xyz` (B, N, 3) and `features` (B, C, N) as (B, 3 + C, 1, N). `new_xyz` is ignored."""
        if features is None:
            return xyz.mT[:, :, None]
        return (torch.cat([xyz.mT, features], 1) if self.use_xyz else features)[:, :, None]
