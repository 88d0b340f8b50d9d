"""mmcv's point cloud operators, on any device."""

import sys

from voxloom.compat.mmcv.ops.group_points import (
    GroupAll,
    QueryAndGroup,
    gather_points,
    grouping_operation,
    three_interpolate,
)
from voxloom.compat.mmcv.ops.points_sampler import PointsSampler, furthest_point_sample, furthest_point_sample_with_dist
from voxloom.compat.mmcv.ops.searches import ball_query, knn, three_nn
from voxloom.compat.mmcv.ops.voxels import DynamicScatter, Voxelization, dynamic_scatter, voxelization

__all__ = [
    "DynamicScatter",
    "GroupAll",
    "PointsSampler",
    "QueryAndGroup",
    "Voxelization",
    "ball_query",
    "dynamic_scatter",
    "furthest_point_sample",
    "furthest_point_sample_with_dist",
    "gather_points",
    "grouping_operation",
    "knn",
    "three_interpolate",
    "three_nn",
    "voxelization",
]

# mmcv has a module for nearly every operator, and callers import from those too.
_MODULES = "ball_query furthest_point_sample gather_points knn scatter_points three_interpolate three_nn voxelize"
sys.modules.update({f"{__name__}.{name}": sys.modules[__name__] for name in _MODULES.split()})
