"""mmcv's hard and dynamic voxelisation."""

from typing import Any

import torch

from voxloom.compat._detectors import check_scan, detector_grid, detector_voxels
from voxloom.frameworks import Op, Spec, common_framework
from voxloom.frameworks.base import FLOAT_TYPES
from voxloom.frameworks.checks import check_array, check_choice, check_same_rows
from voxloom.runtime.buffers import cast, namespace
from voxloom.runtime.dispatch import Buffer
from voxloom.voxel.grid import Axes, Grid
from voxloom.voxel.grouping import Groups, group_points
from voxloom.voxel.pooling import reduce_groups

__all__ = ["DynamicScatter", "Voxelization", "dynamic_scatter", "voxelization"]


def voxelization(
    points: torch.Tensor,
    voxel_size: Any,
    coors_range: Any,
    max_points: int = 35,
    max_voxels: int = 20000,
    deterministic: bool = True,
) -> torch.Tensor | tuple[torch.Tensor, ...]:
    """Return the voxels (M, P, C), their (z, y, x), and the number of points in each. The result always repeats.

    With a cap of -1, return each point's (z, y, x) instead, or three times -1 for a point outside the range.
    """
    caller = "voxelization"
    grid = detector_grid(caller, voxel_size, coors_range)
    if -1 not in (max_points, max_voxels):
        voxels = detector_voxels(caller, points, grid, max_points, max_voxels)
        return voxels.features, voxels.coords, voxels.counts
    points = check_scan(caller, points, grid).widened(points)
    return _locate(points, size=grid.size, origin=grid.origin, shape=grid.shape)[0]


def _locate_forward(points: Buffer, *, size: Axes, origin: Axes, shape: tuple[int, ...]) -> tuple[Buffer]:
    cells = Grid(size, origin, shape, reverse_axes=True).cells("voxelization", points)
    return (cast(namespace(cells).nan_to_num(cells, nan=-1), "int32"),)


def _locate_shapes(points: Spec, *, size: Axes, origin: Axes, shape: tuple[int, ...]) -> tuple[Spec]:
    return (Spec((points.shape[0], len(size)), "int32"),)


_locate = Op("mmcv_locate", _locate_forward, _locate_shapes)


def dynamic_scatter(
    feats: torch.Tensor, coors: torch.Tensor, reduce_type: str = "max"
) -> tuple[torch.Tensor, torch.Tensor]:
    """Merge the rows of `feats` with equal `coors`, skipping those with a negative entry. The result is sorted."""
    return scatter_with_groups(feats, coors, reduce_type)[:2]


def scatter_with_groups(
    feats: torch.Tensor, coors: torch.Tensor, reduce_type: str
) -> tuple[torch.Tensor, torch.Tensor, Groups]:
    """The results of `dynamic_scatter`, and which rows it merged."""
    caller = "dynamic_scatter"
    framework = common_framework(caller, feats=feats, coors=coors)
    check_array(caller, "feats", framework, feats, ("N", "C"), FLOAT_TYPES)
    check_array(caller, "coors", framework, coors, ("N", "D"), ("int32", "int64"))
    check_same_rows(caller, "coors", coors, "feats", feats)
    check_choice(caller, "reduce_type", reduce_type, ("max", "mean", "sum"))
    axes = coors.shape[1]
    if not 1 <= axes <= 8:
        raise ValueError(f"{caller}: coors has shape {tuple(coors.shape)}. Pass 1 to 8 columns.")
    grid = Grid((1.0,) * axes, (0.0,) * axes, upper=(2.0**63,) * axes)
    groups = group_points(caller, framework, framework.astype(coors, "float64"), None, grid)
    return reduce_groups(framework, feats, groups, reduce_type), groups.coords.to(coors.dtype), groups


class Voxelization(torch.nn.Module):
    """`voxelization` as a layer. `max_voxels` may be a pair: the caps for training and for evaluation."""

    def __init__(
        self,
        voxel_size: Any,
        point_cloud_range: Any,
        max_num_points: int,
        max_voxels: Any = 20000,
        deterministic: bool = True,
    ) -> None:
        super().__init__()
        self.voxel_size, self.point_cloud_range = voxel_size, point_cloud_range
        self.max_num_points, self.deterministic = max_num_points, deterministic
        self.max_voxels = tuple(max_voxels) if hasattr(max_voxels, "__len__") else (max_voxels, max_voxels)
        if len(self.max_voxels) != 2:
            raise ValueError(f"Voxelization: max_voxels is {max_voxels!r}. Pass one cap, or a pair of them.")
        self.grid_size = torch.tensor(detector_grid("Voxelization", voxel_size, point_cloud_range).shape)
        self.pcd_shape = [1, *self.grid_size[:2].flip(0)]

    def forward(self, input: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        max_voxels = self.max_voxels[0 if self.training else 1]
        return voxelization(input, self.voxel_size, self.point_cloud_range, self.max_num_points, max_voxels)

    def extra_repr(self) -> str:
        names = "voxel_size", "point_cloud_range", "max_num_points", "max_voxels", "deterministic"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class DynamicScatter(torch.nn.Module):
    """The mean or maximum over each voxel, for `coors` that are (z, y, x) or (batch, z, y, x), in any order."""

    def __init__(self, voxel_size: Any, point_cloud_range: Any, average_points: bool) -> None:
        super().__init__()
        self.voxel_size, self.point_cloud_range, self.average_points = voxel_size, point_cloud_range, average_points

    def forward_single(self, points: torch.Tensor, coors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return dynamic_scatter(points, coors, "mean" if self.average_points else "max")

    def forward(self, points: torch.Tensor, coors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.forward_single(points, coors)

    def extra_repr(self) -> str:
        names = "voxel_size", "point_cloud_range", "average_points"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
