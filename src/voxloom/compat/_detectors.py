"""The voxeliser that spconv and mmcv share: a box, coordinates as (z, y, x), and voxels in the order first seen."""

from typing import Any

from voxloom.frameworks import Array, Framework, common_framework
from voxloom.frameworks.base import FLOAT_TYPES
from voxloom.frameworks.checks import as_floats, check_array
from voxloom.voxel.grid import Grid, boxed_grid
from voxloom.voxel.voxelization import Voxels, fill_voxels


def detector_grid(caller: str, voxel_size: Any, box: Any) -> Grid:
    """The grid for a box that is given as its low corner, then its high one."""
    if not hasattr(box, "__len__") or len(box) not in (2, 4, 6, 8):
        raise ValueError(f"{caller}: the range is {box!r}. Pass both corners, as in [0, -40, -3, 70.4, 40, 1].")
    axes = len(box) // 2
    size = as_floats(caller, "the voxel size", voxel_size, axes, positive=True)
    corners = as_floats(caller, "the range", box, 2 * axes)
    return boxed_grid(caller, size, corners[:axes], corners[axes:], "float32")._replace(reverse_axes=True)


def check_scan(caller: str, scan: Array, grid: Grid) -> Framework:
    """Require rows of floats that start with a position on the grid's axes."""
    framework = common_framework(caller, points=scan)
    check_array(caller, "points", framework, scan, ("N", "C"), FLOAT_TYPES)
    if scan.shape[1] < len(grid.size):
        raise ValueError(f"{caller}: points has shape {tuple(scan.shape)}. Pass at least {len(grid.size)} columns.")
    return framework


def detector_voxels(caller: str, scan: Array, grid: Grid, max_points: int, max_voxels: int) -> Voxels:
    """Voxelise a scan, with its own rows as the features, and no gradient."""
    framework = check_scan(caller, scan, grid)
    scan = framework.stop_gradient(scan)
    return fill_voxels(caller, framework, scan, scan, None, grid, max_points, max_voxels, first_seen=True)
