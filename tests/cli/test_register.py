"""`voxloom register`."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.spatial.transform import Rotation
from typer.testing import CliRunner

import voxloom as vl
from tests.registration import scenes, sites
from voxloom.cli import app
from voxloom.processing.scans import sample_scan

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
    fields = [field.name for field in dataclasses.fields(vl.registration.Registration)]
    assert list(json.loads(text)) == [*fields, "shift", "angle_degrees", "unit"]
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


def test_a_source_in_any_frame_is_found_unless_the_search_is_off(run, tmp_path):
    site = sites.dunes(2).scrambled()
    source, target = map(vl.PointCloud, site.scans[::-1])
    assert_refused(run(source, target, "-o", "aligned.ply", "--no-search"), "nothing was moved", tmp_path)
    assert (
        site.errors(np.array([np.eye(4), json.loads(run(source, target, "--json").stdout)["T_target_source"]]))[1][1]
        < 0.1
    )


def test_an_unreliable_pose_is_explained_and_moves_nothing(run, tmp_path):
    clouds = [vl.PointCloud(sites.dunes(1, seed=seed).scans[0]) for seed in range(2)]
    result = run(*clouds, "-o", "aligned.ply", "--json")
    assert json.loads(result.stdout)["status"] == "unreliable"
    assert_refused(result, json.loads(result.stdout)["reason"], tmp_path)


def test_the_report_is_about_the_site_and_not_the_origin_of_the_map(run):
    """The source lies 0.2 m too far east, turned 0.5° about its middle, with heights in feet and a stray row."""
    target, source = sites.dunes(2).scans
    middle = source.mean(0)
    displaced = scenes.moved(scenes.pose((0.3, 0, 0.4), (0.2, 0, 0)), source - middle) + middle
    to_file = np.array([1, 1, 3937 / 1200])
    clouds = [(points + scenes.UTM) * to_file for points in (np.r_[displaced, [(9e3, 0, 0)]], target)]
    result = run(*(vl.PointCloud(points, crs="EPSG:26910+6360") for points in clouds), "-o", "a.las", suffix=".las")
    figures = re.search(
        r"Shift +(\S+) m .*Rotation +(\S+) degrees.*Overlap +(\d+)%.*Distance +(\S+) m ", result.stdout, re.S
    )
    assert (np.abs(np.array(figures.groups(), float) - (0.2, 0.5, 62, 0.004)) < (0.002, 0.03, 10, 0.003)).all()
    assert_allclose(vl.read("a.las").points[:-1] / to_file - scenes.UTM, source, atol=0.006)
    printed = np.array(result.stdout.split()[-16:], float).reshape(4, 4)
    assert_allclose(scenes.moved(printed, clouds[0]), vl.read("a.las").points, atol=0.002)


def test_withheld_points_are_moved_but_not_matched(run):
    ghost = np.r_[ROOM.source.points, ROOM.target.points, ROOM.target.points]
    source = vl.PointCloud(ghost, attributes={"withheld": np.uint8(np.arange(9000) >= 3000)})
    assert run(source, vl.PointCloud(ROOM.target.points), "-o", "aligned.las", suffix=".las").exit_code == 0
    assert_allclose(vl.read("aligned.las").points, scenes.moved(ROOM.truth, ghost), atol=5e-3)


def test_splats_and_viewpoints_turn_with_their_points(run):
    turns = {f"rot_{at}": np.full(3000, at == 0, np.float32) for at in range(4)}
    splats = turns | {name: np.zeros(3000, np.float32) for name in ("opacity", "scale_0", "scale_1", "scale_2")}
    run(vl.PointCloud(ROOM.source.points, attributes=splats), ROOM.target, "-o", "aligned.ply")
    w, *xyz = (vl.read("aligned.ply").attributes[name][0] for name in turns)
    assert_allclose(Rotation.from_quat([*xyz, w]).as_matrix(), ROOM.truth[:3, :3], atol=2e-3)
    run(*ROOM[:2], suffix=".pcd")
    Path("seen.pcd").write_bytes(Path("source.pcd").read_bytes().replace(b"VIEWPOINT 0 0 0", b"VIEWPOINT 2 1 1"))
    CliRunner().invoke(app, ["register", "seen.pcd", "target.pcd", "-o", "aligned.pcd"])
    viewpoint = re.search(rb"VIEWPOINT (.*)", Path("aligned.pcd").read_bytes())[1].decode().split()
    assert_allclose(np.array(viewpoint[:3], float), scenes.moved(ROOM.truth, np.array([2, 1, 1])), atol=5e-3)


def test_the_faces_of_a_mesh_are_kept(run):
    run(*ROOM[:2])
    header = ["ply", "format ascii 1.0", "element vertex 3000", *(f"property float {axis}" for axis in "xyz")]
    header += ["element face 1", "property list uchar int vertex_indices", "end_header"]
    np.savetxt("mesh.ply", ROOM.source.points, header="\n".join(header), footer="3 0 1 2", comments="")
    CliRunner().invoke(app, ["register", "mesh.ply", "target.ply", "-o", "aligned.ply"])
    assert b"element face 1\n" in Path("aligned.ply").read_bytes()


@pytest.mark.parametrize("option", ["-o", "--plot"])
def test_an_existing_file_is_replaced_only_when_asked(run, option):
    path = Path("old.ply" if option == "-o" else "old.png")
    path.write_text("mine")
    assert "--overwrite" in run(*ROOM[:2], option, str(path)).stderr and path.read_text() == "mine"
    assert run(*ROOM[:2], option, str(path), "--overwrite").exit_code == 0 and path.stat().st_size > 1000


def test_the_sample_is_even_and_does_not_depend_on_the_chunks():
    cloud = vl.PointCloud(np.arange(30000.0).reshape(-1, 3))

    def sample(rows):
        chunks = [cloud.select(slice(start, start + rows)) for start in range(0, 10000, rows)]
        return sample_scan("", chunks, 1000).sample.points

    assert_array_equal(sample(70), sample(10000))
    assert len(sample(70)) == 1000 and np.ptp(np.histogram(sample(70), 5)[0]) < 200


def test_fails_without_overlap(run, tmp_path):
    apart = ROOM.source.transform(scenes.pose(shift=(30, 0, 0)))
    assert_refused(
        run(apart, ROOM.target, "-o", "aligned.ply", "--plot", "fit.png", "--no-search"), "do not overlap", tmp_path
    )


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
