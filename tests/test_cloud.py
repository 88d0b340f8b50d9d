import dataclasses

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import voxloom as vl
from voxloom.cloud import units
from voxloom.runtime.buffers import device_of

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
    assert (changed.points.dtype, device_of(changed.points)) == (cloud.points.dtype, device_of(cloud.points))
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


def splat_basis(view):
    """The harmonics of degrees 1 and 2 in Cartesian form, with the order and signs of splat files."""
    x, y, z = view
    first, second = np.sqrt(3 / (4 * np.pi)), np.sqrt(15 / (4 * np.pi))
    quadratic = [x * y, -y * z, (3 * z * z - 1) / np.sqrt(12), -x * z, (x * x - y * y) / 2]
    return np.r_[first * np.array([-y, z, -x]), second * np.array(quadratic)]


@pytest.mark.parametrize("factor", [1, 2.5, -1])
def test_splats_keep_their_shape_and_their_colour_from_each_side(factor):
    rng = np.random.default_rng(0)
    groups = {"rot": 4, "scale": 3, "f_rest": 24}
    attributes = {f"{name}_{at}": rng.normal(size=1) for name, count in groups.items() for at in range(count)}
    T = np.eye(4)
    T[:3, :3] = linear = factor * Rotation.from_rotvec([0.4, -1.1, 2.0]).as_matrix()
    cloud = vl.PointCloud(np.ones((1, 3)), attributes=attributes)

    def look(cloud, view):
        turn, sizes, colors = (np.hstack([cloud.attributes[f"{n}_{at}"] for at in range(c)]) for n, c in groups.items())
        axes = Rotation.from_quat(turn, scalar_first=True).as_matrix() * np.exp(sizes)
        return axes @ axes.T, colors.reshape(3, 8) @ splat_basis(view / np.linalg.norm(view))

    view = np.array([0.3, -0.5, 0.8])
    (shape, color), (moved_shape, moved_color) = look(cloud, view), look(cloud.transform(T), linear @ view)
    np.testing.assert_allclose(moved_shape, linear @ shape @ linear.T, atol=1e-9)
    np.testing.assert_allclose(moved_color, color, atol=1e-9)
    with pytest.raises(ValueError, match="splats"):
        cloud.transform(np.diag([1, 1, 2, 1]))


def test_viewpoints_move_with_the_points():
    each = {f"vp_{axis}": np.float32([value]) for axis, value in zip("xyz", (1, 2, 3))}
    moved = vl.PointCloud(np.ones((1, 3)), attributes=each, metadata={"viewpoint": (1, 2, 3, 1, 0, 0, 0)}).transform(
        TURN
    )
    np.testing.assert_allclose(moved.metadata["viewpoint"], [8, 21, 33, 0.5**0.5, 0, 0, 0.5**0.5], atol=1e-12)
    assert [values.item() for values in moved.attributes.values()] == [8, 21, 33]


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_concatenate_widens_types_and_fills_what_a_cloud_lacks(convert):
    attributes = {"label": convert(np.uint8([9])), "time": convert(np.array([0.5]))}
    other = vl.PointCloud(convert(np.array([[5e5 + 0.001, 0, 0]])), attributes=attributes)
    with pytest.warns(UserWarning, match="normals, colors, time"):
        joined = vl.PointCloud.concatenate([full_cloud(convert), other]).numpy()
    assert joined.points[:, 0].tolist() == [1, 4, 7, 5e5 + 0.001] and joined.crs == "EPSG:26910"
    assert joined.attributes["label"].tolist() == [5, 6, 7, 9]
    assert joined.missing("time").tolist() == [True, True, True, False]
    assert np.isnan(joined.normals[3]).all() and not joined.colors[3].any()


def test_concatenate_keeps_gaps_that_clouds_mark_differently():
    clouds = [
        vl.PointCloud(np.zeros((2, 3)), attributes={"a": np.int16([gap, 4])}, metadata={"no_data": {"a": gap}})
        for gap in (-9999, 0)
    ]
    assert vl.PointCloud.concatenate(clouds).missing("a").tolist() == [True, False, True, False]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"crs": "EPSG:26911"}, "zone 11N"), ({"attributes": {"label": np.array(["a", "b", "c"])}}, "'label'")],
)
def test_clouds_that_disagree_are_not_joined(change, message):
    with pytest.raises(ValueError, match=message):
        vl.PointCloud.concatenate([full_cloud(), dataclasses.replace(full_cloud(), **change)])


@pytest.mark.parametrize(
    ("system", "height"),
    [(None, 1), ("EPSG:2227", 1), ("EPSG:26910+6360", 1200 / 3937), ("EPSG:2227+5703", 3937 / 1200)],
)
def test_heights_are_scaled_to_the_unit_of_the_plane(system, height):
    clouds = {"a": vl.PointCloud(np.eye(3)), "b": vl.PointCloud(np.eye(3), crs=system)}
    np.testing.assert_allclose(units.common_scale(clouds), [1, 1, height])


@pytest.mark.parametrize("stated", [{"crs": "EPSG:4326"}, {"crs": "EPSG:4269+5703"}, {"metadata": {"degrees": True}}])
def test_degrees_are_no_lengths(stated):
    with pytest.raises(ValueError, match=r"tile: .* Degrees"):
        units.axis_scale(vl.PointCloud(np.eye(3), **stated), "tile")


def test_withheld_points_are_found_under_any_programs_name():
    assert not full_cloud().withheld().any()
    for name in ("withheld", "scalar_Withheld_Flag"):
        assert full_cloud().with_attribute(name, np.float32([0, 1, 0])).withheld().tolist() == [False, True, False]


def test_concatenate_changes_no_value():
    def cloud(values, **metadata):
        return vl.PointCloud(np.zeros((len(values), 3)), attributes={"t": np.array(values)}, metadata=metadata)

    assert vl.PointCloud.concatenate([cloud([2**60]), cloud([0.5])]).attributes["t"].tolist() == [2**60, 0.5]
    with pytest.raises(ValueError, match=f"cannot hold {2**60 + 1}"):
        vl.PointCloud.concatenate([cloud([2**60 + 1]), cloud([0.5])])
    with pytest.raises(ValueError, match="0 is no data in one cloud and a value in another"):
        vl.PointCloud.concatenate([cloud([0, 5], no_data={"t": 0}), cloud([0, 255], no_data={"t": 255})])
