"""Clouds from depth images."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.registration.reference import on
from voxloom.registration import cloud_from_depth

CAMERA = np.array([[500, 2, 3.5], [0, 400, 2], [0, 0, 1]])


def test_points_project_back_onto_their_pixels(device):
    random = np.random.default_rng(0)
    depth, colors = random.integers(1, 5000, (5, 8)).astype(np.uint16), random.integers(0, 256, (5, 8, 3), np.uint8)
    depth[0, 2], depth[2, 4] = 0, 65535
    cloud = cloud_from_depth(on(device, depth), CAMERA, colors=on(device, colors), max_depth=4, stride=2)
    assert cloud.points.device.type == device
    pixels = np.array([(u, v) for v in (0, 2, 4) for u in (0, 2, 4, 6) if 0 < depth[v, u] <= 4000])
    rays = cloud.numpy().points @ CAMERA.T
    assert_allclose(rays[:, :2] / rays[:, 2:], pixels, atol=1e-4)
    assert_allclose(rays[:, 2], depth[pixels[:, 1], pixels[:, 0]] / 1000, rtol=1e-6)
    assert_allclose(cloud.numpy().colors, colors[pixels[:, 1], pixels[:, 0]] / 255, rtol=1e-6)


def test_float_depths_are_lengths_already():
    cloud = cloud_from_depth(np.array([[np.nan, 2.0, -1, np.inf]]), (4, 4, 0, 0))
    assert cloud.points.dtype == np.float64 and cloud.points.tolist() == [[0.5, 0, 2]]
    assert len(cloud_from_depth(np.zeros((2, 2), np.uint16), (4, 4, 0, 0))) == 0


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"intrinsics": CAMERA.T}, "intrinsics is"),
        ({"intrinsics": (0, 1, 2, 3)}, "intrinsics is"),
        ({"colors": np.zeros((3, 2, 3))}, r"colors has shape \(3, 2, 3\)"),
        ({"depth_scale": 0}, "depth_scale is 0"),
        ({"stride": 0}, "stride is 0"),
    ],
)
def test_bad_options_are_refused(options, text):
    with pytest.raises(ValueError, match=text):
        cloud_from_depth(np.ones((2, 3)), **{"intrinsics": CAMERA, **options})
