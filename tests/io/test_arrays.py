"""KITTI and nuScenes `.bin`, and `.npy`."""

import numpy as np
import pytest

import voxloom as vl
from tests.io.helpers import lists, saved


@pytest.mark.parametrize(("name", "attributes"), [("a.bin", ["intensity"]), ("a.PCD.bin", ["intensity", "ring"])])
def test_the_name_gives_the_columns_of_a_sweep(tmp_path, name, attributes):
    rows = np.arange(20, dtype="<f4").reshape(-1, 3 + len(attributes))
    cloud = vl.read(saved(tmp_path, name, rows.tobytes()))
    assert cloud.points.tolist() == rows[:, :3].tolist() and lists(cloud) == dict(zip(attributes, rows.T[3:].tolist()))
    vl.write(tmp_path / f"b{name}", cloud)
    assert (tmp_path / f"b{name}").read_bytes() == rows.tobytes()


@pytest.mark.parametrize("count", [200, 201])
def test_a_nuscenes_sweep_under_a_kitti_name_is_not_misread(tmp_path, count):
    rows = np.random.default_rng(0).normal(size=(count, 5)).astype("<f4")
    rows[:, 4] = np.arange(count) % 32
    path = saved(tmp_path, "a.bin", rows.tobytes())
    with pytest.raises(ValueError, match="--columns"):
        vl.read(path)
    assert lists(vl.read(path, columns="x,y,z,_,ring")) == {"ring": rows[:, 4].tolist()}


def test_other_bytes_under_a_kitti_name_are_not_misread(tmp_path):
    values = np.random.default_rng(0).normal(0, 20, (400, 3))
    for content in (values.tobytes(), b"1.5 2.5 3.5 4.5\n" * 9):
        with pytest.raises(ValueError, match="no sense as float32"):
            vl.read(saved(tmp_path, "a.bin", content))
    path = saved(tmp_path, "a.bin", values.astype("<f4").tobytes())
    with pytest.raises(ValueError, match="3 values per point"):
        vl.read(path)
    np.testing.assert_allclose(vl.read(path, columns="x,y,z").points, values, 1e-6)


@pytest.mark.filterwarnings("error")
def test_real_sweeps(data):
    assert len(vl.read(data / "scenes/kitti_00_000000.bin")) == 124_668
    assert np.unique(vl.read(data / "scenes/nuscenes_lidar_top.pcd.bin").attributes["ring"]).tolist() == list(range(32))


@pytest.mark.parametrize("array", [np.int32([[1, 2, 3, 4]]), np.asfortranarray([[1, 2, 3, 4]] * 2, ">f4")])
def test_plain_arrays_of_any_layout(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    cloud = vl.read(tmp_path / "a.npy")
    assert cloud.points[0].tolist() == [1, 2, 3] and cloud.attributes["intensity"][0] == 4
    assert vl.read(tmp_path / "a.npy", columns=["label", "z", "y", "x"]).points[0].tolist() == [4, 3, 2]


def test_numpy_loads_what_is_written(tmp_path):
    vl.write(tmp_path / "a.npy", np.eye(3))
    assert np.load(tmp_path / "a.npy").tolist() == np.eye(3).tolist()
    vl.write(tmp_path / "a.npy", vl.PointCloud(np.eye(3), attributes={"label": np.uint8([4, 5, 6])}))
    assert np.load(tmp_path / "a.npy")[["y", "label"]].tolist() == [(0, 4), (1, 5), (0, 6)]


@pytest.mark.parametrize(
    "array", [np.zeros((5, 2)), np.zeros(3), np.zeros((2, 3, 3)), np.array([[None] * 3]), np.array(1)]
)
def test_other_arrays_are_refused_and_never_unpickled(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(ValueError, match=r"shape \(N, 3\)|Python objects"):
        vl.read(tmp_path / "a.npy")


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("width", [3, 4, 5, 6, 7, 8])
def test_only_rows_of_four_floats_are_read_in_fours(tmp_path, width, shuffled):
    random, turn = np.random.default_rng(width), np.linspace(0, 40, 1680)
    reach = random.uniform(4, 30, len(turn))
    rows = np.c_[reach * np.cos(turn), reach * np.sin(turn), reach / 9 - 1.7, random.random((len(turn), width - 3))]
    rows = (random.permutation(rows) if shuffled else rows).astype("<f4")
    path = saved(tmp_path, "a.bin", rows.tobytes())
    if width == 4:
        assert vl.read(path).points.tolist() == rows[:, :3].tolist()
    else:
        with pytest.raises(ValueError, match=f"{width} values per point.*--columns"):
            vl.read(path)


def test_an_array_that_begins_with_point_numbers_needs_its_columns_named(tmp_path):
    np.save(tmp_path / "a.npy", np.c_[np.arange(9), np.random.default_rng(0).random((9, 3))])
    with pytest.raises(ValueError, match=r"point numbers.*--columns"):
        vl.read(tmp_path / "a.npy")
