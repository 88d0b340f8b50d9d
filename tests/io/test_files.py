"""What holds for every format."""

import gzip
import json
import tracemalloc
import warnings

import numpy as np
import pytest
import torch

import voxloom as vl
from tests.io.helpers import KINDS, saved, written
from voxloom.cloud.names import simplified

every_kind = pytest.mark.parametrize(("suffix", "encoding"), KINDS)
TYPES = (
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "float32",
    "float64",
    "bool",
)


def random_cloud(seed, count):
    random = np.random.default_rng(seed)
    attributes = {}
    for dtype in TYPES:
        if np.dtype(dtype).kind in "iu":
            attributes[f"a_{dtype}"] = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, count, dtype)
        else:
            attributes[f"a_{dtype}"] = random.choice([0, 1e-3, -7.1, np.nan, np.inf, random.normal()], count).astype(
                dtype
            )
    return vl.PointCloud(
        random.normal(0, 100, (count, 3)).astype(["float32", "float64"][seed % 2]),
        normals=random.normal(size=(count, 3)).astype(np.float32),
        colors=random.integers(0, 256, (count, 3)) / 255,
        attributes=attributes,
    )


@every_kind
def test_map_coordinates_survive(tmp_path, suffix, encoding):
    points, path = np.array([[500000.123, 4000000.456, 100.789]]), tmp_path / f"cloud{suffix.upper()}"
    if suffix.endswith(".bin"):
        with pytest.raises(ValueError, match=r"float32, which would move the points by up to 0\.044"):
            vl.write(path, points)
        return
    said = written(path, vl.PointCloud(points), encoding=encoding)
    assert "Open3D" in said if suffix == ".pcd" and encoding != "text" else not said
    np.testing.assert_allclose(vl.read(path).points, points, rtol=0, atol=1e-4 if ".la" in suffix else 0)


@pytest.mark.parametrize(("suffix", "encoding"), [kind for kind in KINDS if kind[0] not in (".las", ".laz", ".e57")])
def test_float32_of_any_size_comes_back(tmp_path, suffix, encoding):
    random = np.random.default_rng(0)
    points = (random.normal(size=(300, 3)) * 10.0 ** random.integers(-8, 8, (300, 3))).astype(np.float32)
    points[7] = np.nan
    written(path := tmp_path / f"cloud{suffix}", vl.PointCloud(points), encoding=encoding)
    np.testing.assert_array_equal(vl.read(path).points.astype(np.float32), points)


@every_kind
@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.filterwarnings("ignore:.*float64 would round")  # uint64 in text
def test_no_point_and_one_point(tmp_path, suffix, encoding, count):
    written(path := tmp_path / f"cloud{suffix}", random_cloud(0, count), encoding=encoding)
    assert vl.read(path).points.shape == (count, 3)


@every_kind
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.filterwarnings("ignore:.*float64 would round")  # uint64 in text
def test_everything_comes_back_or_is_named_in_a_warning(tmp_path, suffix, encoding, seed):
    cloud, path = random_cloud(seed, [3, 17, 250, 700][seed]), tmp_path / f"cloud{suffix}"
    said = written(path, cloud, encoding=encoding)
    back = vl.read(path)
    np.testing.assert_allclose(back.points, cloud.points, rtol=0, atol=1e-4)
    for name in ("normals", "colors"):
        if name not in said:
            np.testing.assert_allclose(getattr(back, name), getattr(cloud, name), rtol=1e-7)
    for name, values in cloud.attributes.items():
        assert repr(name) in said or back.attributes[name].dtype == values.dtype, name
        if name in back.attributes:
            np.testing.assert_array_equal(back.attributes[name].astype(values.dtype), values, name)
    if suffix in (".npy", ".pcd", ".las", ".laz"):
        assert cloud.attributes.keys() <= back.attributes.keys()
    for array in (back.points, *back.attributes.values()):
        assert array.flags.writeable and array.flags.c_contiguous and array.dtype.isnative


