"""E57 and PTX, whose points come station by station."""

import numpy as np
import pytest

import voxloom as vl
from tests.io.helpers import assert_reads_alike_in_chunks, lists, saved, written

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
QUARTER = np.array([[0.0, -1, 0, 10], [1, 0, 0, 20], [0, 0, 1, 0], [0, 0, 0, 1]])
POSES = [
    {"rotation": {"z": 0.5**0.5, "y": 0.0, "x": 0.0, "w": 0.5**0.5}, "translation": {"x": 10.0, "y": 20.0, "z": 0.0}},
    {"translation": {"x": 0.0, "y": 0.0, "z": 5.0}},
]
ONE_POINT = {"cartesianX": [1.0], "cartesianY": [0.0], "cartesianZ": [0.0]}


def e57(path, *scans):
    """Write scans with pye57 alone. Each is its fields, and what else it says. Integer fields run from 0 to 4095."""
    pye57 = pytest.importorskip("pye57")
    lib = pye57.libe57
    with pye57.E57(str(path), "w") as file:
        image = file.image_file

        def node(value):
            if not isinstance(value, dict):
                return {str: lib.StringNode, float: lib.FloatNode, int: lib.IntegerNode}[type(value)](image, value)
            made = lib.StructureNode(image)
            for name, item in value.items():
                made.set(name, node(item))
            return made

        for fields, facts in scans:
            scan, prototype, buffers = node(facts), node({}), lib.VectorSourceDestBuffer()
            arrays = {name: np.array(values, float) for name, values in fields.items()}
            for name, values in arrays.items():
                whole = isinstance(fields[name][0], int)
                prototype.set(name, lib.IntegerNode(image, 0, 0, 4095) if whole else lib.FloatNode(image))
                buffers.append(lib.SourceDestBuffer(image, name, values, len(values), True, True))
            scan.set("points", points := lib.CompressedVectorNode(image, prototype, lib.VectorNode(image, True)))
            file.data3d.append(scan)
            writer = points.writer(buffers)
            writer.write(len(values))
            writer.close()
    return path


def test_stations_are_read_in_place_or_apart(tmp_path):
    path = e57(tmp_path / "a.e57", (ONE_POINT, {"name": "North", "pose": POSES[0]}), (ONE_POINT, {"pose": POSES[1]}))
    cloud, scans = assert_reads_alike_in_chunks(path), vl.read_scans(path)
    np.testing.assert_allclose(cloud.points, [[10, 21, 0], [1, 0, 5]], atol=1e-12)
    assert lists(cloud) == {"scan": [0, 1]} and [scan.name for scan in scans] == ["North", "a_1"]
    np.testing.assert_allclose(scans[0].pose, QUARTER, atol=1e-12)
    assert scans[1].cloud.points.tolist() == next(scans[0].chunks()).points.tolist() == [[1, 0, 0]]


def test_spherical_coordinates_and_invalid_rows(tmp_path):
    fields = {
        "sphericalRange": [2.0, 0, 2, 1],
        "sphericalAzimuth": [np.pi / 2, 0, -1.5 * np.pi, 0],
        "sphericalElevation": [np.pi / 6] * 4,
        "sphericalInvalidState": [0, 2, 0, 1],
        "intensity": [7, 8, 9, 10],
        "isIntensityInvalid": [0, 0, 1, 0],
    }
    cloud = assert_reads_alike_in_chunks(e57(tmp_path / "a.e57", (fields, {})))
    np.testing.assert_allclose(cloud.points, [[0, 3**0.5, 1]] * 2, atol=1e-12)
    np.testing.assert_array_equal(cloud.attributes["intensity"], [7, np.nan])


@pytest.mark.parametrize("top", [None, 255, 1023, 65535])
def test_colours_are_out_of_their_stated_limits(tmp_path, top):
    colors = {"colorRed": [255], "colorGreen": [51], "colorBlue": [0]}
    limits = {name + end: value for name in colors for end, value in (("Minimum", 0), ("Maximum", top))}
    path = e57(tmp_path / "a.e57", (ONE_POINT | colors, {"colorLimits": limits} if top else {}), (ONE_POINT, {}))
    with pytest.warns(UserWarning, match="only some of the clouds have colors"):
        cloud = assert_reads_alike_in_chunks(path)
    np.testing.assert_allclose(cloud.colors * (top or 4095), [[255, 51, 0], [0, 0, 0]], 1e-6)


def test_stations_are_written_apart_again_where_they_were_moved_to(tmp_path):
    pye57 = pytest.importorskip("pye57")
    path = e57(tmp_path / "a.e57", *((ONE_POINT | {"intensity": [0.5]}, {"name": "Hall", "pose": p}) for p in POSES))
    shift = np.eye(4)
    shift[:3, 3] = (5e5, 4e6, 0.001)
    cloud = vl.read(path).transform(shift)
    vl.write(tmp_path / "b.e57", cloud)
    with pye57.E57(str(tmp_path / "b.e57")) as file:
        for number, place in enumerate([(10, 20, 0), (0, 0, 5)]):
            found = file.read_scan(number, intensity=True, ignore_missing_fields=True)
            np.testing.assert_allclose([found[f"cartesian{axis}"][0] for axis in "XYZ"], cloud.points[number], 0, 1e-8)
            np.testing.assert_allclose(file.scan_position(number)[0], shift[:3, 3] + place, 0, 1e-8)
            assert (file.get_header(number)["name"].value(), found["intensity"].tolist()) == ("Hall", [0.5])
    assert "stations apart" in written(tmp_path / "b.e57", cloud.select([1, 0]))
    assert lists(vl.read(tmp_path / "b.e57"))["scan"] == [1, 0]
    assert "poses of the stations" in written(tmp_path / "b.ply", cloud)


