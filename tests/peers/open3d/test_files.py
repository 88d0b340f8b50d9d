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
