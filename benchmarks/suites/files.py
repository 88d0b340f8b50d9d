"""Reading millions of points, beside Open3D's two readers and NumPy. The files are in the page cache."""

import tempfile
from pathlib import Path

import numpy as np

import voxloom as vl
from benchmarks import scenes
from benchmarks.harness import compare


def _cloud(millions, full):
    street, count = scenes.street(), millions * 10**6
    points = scenes.enlarged(street, count // len(street) + 1)[:count]
    if not full:
        return vl.PointCloud(points)
    normals = points / np.linalg.norm(points, axis=1, keepdims=True)
    return vl.PointCloud(points, normals=normals, colors=abs(normals))


def _agree(ours, theirs, who):
    if who == "Open3D":
        found = {name: np.asarray(getattr(theirs, name)) for name in ("points", "normals", "colors")}
    else:
        found = {name.replace("positions", "points"): theirs.point[name].numpy() for name in theirs.point}
    for name in ("points", "normals", "colors"):
        if getattr(ours, name) is not None:
            values = found[name] / 255 if found[name].dtype == np.uint8 else found[name]
            assert np.allclose(getattr(ours, name), values, rtol=1e-6, atol=1e-7), name


def _row(name, suffix, encoding, millions=5, full=False, without=None):
    """`without` spares the longer rows whichever of the readers is the slower for their format."""
    import open3d

    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, f"cloud{suffix}"))
        vl.write(path, _cloud(millions, full), encoding=encoding)
        peers = {
            "Open3D": lambda: open3d.io.read_point_cloud(path),
            "Open3D tensor": lambda: open3d.t.io.read_point_cloud(path),
        }
        peers.pop(without, None)
        title = f"Read {millions} million points{', normals and colours' * full}: {name}"
        return compare(title, lambda: vl.read(path), peers, _agree, target=1)


def cpu_binary_ply():
    yield _row("binary PLY", ".ply", "binary")


def cpu_binary_pcd():
    yield _row("binary PCD", ".pcd", "binary", without="Open3D tensor")


def cpu_coloured_pcd():
    yield _row("binary PCD", ".pcd", "binary", millions=1, full=True)


def cpu_compressed_pcd():
    yield _row("compressed PCD", ".pcd", "compressed", millions=1)


def cpu_text_ply():
    yield _row("text PLY", ".ply", "text", without="Open3D")


def cpu_text_pcd():
    yield _row("text PCD", ".pcd", "text", millions=1)


def cpu_xyz():
    yield _row("XYZ", ".xyz", "text", millions=1, without="Open3D tensor")


def cpu_tables():
    """Tables as surveyors export them, to the millimetre."""
    points = _cloud(1, False).points + np.array([512_300, 4_123_400, 100])
    intensity = np.arange(len(points)) % 4096

    def agree(ours, theirs, who):
        assert np.array_equal(np.column_stack([ours.points, *ours.attributes.values()]), theirs)

    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(xyz := Path(folder, "cloud.xyz"), points, "%.3f")
        peers = {"np.loadtxt": lambda: np.loadtxt(xyz)}
        yield compare("Read 1 million points: XYZ to three decimals", lambda: vl.read(xyz), peers, agree, target=1)
        csv = Path(folder, "cloud.csv")
        np.savetxt(csv, np.c_[points, intensity], "%.3f,%.3f,%.3f,%d", header="x,y,z,intensity", comments="")
        peers = {"np.loadtxt": lambda: np.loadtxt(csv, delimiter=",", skiprows=1)}
        yield compare("Read 1 million points and intensities: CSV", lambda: vl.read(csv), peers, agree, target=1)
