import dataclasses

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import voxloom as vl

TURN = np.array([[0.0, -1, 0, 10], [1, 0, 0, 20], [0, 0, 1, 30], [0, 0, 0, 1]])


def full_cloud(convert=np.asarray):
    return vl.PointCloud(
        convert(np.float32([[1, 2, 3], [4, 5, 6], [7, 8, 9]])),
        normals=convert(np.eye(3, dtype=np.float32)),
        colors=convert(np.full((3, 3), 0.5, np.float32)),
        attributes={"label": convert(np.array([5, 6, 7]))},
        crs="EPSG:26910",
        metadata={"las": "a header"},
    )


@pytest.mark.parametrize("place", ["numpy", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_methods_keep_the_framework_and_everything_that_they_do_not_change(place):
    convert = np.asarray if place == "numpy" else lambda array: torch.tensor(array, device=place)
    cloud = full_cloud(convert)
    changed = cloud.transform(convert(TURN)).with_attribute("ring", convert(np.arange(3))).select([2, 0])
    assert type(changed.points) is type(cloud.points)
    assert (changed.points.dtype, changed.points.device) == (cloud.points.dtype, cloud.points.device)
    changed = changed.numpy()
    assert changed.points.tolist() == [[2, 27, 39], [8, 21, 33]]
    assert changed.normals.tolist() == [[0, 0, 1], [0, 1, 0]]
    assert changed.colors.tolist() == [[0.5] * 3] * 2
    assert {name: values.tolist() for name, values in changed.attributes.items()} == {"label": [7, 5], "ring": [2, 0]}
    assert (changed.crs, changed.metadata) == ("EPSG:26910", {"las": "a header"})
    assert cloud.points[0].tolist() == [1, 2, 3] and list(cloud.attributes) == ["label"]


def test_a_move_to_map_coordinates_keeps_millimetres():
    T = np.eye(4)
    T[:3, :3], T[:3, 3] = Rotation.from_rotvec([0.1, 0.2, 0.3]).as_matrix(), (5e5, 4e6, 100)
    points = np.random.default_rng(0).uniform(-50, 50, (100, 3)).astype(np.float32)
    np.testing.assert_allclose(vl.PointCloud(points).transform(T).points, points @ T[:3, :3].T + T[:3, 3], 0, 1e-8)


def test_normals_stay_unit_and_perpendicular_under_a_shear():
    T = np.array([[2.0, 1, 0, 0], [0, 1, 3, 0], [1, 0, 1, 0], [0, 0, 0, 1]])
    moved = vl.PointCloud(np.eye(3), normals=np.array([[3**-0.5] * 3] * 2 + [[0.0] * 3])).transform(T)
    np.testing.assert_allclose((moved.points - moved.points[0]) @ moved.normals[0], 0, atol=1e-12)
    np.testing.assert_allclose(np.linalg.norm(moved.normals, axis=1), [1, 1, 0])


def test_gradients_reach_the_points():
    points = torch.ones(2, 3, requires_grad=True)
    vl.PointCloud(points).transform(TURN).select([1]).points[:, 0].sum().backward()
    assert points.grad.tolist() == [[0, 0, 0], [0, -1, 0]]


@pytest.mark.parametrize(
    ("rows", "labels"), [([True, False, True], [5, 7]), (slice(None, None, -1), [7, 6, 5]), ([], []), ([-1], [7])]
)
def test_select_takes_masks_slices_and_indices(rows, labels):
    assert full_cloud(torch.tensor).select(rows).attributes["label"].tolist() == labels


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"points": np.zeros((3, 2))}, ValueError, r"shape \(3, 2\)"),
        ({"points": [[0.0, 0, 0]]}, TypeError, "not an array"),
        ({"colors": np.zeros((3, 3), np.uint8)}, TypeError, "colors has type uint8"),
        ({"normals": np.zeros((2, 3))}, ValueError, "normals has 2 rows"),
        ({"attributes": {"a": np.zeros(4)}}, ValueError, "'a'.* has 4 rows"),
        ({"attributes": {"a": np.zeros((3, 1, 1))}}, ValueError, "shape"),
        ({"attributes": {"a": torch.zeros(3)}}, TypeError, "one framework"),
        ({"attributes": {1: np.zeros(3)}}, TypeError, "a string"),
        ({"crs": 26910}, TypeError, "EPSG"),
    ],
)
def test_parts_that_do_not_fit_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        dataclasses.replace(full_cloud(), **change)


@pytest.mark.parametrize("T", [np.eye(3), TURN.T, np.diag([1.0, 0, 1, 1]), TURN * np.nan])
def test_a_matrix_that_is_no_transform_is_refused(T):
    with pytest.raises(ValueError, match="transform: T"):
        full_cloud().transform(T)
