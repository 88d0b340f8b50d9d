import struct

import numpy as np
import pytest

import voxloom as vl
from tests.io.helpers import lists, saved, written

every_encoding = pytest.mark.parametrize("encoding", ["text", "binary", "compressed"])


def header(fields, sizes, types, counts, data, points=1):
    lines = f"# comment\nVERSION .7\nFIELDS {fields}\nSIZE {sizes}\nTYPE {types}\nCOUNT {counts}\n"
    return f"{lines}WIDTH {points}\nHEIGHT 1\nPOINTS {points}\nDATA {data}\n".encode()


@every_encoding
@pytest.mark.parametrize("alpha", [{}, {"alpha": np.uint8([255, 0, 255])}])
def test_packed_colours_are_unchanged(tmp_path, encoding, alpha):
    colors = np.float32([[255, 0, 0], [0, 3, 6], [128, 0, 1]]) / 255  # as floats: NaN, subnormal, signalling NaN
    vl.write(tmp_path / "a.pcd", vl.PointCloud(np.eye(3), colors=colors, attributes=alpha), encoding=encoding)
    back = vl.read(tmp_path / "a.pcd")
    assert back.colors.tolist() == colors.tolist() and lists(back) == {k: v.tolist() for k, v in alpha.items()}


@pytest.mark.parametrize(
    ("kind", "word", "color"),
    [
        ("F", "4.2108e+06", (128, 128, 224)),
        ("F", "1.0846e-42", (0, 3, 6)),
        ("F", "4278190854", (0, 3, 6)),
        ("F", "16724736", (255, 51, 0)),
        ("U", "16711680", (255, 0, 0)),
        ("I", "-65536", (255, 0, 0)),
    ],
)
def test_text_colours_as_writers_print_them(tmp_path, kind, word, color):
    data = header("x y z rgb", "4 4 4 4", f"F F F {kind}", "1 1 1 1", "ascii") + f"1 2 3 {word}\n".encode()
    np.testing.assert_allclose(vl.read(saved(tmp_path, "a.pcd", data)).colors * 255, [color], atol=1e-4)


@pytest.mark.parametrize("data", ["ascii", "binary", "binary_compressed"])
def test_padding_is_skipped_and_wide_fields_are_kept(tmp_path, data):
    columns = struct.pack("<6f4h", 1, 4, 2, 5, 3, 6, 7, 8, 9, 10)
    body = {
        "ascii": b"1 0 0 2 3 7 8 0\n4 0 0 5 6 9 10 0\n",
        "binary": struct.pack("<" + "f2x2f2hx" * 2, 1, 2, 3, 7, 8, 4, 5, 6, 9, 10),
        "binary_compressed": struct.pack("<IIB", 33, 32, 31) + columns,  # one literal run
    }[data]
    content = header("x _ y z h _", "4 1 4 4 2 1", "F U F F I U", "1 2 1 1 2 1", data, 2) + body
    cloud = vl.read(saved(tmp_path, "a.pcd", content))
    assert cloud.points.tolist() == [[1, 2, 3], [4, 5, 6]] and lists(cloud) == {"h": [[7, 8], [9, 10]]}


@every_encoding
def test_an_organised_cloud_keeps_every_row_its_shape_and_its_viewpoint(tmp_path, encoding):
    text = (
        "FIELDS x y z\nWIDTH 2\nHEIGHT 2\nVIEWPOINT 1 2 3 0 1 0 0\nDATA ascii\n1 1 1\nnan nan nan\n3 3 3\n-nan nan nan"
    )
    vl.write(path := tmp_path / "b.pcd", vl.read(saved(tmp_path, "a.pcd", text)), encoding=encoding)
    assert b"WIDTH 2\nHEIGHT 2\nVIEWPOINT 1.0 2.0 3.0 0.0 1.0 0.0 0.0\nPOINTS 4" in path.read_bytes()
    cloud = vl.read(path)
    np.testing.assert_array_equal(cloud.points[:, 0], [1, np.nan, 3, np.nan])
    assert "width and height of the organised cloud, the viewpoint" in written(tmp_path / "c.ply", cloud)
    vl.write(path, cloud.select([3, 2, 1, 0]))
    assert b"WIDTH 4\nHEIGHT 1\n" in path.read_bytes()


def test_a_little_data_that_claims_to_unpack_to_gigabytes_is_refused(tmp_path):
    content = header("x y z", "4 4 4", "F F F", "1 1 1", "binary_compressed", 10**8) + struct.pack(
        "<III", 4, 12 * 10**8, 0
    )
    with pytest.raises(ValueError, match="promises 100,000,000 points"):
        vl.read(saved(tmp_path, "a.pcd", content))


@every_encoding
def test_more_data_than_the_header_counts_is_refused_and_padding_is_not(tmp_path, encoding, recwarn):
    vl.write(path := tmp_path / "a.pcd", np.eye(3), encoding=encoding)
    vl.read(saved(tmp_path, "b.pcd", path.read_bytes() + bytes(5000)))
    assert not recwarn
    with pytest.raises(ValueError, match="more data follows"):
        vl.read(saved(tmp_path, "b.pcd", path.read_bytes() * 2))


@pytest.mark.parametrize(
    ("size", "place", "exact", "dtype"),
    [(50, 0, False, "f4"), (50, 0, True, "f8"), (50, 1000, False, "f8"), (0.001, 20, False, "f8")],
)
def test_float64_is_narrowed_only_where_that_moves_nothing_that_matters(tmp_path, size, place, exact, dtype):
    points = np.random.default_rng(0).random((50, 3)) * size + place
    said = written(tmp_path / "a.pcd", vl.PointCloud(points, normals=points / 2000), exact=exact)
    back = vl.read(tmp_path / "a.pcd")
    np.testing.assert_array_equal(back.points, points.astype(dtype), strict=True)
    assert ("Open3D" in said) == bool(place) and back.normals.dtype == ("f8" if exact else "f4")
