"""The operators beneath Open3D-ML's detectors and KPConv, against Open3D's own."""

import numpy as np
import open3d.ml.torch as theirs
import pytest
import torch

import voxloom.compat.open3d.ml.torch as ours
from voxloom.compat.open3d.ml import contrib


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def camera_boxes(*shape):
    return torch.cat([torch.randn(*shape, 3), 0.5 + 3 * torch.rand(*shape, 3), 3 * torch.randn(*shape, 1)], -1)


def assert_same(name, *arguments):
    found, wanted = (getattr(module.ops, name)(*arguments) for module in (ours, theirs))
    torch.testing.assert_close(*(tuple(x) if isinstance(x, tuple) else x for x in (found, wanted)), rtol=0, atol=0)


@pytest.mark.parametrize("count", [0, 90])
def test_nms(count):
    low, sizes, angles = camera_boxes(count)[:, [0, 1, 3, 4, 6]].split(2, 1)
    assert_same("nms", torch.cat([low, low + sizes, angles], 1), torch.rand(count, 1), 0.3)


def test_roi_pool():
    boxes = camera_boxes(2, 6)
    boxes[1, 2, 0] = 50
    assert_same("roi_pool", torch.randn(2, 200, 3), boxes, torch.randn(2, 200, 2), 20)


def test_sampling_and_ball_query():
    points = torch.rand(2, 200, 3)
    assert_same("furthest_point_sampling", points, 30)
    assert_same("furthest_point_sampling", points[:, :3].repeat(1, 2, 1), 5)
    assert_same("ball_query", points, torch.rand(2, 40, 3) * 1.4, 0.2, 6)


@pytest.mark.parametrize(("name", "columns"), [("iou_bev_cpu", [0, 2, 3, 5, 6]), ("iou_3d_cpu", slice(None))])
def test_iou(name, columns):
    boxes = [camera_boxes(count)[:, columns].contiguous().numpy() for count in (20, 30)]
    found, wanted = (getattr(module, name)(*boxes) for module in (contrib, theirs.contrib))
    np.testing.assert_allclose(found, wanted, atol=1e-5, strict=True)


def test_subsampling_on_cell_borders():
    rng, lengths = np.random.default_rng(0), np.int32([300, 500])
    points, features = (rng.integers(-9, 9, (800, 3)) / 10).astype("f"), rng.random((800, 2), "f")
    points[300:] += np.float32(7.3)
    classes = np.int32(np.arange(800) >= 300)
    results = []
    for module in contrib, theirs.contrib:
        thinned, counts, *rest = module.subsample_batch(points, lengths, features, classes, 0.3)
        order = np.lexsort(thinned.round(4).T)
        results.append([counts, *(array[order] for array in (thinned, *rest))])
    for found, wanted in zip(*results):
        np.testing.assert_allclose(found, wanted, atol=1e-5, strict=True)
