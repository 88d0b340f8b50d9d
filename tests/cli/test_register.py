"""`voxloom register`."""

import dataclasses
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from typer.testing import CliRunner

import voxloom as vl
from tests.registration import scenes
from voxloom.cli import app

ROOM = scenes.room(3000)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Write two clouds into an empty folder, and register them."""
    monkeypatch.chdir(tmp_path)

    def invoke(source, target, *arguments, suffix=".ply"):
        names = [f"source{suffix}", f"target{suffix}"]
        for name, cloud in zip(names, (source, target)):
            vl.write(name, cloud)
        return CliRunner().invoke(app, ["register", *names, "--device", "cpu", *arguments])

    return invoke


def assert_refused(result, text, folder):
    assert result.exit_code == 1 and text in result.stderr and len(result.stderr.strip().splitlines()) == 1
    assert {path.stem for path in folder.iterdir()} <= {"source", "target"}


def test_prints_the_pose_and_draws_it(run):
    result = run(*ROOM[:2], "--plot", "fit.png")
    assert result.exit_code == 0 and "converged" in result.stdout and not result.stderr.count("warning")
    assert_allclose(np.array(result.stdout.split()[-16:], float).reshape(4, 4), ROOM.truth, atol=2e-3)
    with Image.open("fit.png") as picture:
        assert picture.width > picture.height


def test_json_has_the_result_and_serves_as_a_start(run, tmp_path):
    text = run(*ROOM[:2], "--json").stdout
    assert list(json.loads(text)) == [field.name for field in dataclasses.fields(vl.registration.Registration)]
    (tmp_path / "pose.json").write_text(text)
    np.savetxt("pose.txt", json.loads(text)["T_target_source"])
    np.save("pose.npy", np.loadtxt("pose.txt"))
    saved = "\ufeff# rough pose\n" + (tmp_path / "pose.txt").read_text().replace(" ", ";").replace(".", ",")
    (tmp_path / "pose.csv").write_text(saved, "utf-8", newline="\r\n")
    for name in ("pose.json", "pose.txt", "pose.npy", "pose.csv"):
        again = json.loads(run(*ROOM[:2], "--json", "--init", name, "--max-iterations", "0").stdout)
        assert_allclose(again["T_target_source"], json.loads(text)["T_target_source"], atol=1e-12)


def test_options_reach_the_function(run):
    arguments = "--method point-to-plane --voxel-size 0.3,none --max-distance 0.6,0.2 --robust tukey,0.3 --lock z,roll"
    printed = json.loads(run(*ROOM[:2], "--json", "--tolerance", "1e-5", *arguments.split()).stdout)
    options = {"voxel_size": (0.3, None), "max_distance": (0.6, 0.2), "robust": ("tukey", 0.3), "lock": ("z", "roll")}
    expected = vl.register(*ROOM[:2], method="point_to_plane", tolerance=1e-5, **options)
    assert_array_equal(printed["T_target_source"], expected.T_target_source)


def test_output_keeps_every_point_and_attribute(run):
    far, codes = ROOM.shifted(scenes.UTM), (np.arange(3000) % 20).astype(np.uint8)
    source, target = (vl.PointCloud(c.points, attributes={"classification": codes}, crs="EPSG:26910") for c in far[:2])
    assert run(source, target, "-o", "aligned.las", suffix=".las").exit_code == 0
    before, after = vl.read("source.las"), vl.read("aligned.las")
    assert_allclose(after.points, scenes.moved(far.truth, before.points), atol=5e-3)
    assert after.crs == before.crs and after.attributes.keys() == before.attributes.keys()
    assert_array_equal(after.attributes["classification"], codes)


@pytest.mark.usefixtures("run")
def test_columns_may_be_named_for_one_of_the_two_files():
    np.savetxt("survey.txt", ROOM.source.points[:, ::-1])
    vl.write("target.ply", ROOM.target)
    result = CliRunner().invoke(app, ["register", "survey.txt", "target.ply", "--columns", "z,y,x", "--json"])
    assert_allclose(json.loads(result.stdout)["T_target_source"], ROOM.truth, atol=2e-3)


def test_warns_of_a_free_direction(run):
    result = run(*scenes.corridor()[:2])
    assert result.exit_code == 0 and "degenerate" in result.stdout
    assert "slide along (1.00, 0.00, 0.00)" in result.stderr


def test_warns_of_a_poor_fit(run):
    result = run(ROOM.source, ROOM.target.select(ROOM.target.points[:, 0] > 1.2))
    assert result.exit_code == 0 and "Poor fit" in result.stderr


def test_fails_without_overlap(run, tmp_path):
    apart = ROOM.source.transform(scenes.pose(shift=(30, 0, 0)))
    assert_refused(run(apart, ROOM.target, "-o", "aligned.ply", "--plot", "fit.png"), "do not overlap", tmp_path)


def test_refuses_two_coordinate_systems_and_degrees(run, tmp_path):
    points = ROOM.target.points
    zones = [vl.PointCloud(points + scenes.UTM, crs=code) for code in ("EPSG:26910", "EPSG:26911")]
    assert_refused(run(*zones, suffix=".las"), "coordinate system", tmp_path)
    degrees = vl.PointCloud(points * (1e-5, 1e-5, 1) + (-123, 44, 100), crs="EPSG:4326")
    assert_refused(run(degrees, degrees, suffix=".las"), "Degrees are not lengths", tmp_path)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["-o", "source.ply"], "also an input"),
        (["--voxel-size", "fine"], "voxel_size is 'fine'"),
        (["--robust", "tukey,-1"], "scale in robust"),
        (["--init", "source.ply"], "not a pose"),
        (["--init", "absent.txt"], "absent.txt"),
    ],
)
def test_bad_options_get_one_line(run, tmp_path, arguments, text):
    assert_refused(run(*ROOM[:2], *arguments), text, tmp_path)


def test_refuses_an_empty_cloud(run, tmp_path):
    assert_refused(run(ROOM.source.select([]), ROOM.target), "no points", tmp_path)
