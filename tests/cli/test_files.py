"""`info`, `convert`, `downsample` and `doctor`, and what all commands share."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from typer.testing import CliRunner

import voxloom as vl
from tests.io.helpers import las_settings, lists, survey
from voxloom.cli import COMMANDS, app
from voxloom.cli.clouds import check_lengths


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def refused(*arguments):
    """Return the one line of a command that must fail."""
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    assert line.startswith("error: ")
    return line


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


def test_convert_keeps_what_it_can_and_warns_of_the_rest(tmp_path):
    source = survey(tmp_path / "a.las", point_format=7, version="1.4")
    assert run("convert", source, "b.laz").stderr == ""
    assert las_settings("b.laz") == las_settings(source)
    result = run("convert", source, "b.ply", "--json")
    assert json.loads(result.stdout)["points"] == 300 and "coordinate system" in result.stderr
    assert all(line.startswith("warning: b.ply: ") for line in result.stderr.splitlines())


def test_convert_takes_the_options_that_settle_a_text_file(tmp_path):
    (tmp_path / "a.txt").write_text("1\t20,125\t10,125\t3,125\n")
    run(
        "convert",
        "a.txt",
        "a.las",
        "--columns",
        "id,y,x,z",
        "--decimal",
        ",",
        "--delimiter",
        "tab",
        "--crs",
        "EPSG:32633",
    )
    cloud = vl.read("a.las")
    assert cloud.points.tolist() == [[10.125, 20.125, 3.125]] and "UTM zone 33N" in cloud.crs


def test_a_missing_package_is_named_with_its_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "lzf", None)
    assert "pip install python-neo-lzf" in refused("convert", "a.ply", "b.pcd", "--encoding", "compressed")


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


@pytest.mark.parametrize("size", [2.5, 0.0005])
def test_downsample_keeps_a_las_header_and_can_keep_its_records(tmp_path, size):
    import laspy

    source = survey(tmp_path / "a.las", point_format=7, version="1.4")
    original = laspy.read(source)
    for options in ([], ["--keep-original"]):
        assert run("downsample", source, "-o", "b.laz", "--voxel-size", size, *options).stderr == ""
        assert las_settings("b.laz") == las_settings(source)
        assert len(laspy.read("b.laz")) == len(np.unique(np.floor(original.xyz / size), axis=0))
    rows = [row.tobytes() for row in original.points.array]
    kept = [rows.index(row.tobytes()) for row in laspy.read("b.laz").points.array]
    assert kept == sorted(set(kept))


def test_downsample_refuses_what_has_no_meaning(tmp_path):
    assert "Degrees" in refused("downsample", survey(tmp_path / "a.las", crs="EPSG:4326"), "b.las", "--voxel-size", 1)
    assert "only path" in refused("downsample", "a.ply", "--voxel-size", 1)
    for size in ("0", "-1", "nan", "inf"):
        assert "--voxel-size" in refused("downsample", "a.ply", "b.ply", "--voxel-size", size)


def test_clouds_in_different_coordinate_systems_are_refused_with_both_names():
    clouds = {f"{code}.las": vl.PointCloud(np.eye(3), crs=f"EPSG:{code}") for code in (26910, 2903)}
    with pytest.raises(ValueError, match=r"26910\.las is in .*zone 10N.*metre.*2903\.las is in .*US survey foot"):
        check_lengths(clouds)


@pytest.fixture(params=["here", "on a cluster"])
def where(request):
    if request.param == "here":
        yield []
        return
    from distributed import LocalCluster

    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=2, **settings) as cluster:
        yield ["--scheduler", cluster.scheduler_address]


def test_one_bad_file_stops_nothing_and_a_second_run_skips_the_finished(tmp_path, where):
    (tmp_path / "bad.ply").write_text("ply\n")
    survey(tmp_path / "c.las")
    command = ["downsample", "a.ply", "bad.ply", "c.las", "out", "--voxel-size", 1, "--format", "pcd", *where]
    result = run(*command)
    assert result.exit_code == 1 and result.stdout == "2 done, 0 skipped, 1 failed\nfailed: bad.ply\n"
    assert "c.pcd: this format has no place for the coordinate system" in result.stderr and "cut short" in result.stderr
    assert sorted(os.listdir("out")) == ["a.pcd", "c.pcd"]
    assert vl.read("out/a.pcd").points.tolist() == [[0.5, 0, 0], [5, 5, 5]]

    vl.write("bad.ply", np.eye(3))
    result = run(*command, "--json")
    assert result.exit_code == 0
    assert [file["status"] for file in json.loads(result.stdout)["files"]] == ["skipped", "done", "skipped"]
    os.utime("out/a.pcd", (0, 0))
    assert run(*command).stdout.startswith("1 done, 2 skipped")
    assert run(*command, "--overwrite").stdout.startswith("3 done")
    assert "Wrote 2 points" in run("downsample", "a.ply", "one.ply", "--voxel-size", 1, *where).stdout


def test_a_scheduler_that_does_not_answer_is_named(monkeypatch):
    monkeypatch.setattr("voxloom.cli.batch._CONNECT_SECONDS", 0.5)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        assert address in refused("downsample", "a.ply", "out/", "--voxel-size", 1, "--scheduler", address)


def test_outputs_in_a_folder_never_clash_or_replace_inputs(tmp_path):
    (tmp_path / "more").mkdir()
    vl.write("more/a.ply", np.eye(3))
    assert "both become" in refused("downsample", "a.ply", "more", "out/", "--voxel-size", 1)
    assert "--overwrite" in refused("downsample", "more", "more", "--voxel-size", 1)
    vl.write("b.ply", np.eye(3))
    assert "need a folder" in refused("downsample", "a.ply", "more/a.ply", "b.ply", "--voxel-size", 1)
    assert run("downsample", "more", "out", "--voxel-size", 1).exit_code == 0 and os.listdir("out") == ["a.ply"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_write_leaves_no_file(tmp_path, stop):
    vl.write("a.ply", np.random.default_rng(0).random((2_000_000, 3), np.float32))
    # A shell has background jobs, and so perhaps this test, ignore Ctrl-C.
    script = "import signal, voxloom.cli; signal.signal(2, signal.default_int_handler); voxloom.cli.main()"
    with subprocess.Popen(
        [sys.executable, "-c", script, "convert", "a.ply", "b.csv"], stderr=subprocess.PIPE
    ) as process:
        while process.poll() is None and len(os.listdir()) == 1:
            time.sleep(0.01)
        process.send_signal(stop)
        assert (process.stderr.read(), process.wait()) == (b"interrupted\n", 130)
    assert os.listdir() == ["a.ply"]


def test_doctor_reports_the_setting(tmp_path, monkeypatch):
    monkeypatch.setenv("VOXLOOM_CACHE_DIR", str(tmp_path / "cache"))
    report = json.loads(run("doctor", "--json").stdout)
    assert report["versions"]["numpy"] == np.__version__ and report["threads"] == vl.get_num_threads()
    assert report["vector_bits"] in (128, 256, 512) and "cpu" in report["devices"]
    assert report["cache"] == {"folder": str(tmp_path / "cache"), "writable": True, "kernels": 0, "bytes": 0}
    monkeypatch.setenv("VOXLOOM_CACHE_DIR", str(tmp_path / "a.ply/cache"))
    assert "not writable" in run("doctor").stdout


def test_doctor_compiles_every_family():
    seconds = json.loads(run("doctor", "--compile", "--device", "cpu", "--json").stdout)["compile_seconds"]
    assert [name.split()[0] for name in seconds] == ["voxels", "sparse", "neighbours", "registration"]


@pytest.mark.parametrize("device", ["gpu0", "cuda:99", "nn"])
def test_a_device_that_is_not_there_is_refused(device):
    assert f"--device is '{device}'" in refused("doctor", "--device", device)