@every_kind
def test_awkward_names_and_shapes_never_break_a_file(tmp_path, suffix, encoding):
    names = [
        "two words",
        "a\nend_header\n",
        "x",
        "X",
        "red",
        "rgb",
        "_",
        "",
        "#",
        "Höhe",
        "高",
        "a,b;c",
        '"',
        "n" * 300,
    ]
    attributes = {name: np.full(2, at, np.float64) for at, name in enumerate(names)}
    attributes |= {"wide": np.full((2, 5), 99.0), "none": np.zeros((2, 0)), "words": np.array(["a b", "=c"])}
    cloud = vl.PointCloud(np.float32([[1, 2, 3], [4, 5, 6]]), colors=np.ones((2, 3)), attributes=attributes)
    said = written(path := tmp_path / f"cloud{suffix}", cloud, encoding=encoding)
    back = vl.read(path)
    assert back.points.tolist() == cloud.points.tolist() and "'none'" in said
    assert all(name in back.attributes or repr(name) in said for name in attributes)
    if suffix not in (".pts", ".bin", ".pcd.bin"):
        assert back.colors.min() == 1
        found = {values.flat[0] for values in back.attributes.values()}
        assert found >= {*range(len(names)), 99}


@pytest.mark.parametrize(("suffix", "encoding"), [kind for kind in KINDS if kind[0] not in (".xyz", ".csv", ".tsv")])
def test_a_file_cut_short_is_refused_by_name(tmp_path, suffix, encoding):
    written(path := tmp_path / f"cloud{suffix}", random_cloud(1, 100), encoding=encoding)
    data = path.read_bytes()
    for size in (3, 50, len(data) * 3 // 5 + 1, len(data) - 61):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=f"cloud{suffix}: "):
            vl.read(path)


@pytest.mark.parametrize(
    ("suffix", "encoding"), [kind for kind in KINDS if kind[0] in (".ply", ".pcd", ".pts", ".npy")]
)
@pytest.mark.parametrize("promised", [b"100", b"2000000000", b"900000000000000000"])
def test_a_promise_of_more_points_is_refused_before_allocating(tmp_path, suffix, encoding, promised):
    vl.write(path := tmp_path / f"cloud{suffix}", np.zeros((60, 3)), encoding=encoding)
    vl.read(path)
    data = path.read_bytes()
    if suffix == ".npy":
        data = data.replace(b" " * (len(promised) - 2) + b"\n", b"\n", 1)
    path.write_bytes(data.replace(b"60", promised))
    tracemalloc.start()
    with pytest.raises(ValueError, match=f"cloud{suffix}: .*(promises|cut short)"):
        vl.read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22


@pytest.mark.slow
@every_kind
def test_mutated_files_read_or_raise_value_error(tmp_path, suffix, encoding):
    cloud = random_cloud(2, 6)
    cloud = vl.PointCloud(cloud.points, colors=cloud.colors, attributes={"intensity": cloud.attributes["a_uint16"]})
    written(path := tmp_path / f"cloud{suffix}", cloud, encoding=encoding)
    original, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    words = [b"", b"-1", b"0", b"99999999999", b"\n", b" ", b",", b'"', b"\0", b"\xff", b"list", b"nan", b"1e999"]
    for _ in range(80):
        data = bytearray(original)
        for at in random.integers(len(data), size=random.integers(1, 4)):
            if random.random() < 0.5:
                data[at : at + 1] = random.bytes(1)
            else:
                data[at : at + random.integers(4)] = words[random.integers(len(words))]
        path.write_bytes(data)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                warnings.simplefilter("ignore", UserWarning)
                assert vl.read(path).points.shape[1] == 3
        except ValueError as error:
            refused += str(error).startswith(str(path))
    assert refused


@every_kind
def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, suffix, encoding):
    path = saved(tmp_path, f"cloud{suffix}", "old")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning):
            vl.write(path, random_cloud(0, 5).with_attribute("when", np.zeros(5, "M8[s]")), encoding=encoding)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@every_kind
def test_a_full_disk_is_named_and_leaves_nothing(tmp_path, suffix, encoding):
    resource = pytest.importorskip("resource")
    points, path = np.random.default_rng(0).random((3000, 3), np.float32), tmp_path / f"cloud{suffix}"
    written(path, points, encoding=encoding)
    path.unlink()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"File too large.*cloud{suffix}"):
            written(path, points, encoding=encoding)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["b.ply", "b.pcd", "b.las", "b.npy", "b.csv", "b.bin"])
def test_a_wrong_extension_is_named(tmp_path, name):
    for real in {".ply", ".pcd", ".las", ".npy"} - {name[1:]}:
        vl.write(tmp_path / name, np.eye(3), format=real)
        with pytest.raises(ValueError, match=f"Give it the extension {real}"):
            vl.read(tmp_path / name)
    for content, word in [(gzip.compress(b"1 2 3"), "gzip"), (b"version https://git-lfs.github.com/spec/v1", "LFS")]:
        with pytest.raises(ValueError, match=word):
            vl.read(saved(tmp_path, name, content))


