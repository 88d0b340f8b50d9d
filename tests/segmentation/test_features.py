import numpy as np
import pytest
import torch

import voxloom as vl
from tests.segmentation.reference import yard
from voxloom.segmentation.features import SHAPE_FEATURES, describe
from voxloom.segmentation.inputs import gather_inputs
from voxloom.segmentation.spacing import choose_voxel_size


def described(points):
    return torch.cat(list(describe(torch.tensor(points, dtype=torch.float32))), 1).numpy()


def test_shape_and_height_match_brute_force():
    points = yard(0, 600).points * 5 + 0.3
    features = described(points)
    assert features.shape == (600, SHAPE_FEATURES)
    _, inverse = np.unique(np.floor(points), axis=0, return_inverse=True)
    cells = np.array([points[inverse == cell].mean(0) for cell in range(inverse.max() + 1)])
    for row in range(0, 600, 20):
        near = cells[np.argsort(np.linalg.norm(cells - cells[inverse[row]], axis=1))[:16]]
        values, vectors = np.linalg.eigh(np.cov(near.T, bias=True))
        spreads = np.log(np.sqrt([*values, near[:, 2].var()]) + 0.01)
        column = points[(points[:, :2] // 2 == points[row, :2] // 2).all(1), 2]
        heights = points[row, 2] - [near[:, 2].mean(), near[:, 2].min(), near[:, 2].max(), column.min(), column.max()]
        expected = [*spreads, abs(vectors[2, 0]), *np.arcsinh(10 * heights) / 2]
        np.testing.assert_allclose(features[row, [*range(8), 32, 33]], expected, atol=2e-3)


@pytest.mark.parametrize(
    "points", [np.zeros((1, 3)), np.ones((40, 3)), np.arange(40)[:, None] * [0, 0, 1.0], 1e4 * np.eye(3)]
)
def test_degenerate_clouds_have_finite_features(points):
    assert np.isfinite(described(points)).all()


def test_intensity_means_the_same_on_any_scale():
    values = np.arange(100)
    clouds = (
        vl.PointCloud(np.zeros((100, 3)), attributes=attributes)
        for attributes in ({"reflectance": values / 255}, {"scalar_Intensity": (values * 600).astype(np.uint16)})
    )
    first, second = (gather_inputs(cloud, ["intensity", "color"]) for cloud in clouds)
    assert list(first) == ["intensity"]
    np.testing.assert_allclose(first["intensity"], second["intensity"], atol=1e-5)


def test_placeholders_are_no_inputs():
    ones = np.ones(3, np.uint8)
    attributes = {"intensity": 0 * ones, "return_number": ones, "number_of_returns": ones}
    cloud = vl.PointCloud(np.eye(3), colors=np.zeros((3, 3)), attributes=attributes)
    assert not gather_inputs(cloud, ["color", "intensity", "returns"])
    assert list(gather_inputs(cloud.with_attribute("number_of_returns", np.uint8([1, 2, 1])), ["returns"])) == [
        "returns"
    ]


@pytest.mark.parametrize(
    ("side", "count", "unit", "least", "most"),
    [
        (60, 36_000, None, 0.6, 0.8),  # 10 points per square metre, from the air
        (60_000, 36_000, 0.001, 600, 800),
        (8, 320_000, None, 0.05, 0.05),  # a floor, scanned densely
        (0.2, 30_000, None, 0.0025, 0.003),  # a small object
    ],
)
def test_voxel_size_suits_the_density(side, count, unit, least, most):
    points = np.random.default_rng(0).random((count, 3)) * (side, side, 0) + (5e5, 4e6, 100)
    points[:2] = [[0, 0, 0], [np.nan, 0, 0]]
    assert least <= choose_voxel_size(points, unit) <= most