def ptx(pose, columns, *rows):
    matrix = [" ".join(map(str, row)) for row in (pose[:3, 3], *pose[:3, :3].T, *pose.T)]
    return "\n".join(map(str, [columns, len(rows) // columns, *matrix, *rows, ""]))


@pytest.mark.parametrize("no_return", ["0 0 0 0.5", "0.000 -0.000 0.000 0.500 0 0 0"])
@pytest.mark.parametrize("newline", ["\n", " \r\n\r\n"])
def test_ptx_stations_are_placed_and_their_misses_left_out(tmp_path, no_return, newline):
    text = ptx(QUARTER, 2, no_return, "1 0 0 0.25 255 51 0", "0 2 1 1 0 0 0", no_return)
    text += ptx(np.eye(4), 1, "1 2 3 0 0 0 255")
    cloud = assert_reads_alike_in_chunks(path := saved(tmp_path, "a.ptx", text.replace("\n", newline)))
    assert cloud.points.tolist() == [[10, 21, 0], [8, 20, 1], [1, 2, 3]]
    np.testing.assert_allclose(cloud.colors, [[1, 0.2, 0], [0, 0, 0], [0, 0, 1]])
    assert lists(cloud) == {
        "scan": [0, 0, 1],
        "intensity": [0.25, 1, 0],
        "row_index": [1, 0, 0],
        "column_index": [0, 1, 0],
    }
    assert vl.read_scans(path)[0].pose.tolist() == QUARTER.tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ptx(QUARTER, 1, "1 2 3 0.5", "4 5 6 0.5")[:-10], "promises 2 points"),
        (ptx(QUARTER, 1, "1 2 3 0.5") + "4 5 6 0.5\n" * 12, "station 1 begins"),
        (ptx(QUARTER, 1, "1 2 3 0.5", "4 5 x 0.5"), "point 2"),
        (ptx(QUARTER, 1, "1 2 3 4 5"), "5 values"),
        (ptx(QUARTER * 0, 1, "1 2 3 0.5"), "no pose"),
        ("", "cut short"),
    ],
    ids=range(6),
)
def test_damaged_ptx_is_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"a.ptx: .*{message}"):
        vl.read(saved(tmp_path, "a.ptx", text))


def test_any_other_file_is_one_scan_and_ptx_is_not_written(tmp_path):
    vl.write(tmp_path / "sweep.pcd.bin", np.eye(3))
    (scan,) = vl.read_scans(tmp_path / "sweep.pcd.bin")
    assert (scan.name, scan.pose.tolist(), scan.cloud.points.tolist()) == (
        "sweep",
        np.eye(4).tolist(),
        np.eye(3).tolist(),
    )
    with pytest.raises(ValueError, match="read but not written"):
        vl.write(tmp_path / "a.ptx", scan.cloud)


def test_real_scanner_files(data):
    pye57 = pytest.importorskip("pye57")
    for path in (data / "stations").glob("*.e57"):
        with pye57.E57(str(path)) as file:
            scans = [file.read_scan(number, ignore_missing_fields=True) for number in range(file.scan_count)]
        wanted = np.concatenate([np.stack([scan[f"cartesian{axis}"] for axis in "XYZ"], 1) for scan in scans])
        np.testing.assert_allclose(assert_reads_alike_in_chunks(path, [5000]).points, wanted, atol=1e-9)
    points = vl.read(data / "stations/multiple-and-transform.ptx").points  # the same four points, stated in two ways
    np.testing.assert_allclose(points[:4], points[4:], rtol=0, atol=1e-6)
    assert vl.read(data / "stations/1.2-with-color.ptx").colors.shape == (1065, 3)


def test_a_remark_in_place_of_a_coordinate_system_does_not_stop_a_conversion(tmp_path):
    pytest.importorskip("pye57")
    vl.write(tmp_path / "a.e57", vl.PointCloud(np.eye(3), crs="site grid"))
    assert "'site grid'" in written(tmp_path / "a.las", vl.read(tmp_path / "a.e57"))
    np.testing.assert_allclose(vl.read(tmp_path / "a.las").points, np.eye(3), atol=1e-6)


def test_written_stations_share_their_limits_of_intensity(tmp_path):
    source = e57(tmp_path / "a.e57", (ONE_POINT | {"intensity": [7]}, {}), (ONE_POINT | {"intensity": [900]}, {}))
    vl.write(tmp_path / "b.e57", vl.read(source))
    with pytest.importorskip("pye57").E57(str(tmp_path / "b.e57")) as file:
        headers = map(file.get_header, range(2))
        assert [(header.intensityMinimum, header.intensityMaximum) for header in headers] == [(7, 900)] * 2


def test_float_attributes_of_a_binary_ply_file_reach_e57(tmp_path):
    pytest.importorskip("pye57")
    vl.write(tmp_path / "a.ply", vl.PointCloud(np.eye(3), attributes={"intensity": np.float32([0.5, 1, 2])}))
    vl.write(tmp_path / "a.e57", vl.read(tmp_path / "a.ply"))
    assert lists(vl.read(tmp_path / "a.e57"))["intensity"] == [0.5, 1, 2]
