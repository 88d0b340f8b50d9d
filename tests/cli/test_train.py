import json

import numpy as np
import pytest
from typer.testing import CliRunner

import voxloom as vl
from tests.segmentation.reference import BUSH, GROUND, WALL, yard
from voxloom.cli import app
from voxloom.segmentation import Model


def run(line):
    return CliRunner().invoke(app, ["train", "--steps", "1", "--device", "cpu", *line.split()])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cloud = yard(0, 300)
    vl.write("labelled.ply", vl.PointCloud(cloud.points, attributes={"label": cloud.attributes["label"].astype("i4")}))
    vl.write("kinds.ply", vl.PointCloud(cloud.points, attributes={"kind": np.arange(300, dtype="f4") % 3}))
    np.save("bare.npy", cloud.points)
    np.save("labels.npy", np.full((300, 1), 9))
    np.save("zeros.npy", np.zeros(300))
    np.save("empty.npy", np.zeros((0, 3)))
    np.full(300, 40 + (3 << 16), "<u4").tofile("scan.label")


def test_labels_from_an_attribute():
    result = run("labelled.ply -o model --voxel-size 0.5 --json")
    facts, model = json.loads(result.stdout), Model.load("model")
    assert facts["classes"] == list(model.classes) == [BUSH, GROUND, WALL]
    assert (facts["steps"], facts["voxel_size"], model.voxel_size) == (1, 0.5, 0.5)
    assert "1, 2\n" in run("kinds.ply -o other --attribute kind").stdout


def test_the_attribute_with_the_labels_is_no_input():
    cloud = yard(0, 300)
    vl.write("a.pcd", vl.PointCloud(cloud.points, attributes={"intensity": cloud.attributes["label"].astype("f4")}))
    assert json.loads(run("a.pcd -o model --attribute intensity --json").stdout)["inputs"] == []


def test_a_folder_of_scans(tmp_path):
    (tmp_path / "scans").mkdir()
    (tmp_path / "labelled.ply").rename("scans/A.PLY")
    assert json.loads(run("scans -o model --json").stdout)["classes"] == [BUSH, GROUND, WALL]


def test_a_label_file_for_each_scan():
    result = run("bare.npy labelled.ply --labels labels.npy --labels scan.label -o model")
    assert result.exit_code == 0 and Model.load("model").classes == (9, 40)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent.ply -o model", "absent.ply: No such file"),
        ("bare.npy -o model", "bare.npy: it has no attribute 'label' or 'classification'"),
        ("empty.npy -o model", "empty.npy: it holds no points"),
        ("bare.npy bare.npy --labels labels.npy -o model", "2 scan(s) and 1 --labels"),
        ("bare.npy --labels bare.npy -o model", "shape (300, 3)"),
        ("bare.npy --labels zeros.npy -o model", "every label is 0"),
        ("bare.npy --labels scan.label -o scan.label", "also an input"),
        ("labelled.ply -o scan.label", "exists already"),
        ("labelled.ply -o absent/model", "no folder absent"),
        ("labelled.ply -o model --voxel-size -1", "Pass a length"),
        ("labelled.ply -o model --voxel-size 200", "no cloud is wider than one voxel"),
        ("labelled.ply -o kinds.ply", "a point cloud's name"),
    ],
)
def test_errors_are_one_line_and_write_nothing(tmp_path, line, message):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = run(line)
    assert result.exit_code == 1 and message in result.stderr and result.stderr.count("\n") == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
