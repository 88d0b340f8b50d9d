"""The voxelisers of the spconv drop-in against spconv's own."""

import numpy as np
import pytest
import spconv.pytorch.utils
import spconv.utils
import torch
from cumm import tensorview

from voxloom.compat.spconv import utils
from voxloom.compat.spconv.pytorch.utils import PointToVoxel, gather_features_by_pc_voxel_id


def scan(count):
    """Points on the borders of cells and of the box, and beyond."""
    return (np.random.default_rng(0).integers(-4, 16, (count, 5)) / 10).astype("float32")


def settings(axes, max_voxels):
    return {
        "vsize_xyz": [0.1, 0.2, 0.4, 0.5][:axes],
        "coors_range_xyz": [-0.2, 0, 0, 0][:axes] + [1.3, 0.7, 1, 1][:axes],
        "num_point_features": 5,
        "max_num_voxels": max_voxels,
        "max_num_points_per_voxel": 3,
    }


@pytest.mark.parametrize("max_voxels", [20, 5000])
@pytest.mark.parametrize("axes", [2, 3, 4])
def test_point_to_voxel(axes, max_voxels):
    points = torch.from_numpy(scan(3000))
    ours, theirs = (kind(**settings(axes, max_voxels)) for kind in (PointToVoxel, spconv.pytorch.utils.PointToVoxel))
    results = ours.generate_voxel_with_id(points)
    torch.testing.assert_close(results, theirs.generate_voxel_with_id(points), rtol=0, atol=0)
    for name in ("ndim", "vsize", "grid_size", "grid_stride", "coors_range"):
        assert getattr(ours, name) == pytest.approx(getattr(theirs, name))
    expected = spconv.pytorch.utils.gather_features_by_pc_voxel_id(results[0], results[3], 7)
    assert torch.equal(gather_features_by_pc_voxel_id(results[0], results[3], 7), expected)


@pytest.mark.parametrize("axes", [1, 2, 3, 4])
def test_numpy_voxelisers(axes):
    points = scan(500)
    generators = [getattr(module, f"Point2VoxelCPU{axes}d")(**settings(axes, 40)) for module in (utils, spconv.utils)]
    for ours, theirs in zip(*(g.point_to_voxel(tensorview.from_numpy(points)) for g in generators), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)


def test_a_real_scan(data):
    points = torch.from_numpy(np.fromfile(data / "scenes/kitti_00_000000.bin", "float32").reshape(-1, 4))
    arguments = [0.16, 0.16, 4], [0, -39.68, -3, 69.12, 39.68, 1], 4, 6000, 32
    results = (
        kind(*arguments).generate_voxel_with_id(points) for kind in (PointToVoxel, spconv.pytorch.utils.PointToVoxel)
    )
    torch.testing.assert_close(*results, rtol=0, atol=0)