@pytest.mark.parametrize("suffix", [".csv", ".npy"])
def test_python_strings_are_written_as_text(tmp_path, suffix):
    codes = np.array(["kerb", "tree", "wall"], object)
    assert not written(path := tmp_path / f"a{suffix}", vl.PointCloud(np.eye(3), attributes={"code": codes}))
    assert vl.read(path).attributes["code"].tolist() == codes.tolist()


def test_mistakes_in_the_call_are_explained(tmp_path):
    points = np.zeros((1, 3))
    with pytest.raises(FileNotFoundError, match=r"absent\.ply"):
        vl.read(tmp_path / "absent.ply")
    with pytest.raises(FileNotFoundError, match=r"absent/cloud\.ply"):
        vl.write(tmp_path / "absent/cloud.ply", points)
    with pytest.raises(IsADirectoryError):
        vl.read(tmp_path)
    with pytest.raises(ValueError, match=r"no known format.*\.laz"):
        vl.write(tmp_path / "cloud.obj", points)
    with pytest.raises(ValueError, match="'binary', 'text'"):
        vl.write(tmp_path / "cloud.ply", points, encoding="compressed")
    with pytest.raises(ValueError, match="from 0 to 1"):
        vl.write(tmp_path / "cloud.ply", vl.PointCloud(points, colors=points + 255))
    vl.write(tmp_path / "cloud.dat", points + 1, format="ply")
    assert vl.read(tmp_path / "cloud.dat", format="PLY").points.tolist() == [[1, 1, 1]]
    with pytest.warns(UserWarning, match="names its own columns"):
        vl.read(tmp_path / "cloud.dat", format="ply", columns="x,y,z")


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_are_written(tmp_path, place):
    points = torch.tensor([[1, 2, 3.5]], dtype=torch.bfloat16, device=place, requires_grad=True)
    vl.write(tmp_path / "cloud.ply", points)
    assert vl.read(tmp_path / "cloud.ply").points.tolist() == [[1, 2, 3.5]]


@pytest.mark.filterwarnings("error")
def test_public_files_read_as_other_readers_have_them(data):
    geometry = {*"xyzrgb", "nx", "ny", "nz", "normalx", "normaly", "normalz", "red", "green", "blue", "rgb", ""}
    for name, expected in json.loads((data / "formats/expected.json").read_text())["files"].items():
        cloud = vl.read(data / "formats" / name)
        finite = cloud.points[np.isfinite(cloud.points).all(1)].astype(np.float64)
        assert (len(cloud), len(finite)) == (expected["points"], expected["finite_points"]), name
        for statistic in ("min", "max", "mean"):
            np.testing.assert_allclose(getattr(finite, statistic)(0), expected[statistic], 1e-12, 1e-9, err_msg=name)
        wanted = [simplified(column).replace("rgba", "alpha") for column in expected["attributes"]]
        assert list(map(simplified, cloud.attributes)) == [column for column in wanted if column not in geometry], name
        if "first_rgb" in expected:
            np.testing.assert_allclose(cloud.colors[0] * 255, expected["first_rgb"], atol=1e-4, err_msg=name)


@pytest.mark.parametrize(("suffix", "encoding"), [kind for kind in KINDS if "bin" not in kind[0]])
@pytest.mark.parametrize("colors", [[[1.02, 0.5, -0.01], [0.2, 0.4, 0.6]], [[0.003, 0, 0.002], [0, 0.001, 0]]])
def test_colours_that_overshoot_or_are_all_dark_stay_what_they_are(tmp_path, suffix, encoding, colors):
    cloud = vl.PointCloud(np.eye(3)[:2], colors=np.array(colors))
    for exact in (False, True):
        written(path := tmp_path / f"cloud{suffix}", cloud, encoding=encoding, exact=exact)
        np.testing.assert_allclose(vl.read(path).colors.clip(0, 1), np.clip(colors, 0, 1), atol=0.51 / 255)


@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".xyz", ".pts", ".csv"])
def test_text_cut_inside_its_last_number_is_refused(tmp_path, suffix):
    points = -np.arange(36).reshape(-1, 3) - 0.125
    vl.write(path := tmp_path / f"cloud{suffix}", points, encoding="text")
    data = path.read_bytes()
    assert vl.read(saved(tmp_path, path.name, data[:-1])).points.tolist() == points.tolist()
    for lost in range(2, 10):
        with pytest.raises(ValueError, match="cut short"):
            vl.read(saved(tmp_path, path.name, data[:-lost]))
