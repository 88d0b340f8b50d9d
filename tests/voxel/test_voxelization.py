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


def test_one_label_per_point():
    points = np.array([[0.5, 0, 0], [1.5, 0, 0], [0.25, 0, 0]])
    assert vl.voxelize(points, np.array([3, 5, 7]), 1, max_points=2).features.tolist() == [[3, 7], [5, 0]]


def test_gradients_reach_the_rows_with_a_slot(device):
    points = torch.tensor([[1.5, 0, 0], [0.5, 0, 0], [1.1, 0, 0], [1.2, 0, 0], [2.5, 0, 0]], device=device)
    voxels = vl.voxelize(points.requires_grad_(), None, 1, max_points=2, max_voxels=2)
    (voxels.features[:, :, 0] * torch.tensor([[1, 2], [3, 4]], device=device)).sum().backward()
    assert points.grad[:, 0].tolist() == [3, 1, 4, 0, 0]


def test_derivatives(device, interpreted):
    points, features = (torch.tensor(array[:12], device=device) for array in cloud("float64")[:2])

    def fill(features):
        return vl.voxelize(points, features, 2, max_points=2, max_voxels=3).features ** 2

    assert torch.autograd.gradcheck(fill, features.requires_grad_(), fast_mode=True, check_forward_ad=not interpreted)
    assert interpreted or torch.autograd.gradgradcheck(fill, features, fast_mode=True)


@pytest.mark.parametrize("bounds", [None, BOUNDS])
@pytest.mark.parametrize("rows", [0, 2])
def test_no_voxels(device, rows, bounds):
    points, features = torch.full((rows, 3), torch.nan, device=device), torch.ones(rows, 5, device=device)
    voxels = vl.voxelize(points, features.requires_grad_(), 1, max_points=4, bounds=bounds)
    assert voxels.features.shape == (0, 4, 5) and voxels.coords.shape == (0, 3) and voxels.counts.shape == (0,)
    assert voxels.inverse.tolist() == [-1] * rows
    assert torch.autograd.grad(voxels.features.sum(), features)[0].tolist() == [[0] * 5] * rows


@pytest.mark.parametrize("channels", [0, 1, 130])
def test_any_number_of_channels(device, channels):
    points, features = cloud()[0][:20], np.arange(20 * channels, dtype="int16").reshape(20, channels)
    voxels = vl.voxelize(*(torch.tensor(array, device=device) for array in (points, features)), 1, max_points=2)
    assert_fields(voxels, reference.voxelize(points, features, 1, 2, None), 0)


@pytest.mark.parametrize("cells", [2**12, 2**30])
def test_wide_boxes_never_merge(device, cells):
    points = np.random.default_rng(0).choice([-1, 0, cells // 2, cells - 1, cells], (150, 3)) + 0.5
    voxels = vl.voxelize(torch.tensor(points, device=device), None, 1, max_points=2, max_voxels=9, bounds=(0, cells))
    assert_fields(voxels, reference.voxelize(points, points, 1, 2, 9, shape=(cells,) * 3), 0)


def test_a_box_ends_where_float32_cannot_count(device):
    cells = 2**24 + 4
    points = torch.tensor([[0, cells, 0], [1, 0, 0], [0, cells - 2, 0]], dtype=torch.float32, device=device)
    voxels = vl.voxelize(points, None, 1, max_points=1, bounds=[(0, 0, 0), (2, cells, 1)])
    assert voxels.coords.tolist() == [[0, cells - 2, 0], [1, 0, 0]] and voxels.inverse.tolist() == [-1, 1, 0]


def test_many_blocks_with_a_crowded_voxel(device, interpreted):
    rng = np.random.default_rng(0)
    points = rng.normal(0, 4, (1100 if interpreted else 70_000, 3)).astype("float32")
    points[rng.random(len(points)) < 0.5] = 0.5
    batch, most = rng.choice([0, 2**31 - 2], len(points)), len(points) // 40
    tensors = [torch.tensor(array, device=device) for array in (points, batch)]
    voxels = vl.voxelize(tensors[0], None, 1, max_points=5, max_voxels=most, batch=tensors[1])
    assert_fields(voxels, reference.voxelize(points, points, 1, 5, most, batch=batch), 0)


@pytest.mark.gpu
def test_offsets_past_32_bits():
    points = torch.nn.functional.pad(torch.arange(90_000.0, device="cuda")[:, None], (0, 2))
    features = torch.ones(90_000, 256, dtype=torch.float16, device="cuda", requires_grad=True)
    filled = vl.voxelize(points, features, 1, max_points=100).features
    assert filled[-1].sum(1).tolist() == [256] + [0] * 99
    assert torch.equal(torch.autograd.grad(filled, features, filled)[0], features)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"max_points": 0}, "max_points"),
        ({"max_points": 2**20}, "3,000 voxels"),
        ({"max_voxels": -1}, "max_voxels"),
        *[({"bounds": bounds}, "two corners") for bounds in ((0, 0, 0, 1, 1, 1), 5, np.array(5), {0, 1})],
        ({"bounds": [(1, 1, 1), (0, 2, 2)]}, "low corner first"),
        ({"bounds": [0, np.inf]}, "finite"),
    ],
)
def test_bad_arguments(device, change, text):
    with pytest.raises(ValueError, match=text):
        vl.voxelize(torch.arange(9000.0, device=device).reshape(-1, 3), None, 1, **{"max_points": 1, **change})
