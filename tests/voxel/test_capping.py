"""voxelize against a dictionary of cells."""

import numpy as np
import pytest
import torch

import voxloom as vl
from tests.voxel import reference
from tests.voxel.reference import assert_fields

SIZE, BOUNDS = (0.5, 0.5, 2), [(-1, -1, -1), (1, 0.6, 1)]


def cloud(dtype="float32"):
    rng = np.random.default_rng(0)
    points = rng.normal(0, 0.7, (120, 3)).astype("float32")
    points[:3] = (-1, -1, -1), (1, 0, 0), (0, np.nan, 0)
    return points, rng.integers(1, 100, (120, 2)).astype(dtype), rng.choice([3, 0], 120)


@pytest.mark.parametrize("max_voxels", [None, 0, 5, 2**40])
@pytest.mark.parametrize("bounded", [False, True])
def test_caps_keep_what_comes_first(device, bounded, max_voxels):
    arrays = points, features, batch = cloud()
    tensors = [torch.tensor(array, device=device) for array in arrays]
    bounds, grid = (BOUNDS, {"origin": -1, "shape": (4, 3, 1)}) if bounded else (None, {})
    voxels = vl.voxelize(*tensors[:2], SIZE, max_points=3, max_voxels=max_voxels, bounds=bounds, batch=tensors[2])
    assert_fields(voxels, reference.voxelize(points, features, SIZE, 3, max_voxels, batch=batch, **grid), 0)


@pytest.mark.parametrize("dtype", ["float16", "float64", "uint8", "int64"])
def test_features_keep_their_type(dtype):
    points, features, _ = cloud(dtype)
    voxels = vl.voxelize(points, features, SIZE, max_points=2, max_voxels=9)
    assert voxels.features.dtype == dtype
    assert_fields(voxels, reference.voxelize(points, features, SIZE, 2, 9), 0)


def test_gradients_reach_the_rows_with_a_slot(device):
    points = torch.tensor([[1.5, 0, 0], [0.5, 0, 0], [1.1, 0, 0], [1.2, 0, 0], [2.5, 0, 0]], device=device)
    voxels = vl.voxelize(points.requires_grad_(), None, 1, max_points=2, max_voxels=2)
    (voxels.features[:, :, 0] * torch.tensor([[1, 2], [3, 4]], device=device)).sum().backward()
    assert points.grad[:, 0].tolist() == [3, 1, 4, 0, 0]


def test_no_points(device):
    voxels = vl.voxelize(torch.ones(0, 3, device=device), torch.ones(0, 5, device=device), 1, max_points=4)
    assert voxels.features.shape == (0, 4, 5) and voxels.coords.shape == (0, 3) and voxels.counts.shape == (0,)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"max_points": 0}, "max_points"),
        ({"max_points": 2**20}, "3,000 voxels"),
        ({"max_voxels": -1}, "max_voxels"),
        ({"bounds": (0, 0, 0, 1, 1, 1)}, "two corners"),
        ({"bounds": [(1, 1, 1), (0, 2, 2)]}, "low corner first"),
        ({"bounds": [0, np.inf]}, "finite"),
    ],
)
def test_bad_arguments(change, text):
    with pytest.raises(ValueError, match=text):
        vl.voxelize(np.arange(9000.0).reshape(-1, 3), None, 1, **{"max_points": 1, **change})
