"""`info`, `convert`, `downsample` and `doctor`, and what all commands share."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import voxloom as vl
from tests.cli.helpers import refused, run, writing
from tests.io.helpers import las_settings, lists, survey
from voxloom.cli import COMMANDS


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vl.write("a.ply", np.float32([[0.25, 0, 0], [0.75, 0, 0], [5, 5, 5]]))


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command):
    assert f"  voxloom {command}" in run(command, "--help").stdout.partition("Example")[2]


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "voxloom", "downsample", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert (
        "downsample" in result.stdout and "typer" in imported and not imported & {"numpy", "numba", "pydantic", "torch"}
    )


def test_version():
    assert run("--version").stdout == f"voxloom {vl.__version__}\n"


def test_info_gives_the_count_bounds_attributes_and_coordinate_system():
    cloud = vl.PointCloud(np.array([[1.0, 5, 3], [4, 2, 6]]), attributes={"label": np.uint8([9, 7])}, crs="EPSG:26910")
    vl.write("a.laz", cloud)
    facts = json.loads(run("info", "a.laz", "--json").stdout)
    assert (facts["points"], facts["min"], facts["max"]) == (2, [1, 2, 3], [4, 5, 6])
    assert facts["attributes"]["label"] == {"dtype": "uint8", "min": 7, "max": 9}
    text = " ".join(run("info", "a.laz").stdout.split())
    assert "y 2 to 5" in text and "label uint8 7 to 9" in text and "UTM zone 10N (EPSG:26910, metre)" in text


def test_info_names_the_units_and_leaves_out_withheld_points_and_no_data():
    import laspy
    import pyproj

    header = laspy.LasHeader(version="1.4", point_format=6)
    header.add_crs(pyproj.CRS("EPSG:26910+8228"))
    header.add_extra_dims([laspy.ExtraBytesParams("amplitude", "i2", no_data=[-1])])
    las = laspy.LasData(header)
    las.xyz = np.array([[0, 0, 1], [0, 0, 2], [0, 0, 3], [0, 0, 900]])
    las.withheld, las.amplitude = [0, 0, 0, 1], [10, -1, 30, 5000]
    las.write("a.las")
    facts = json.loads(run("info", "a.las", "--json").stdout)
    assert (facts["points"], facts["withheld_points"], facts["max"]) == (4, 1, [0, 0, 3])
    assert facts["attributes"]["amplitude"] == {"dtype": "int16", "no_data": -1, "min": 10, "max": 30}
    assert "y 0 to 0 (metre) z 1 to 3 (foot)" in " ".join(run("info", "a.las").stdout.split())
    assert "of which 1 were withheld" in run("downsample", "a.las", "b.las", "--voxel-size", 1).stdout
    assert laspy.read("b.las").amplitude.tolist() == [20]  # three feet are less than a metre


def test_names_from_a_file_are_shown_as_text(tmp_path):
    (tmp_path / "[red].csv").write_text("x,y,z,[/bold]\x1b[2J,code\n1,2,3,nan,tree\nnan,2,3,nan,wall\n")
    text = run("info", "[red].csv").stdout
    assert "[/bold]\\x1b[2J" in text and "1 of them NaN" in text
    assert json.loads(run("info", "[red].csv", "--json").stdout)["attributes"]["code"] == {"dtype": "text"}


@pytest.mark.parametrize("command", [["info"], ["convert", "b.ply"], ["downsample", "b.ply", "--voxel-size", "1"]])
@pytest.mark.parametrize(
    ("name", "cause"),
    [("absent.ply", "No such file"), ("cut.ply", "cut short"), ("flat.npy", "shape"), ("empty.xyz", "no points")],
)
def test_a_bad_input_gets_one_line_and_no_output(tmp_path, command, name, cause):
    (tmp_path / "cut.ply").write_bytes((tmp_path / "a.ply").read_bytes()[:-5])
    (tmp_path / "empty.xyz").touch()
    np.save("flat.npy", np.zeros((4, 2)))
    before = set(tmp_path.iterdir())
    line = refused(command[0], name, *command[1:])
    assert name in line and cause in line and set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("command", [["convert"], ["downsample", "--voxel-size", "1"]])
def test_an_input_is_overwritten_only_when_asked(tmp_path, command):
    before = (tmp_path / "a.ply").stat().st_ino
    os.symlink("a.ply", "link.ply")
    for output in ("a.ply", tmp_path / "a.ply", "link.ply"):
        assert "--overwrite" in refused(*command, "a.ply", output)
    assert "no folder" in refused(*command, "a.ply", "absent/b.ply")
    assert (tmp_path / "a.ply").stat().st_ino == before
    assert run(*command, "a.ply", "a.ply", "--overwrite").exit_code == 0
    assert (tmp_path / "a.ply").stat().st_ino != before


@pytest.mark.parametrize("command", [["convert"], ["downsample", "--voxel-size", "1"]])
def test_a_pattern_that_matches_two_files_destroys_neither(tmp_path, command):
    (tmp_path / "b.ply").write_text("precious")
    assert "b.ply: this file exists already" in refused(*command, "a.ply", "b.ply")
    assert (tmp_path / "b.ply").read_text() == "precious"


def test_convert_keeps_what_it_can_and_warns_of_the_rest(tmp_path):
    source = survey(tmp_path / "a.las", point_format=7, version="1.4")
    assert run("convert", source, "b.laz").stderr == ""
    assert las_settings("b.laz") == las_settings(source)
    result = run("convert", source, "b.ply", "--json")
    assert json.loads(result.stdout)["points"] == 300 and "coordinate system" in result.stderr
    assert all(line.startswith("warning: b.ply: ") for line in result.stderr.splitlines())


def test_convert_takes_the_options_that_settle_a_text_file(tmp_path):
    (tmp_path / "a.txt").write_text("1\t20,125\t10,125\t3,125\n")
    reading = ["--columns", "id,y,x,z", "--decimal", ",", "--delimiter", "tab"]
    run("convert", "a.txt", "a.las", *reading, "--crs", "EPSG:32633")
    cloud = vl.read("a.las")
    assert cloud.points.tolist() == [[10.125, 20.125, 3.125]] and "UTM zone 33N" in cloud.crs


def test_convert_says_that_a_new_coordinate_system_moves_nothing(tmp_path):
    source = survey(tmp_path / "a.las")
    assert "no point is moved" in run("convert", source, "b.las", "--crs", "EPSG:32633").stderr
    assert not run("convert", source, "c.las", "--crs", "EPSG:26910").stderr
    assert "unknown" in refused("convert", source, "b.ply", "--crs", "UTM")
    assert "not in WGS 84" in refused("convert", source, "d.las", "--crs", "EPSG:4326")


@pytest.mark.parametrize(
    ("line", "extra"),
    [
        ("train a.ply -o model", "torch"),
        ("segment a.ply a.ply -o b.ply", "torch"),
        ("demo", "torch"),
        ("register a.ply a.ply --plot a.png", "torch"),
        ("register a.ply a.ply --device cuda", "torch"),
        ("downsample a.ply b.ply --voxel-size 1 --scheduler unused", "dask"),
    ],
)
def test_a_missing_extra_is_named_with_its_install_line(monkeypatch, line, extra):
    for name in ("torch", "safetensors", "matplotlib", "distributed"):
        monkeypatch.setitem(sys.modules, name, None)
    for name in ("segmentation", "cli.pictures", "cli.cluster"):
        monkeypatch.delitem(sys.modules, f"voxloom.{name}", raising=False)
    monkeypatch.delattr(sys.modules["voxloom.cli"], "pictures", raising=False)
    assert refused(*line.split()).endswith(f'Run: pip install "voxloom[{extra}]"')


def test_downsample_averages_measures_and_never_codes():
    attributes = {
        "intensity": np.uint16([10, 20, 61, 5, 0]),
        "scalar_Classification": np.float32([2, 6, 2, 9, 0]),
        "label": np.int64([7, 1, 7, 3, 0]),
        "code": np.array(["wall", "tree", "wall", "road", ""]),
        "gps_time": np.array([1.0, 2, 1, 4, 0]),
    }
    points = np.array([[0.1, 0, 0], [0.5, 0, 0], [0.6, 0, 0], [-3, 0, 0], [np.nan, 0, 0]])
    normals = np.array([[0, 0, -1.0], [0, 0, 1], [0, 0, -1], [1, 0, 0], [1, 0, 0]])
    vl.write("a.npy", vl.PointCloud(points, normals=normals, colors=np.eye(5, 3), attributes=attributes))
    assert json.loads(run("downsample", "a.npy", "b.npy", "--voxel-size", 1, "--json").stdout)["points"] == 2
    cloud = vl.read("b.npy")
    np.testing.assert_allclose(cloud.points[:, 0], [-3, 0.4])
    np.testing.assert_allclose(cloud.colors, [[0] * 3, [1 / 3] * 3])
    assert cloud.normals.tolist() == [[1, 0, 0], [0, 0, 1]]
    assert list(lists(cloud).values()) == [[5, 30], [9, 2], [3, 7], ["road", "wall"], [4, 2]]
    assert [values.dtype for values in cloud.attributes.values()] == [values.dtype for values in attributes.values()]


def test_downsample_leaves_gaps_out_of_a_mean(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,z,intensity\n0,0,0,5\n0,0,0,\n0,0,0,8\n9,0,0,\n")
    assert not run("downsample", "a.csv", "b.csv", "--voxel-size", 1).stderr
    np.testing.assert_array_equal(vl.read("b.csv").attributes["intensity"], [6.5, np.nan])


@pytest.mark.parametrize("size", [2.5, 0.0005])
def test_downsample_keeps_a_las_header_and_can_keep_its_records(tmp_path, size):
    import laspy

    source = survey(tmp_path / "a.las", point_format=7, version="1.4")
    original = laspy.read(source)
    for options in ([], ["--keep-original", "--overwrite"]):
        assert run("downsample", source, "-o", "b.laz", "--voxel-size", size, *options).stderr == ""
        assert las_settings("b.laz") == las_settings(source)
        assert len(laspy.read("b.laz")) == len(np.unique(np.floor(original.xyz[original.withheld == 0] / size), axis=0))
    rows = [row.tobytes() for row in original.points.array]
    kept = [rows.index(row.tobytes()) for row in laspy.read("b.laz").points.array]
    assert kept == sorted(set(kept))


def test_downsample_refuses_what_has_no_meaning(tmp_path):
    assert "Degrees" in refused("downsample", survey(tmp_path / "a.las", crs="EPSG:4326"), "b.las", "--voxel-size", 1)
    assert "only path" in refused("downsample", "a.ply", "--voxel-size", 1)
    assert "--format is for a folder" in refused("downsample", "a.ply", "b.ply", "--voxel-size", 1, "--format", "las")
    vl.write("stray.ply", np.float32([[0, 0, 0], [1, 1, 1], [3e38, 0, 0]]))
    assert refused("downsample", "stray.ply", "b.ply", "--voxel-size", 1).startswith("error: stray.ply: ")
    for size in ("0", "-1", "nan", "inf"):
        assert "--voxel-size" in refused("downsample", "a.ply", "b.ply", "--voxel-size", size)


@pytest.mark.parametrize(
    ("stop", "output"), [(signal.SIGINT, "out/b.laz"), (signal.SIGTERM, "out/b.csv"), (signal.SIGHUP, "out/b.csv")]
)
def test_an_interrupted_write_leaves_no_file(stop, output):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # or else the command inherits what nohup has set
    vl.write("a.ply", np.random.default_rng(0).random((2_000_000, 3), np.float32))
    with writing("out", "convert", "a.ply", output) as process:
        process.send_signal(stop)
        assert (process.stderr.read(), process.wait()) == ("interrupted\n", 130)
    assert not os.listdir("out")


def test_a_narrow_terminal_encoding_and_a_closed_pipe_are_no_errors(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,z,高\n1,2,3,4\n", "utf-8")
    command = [sys.executable, "-m", "voxloom", "info", "a.csv"]
    assert b"\\u9ad8" in subprocess.check_output(command, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_doctor_reports_the_setting(tmp_path, monkeypatch):
    monkeypatch.setenv("VOXLOOM_CACHE_DIR", str(tmp_path / "cache"))
    report = json.loads(run("doctor", "--json").stdout)
    assert report["versions"]["numpy"] == np.__version__ and report["threads"] == vl.get_num_threads()
    assert report["vector_bits"] in (128, 256, 512) and "cpu" in report["devices"]
    assert report["cache"] == {"folder": str(tmp_path / "cache"), "writable": True, "kernels": 0, "bytes": 0}
    monkeypatch.setenv("VOXLOOM_CACHE_DIR", str(tmp_path / "a.ply/cache"))
    assert "not writable" in run("doctor").stdout


@pytest.mark.slow
def test_doctor_compiles_every_family():
    seconds = json.loads(run("doctor", "--compile", "--device", "cpu", "--json").stdout)["compile_seconds"]
    assert [name.split()[0] for name in seconds] == ["voxels", "sparse", "neighbours", "boxes", "registration"]


@pytest.mark.parametrize("device", ["gpu0", "cuda:99", "nn"])
def test_a_device_that_is_not_there_is_refused(device):
    assert f"--device is '{device}'" in refused("doctor", "--device", device)
