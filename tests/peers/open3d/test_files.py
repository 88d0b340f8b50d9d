"""Open3D reads what voxloom writes, and the other way round."""

import numpy as np
import open3d
import pytest

import voxloom as vl

pytestmark = pytest.mark.filterwarnings("ignore:.*no place for")
BOTH = ("normals", "colors")
every_format = pytest.mark.parametrize(
    ("suffix", "encoding", "parts"),
    [
        *[(".ply", encoding, BOTH) for encoding in ("binary", "text")],
        *[(".pcd", encoding, BOTH) for encoding in ("binary", "text", "compressed")],
        (".xyz", "text", ()),
        (".xyzn", "text", ("normals",)),
        (".xyzrgb", "text", ("colors",)),
        (".pts", "text", ("colors",)),
    ],
)
random = np.random.default_rng(0)
CLOUD = vl.PointCloud(
    random.normal(size=(200, 3)).astype(np.float32),
    normals=random.normal(size=(200, 3)).astype(np.float32),
    colors=random.integers(0, 256, (200, 3)) / 255,
)


@every_format
def test_open3d_reads_our_files(tmp_path, suffix, encoding, parts):
    vl.write(path := tmp_path / f"a{suffix}", CLOUD, encoding=encoding)
    theirs = open3d.io.read_point_cloud(path)
    for name in ("points", *parts):
        np.testing.assert_allclose(getattr(theirs, name), getattr(CLOUD, name), atol=1e-6)


@every_format
def test_we_read_open3ds_files(tmp_path, suffix, encoding, parts):
    theirs = open3d.geometry.PointCloud()
    for name in ("points", *BOTH):
        setattr(theirs, name, open3d.utility.Vector3dVector(getattr(CLOUD, name)))
    path = tmp_path / f"a{suffix}"
    open3d.io.write_point_cloud(path, theirs, write_ascii=encoding == "text", compressed=encoding == "compressed")
    ours = vl.read(path)
    for name in ("points", *parts):
        np.testing.assert_allclose(getattr(ours, name), getattr(CLOUD, name), atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*rounds the colours")
@pytest.mark.parametrize(
    ("suffix", "encoding"), [(".ply", "binary"), *((".pcd", e) for e in ("binary", "text", "compressed"))]
)
def test_open3d_reads_what_we_make_of_float64_points_and_16_bit_colours(tmp_path, suffix, encoding):
    points, normals, colors = np.random.default_rng(1).random((3, 50, 3))
    vl.write(tmp_path / "a.las", vl.PointCloud(points * 40, normals=normals, colors=colors))
    vl.write(path := tmp_path / f"b{suffix}", vl.read(tmp_path / "a.las"), encoding=encoding)
    theirs = open3d.io.read_point_cloud(path)
    for name, wanted, error in (("points", points * 40, 1e-5), ("normals", normals, 1e-7), ("colors", colors, 2e-3)):
        np.testing.assert_allclose(getattr(theirs, name), wanted, rtol=0, atol=error)


def test_open3d_reads_the_faces_that_we_keep(tmp_path):
    mesh = open3d.geometry.TriangleMesh.create_sphere(resolution=4)
    open3d.io.write_triangle_mesh(tmp_path / "a.ply", mesh, write_ascii=True)
    vl.write(tmp_path / "b.ply", vl.read(tmp_path / "a.ply"))
    np.testing.assert_array_equal(open3d.io.read_triangle_mesh(tmp_path / "b.ply").triangles, mesh.triangles)
