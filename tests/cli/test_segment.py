import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import voxloom as vl
from tests.cli.helpers import local_cluster
from tests.segmentation.reference import BUSH, GROUND, WALL, share_right, yard, yard_model
from voxloom.cli import app
from voxloom.segmentation import train

CLOUD = yard(1)


def run(line):
    return CliRunner().invoke(app, ["segment", "--device", "cpu", *line.split()])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yard_model().save("model")
    np.save("scan.npy", CLOUD.points)
    np.save("truth.npy", CLOUD.attributes["label"])
    np.save("short.npy", CLOUD.attributes["label"][1:])
    Path("cut").write_bytes(Path("model").read_bytes()[:-1])


def test_it_labels_scores_and_draws():
    facts = json.loads(run("model scan.npy -o out.ply --labels truth.npy --plot out.png --json").stdout)
    out = vl.read("out.ply")
    np.testing.assert_array_equal(out.points, CLOUD.points)
    assert facts["accuracy"] == pytest.approx(share_right(out.attributes["label"], CLOUD)) and facts["accuracy"] > 0.95
    assert set(facts["iou"]) == {str(code) for code in (BUSH, GROUND, WALL)}
    with Image.open("out.png") as picture:
        assert (np.asarray(picture)[..., :3] < 250).any(-1).mean() > 0.02


def test_without_true_labels_nothing_is_scored():
    result = run("model scan.npy -o out.ply")
    assert "1,500 points" in result.stdout and "Accuracy" not in result.stdout and not result.stderr


def test_a_scan_is_scored_against_its_own_labels_and_keeps_them():
    truth = CLOUD.attributes["label"].astype(np.int16)
    truth[:150] = 7
    vl.write("own.ply", vl.PointCloud(CLOUD.points, attributes={"label": truth}))
    result = run("model own.ply -o out.ply")
    out = vl.read("out.ply").attributes
    assert f"{(out['label'] == truth).mean():.1%}" in result.stdout and "IoU of 7" in result.stdout
    assert "kept as 'original_label'" in result.stderr and out["label"].dtype == np.int16
    np.testing.assert_array_equal(out["original_label"], truth)


@pytest.mark.parametrize("suffix", ["ply", "laz", "csv"])
def test_predictions_are_never_the_truth(suffix):
    run(f"model scan.npy -o once.{suffix} --views 1")
    assert "accuracy" not in json.loads(run(f"model once.{suffix} -o twice.{suffix} --views 2 --json").stdout)
    assert "accuracy" not in json.loads(run(f"model twice.{suffix} -o thrice.ply --views 1 --json").stdout)
    result = run(f"model scan.npy -o out.ply --labels once.{suffix}")
    cause = "every label is 0" if suffix == "laz" else "a model's predictions"  # LAS always has a classification
    assert cause in result.stderr and "Accuracy" not in result.stdout


def test_true_labels_still_count_once_predictions_have_their_name_but_not_at_withheld_points(monkeypatch):
    monkeypatch.setattr("voxloom.processing.streams.CHUNK_ROWS", 400)
    truth, withheld = np.where(np.arange(1500) % 2, 7, CLOUD.attributes["label"]), np.arange(1500) % 5 == 0
    vl.write("own.npy", vl.PointCloud(CLOUD.points, attributes={"label": truth, "withheld": withheld}))
    run("model own.npy -o once.npy --views 1")
    facts, out = json.loads(run("model once.npy -o out.npy --views 1 --json").stdout), vl.read("out.npy").attributes
    assert facts["truth"] == "original_label" and facts["accuracy"] == (out["label"] == truth)[~withheld].mean() > 0.4
    assert not out["label"][withheld].any() and not out["label_confidence"][withheld].any()


def test_a_batch_is_redone_for_another_model_of_the_same_name():
    line = "model scan.npy -o done/ --views 1"
    assert run(line).stdout.startswith("1 done") and run(line).stdout.startswith("0 done")
    train(CLOUD.with_attribute("label", np.full(1500, 9)), steps=1, device="cpu").save("model")
    assert run(line).stdout.startswith("1 done") and set(vl.read("done/scan.npy").attributes["label"]) == {9}


def test_las_files_lose_nothing():
    attributes = {"gps_time": np.arange(1500) / 7, "classification": np.ones(1500, np.uint8)}
    vl.write("in.laz", vl.PointCloud(CLOUD.points + np.array([5e5, 4e6, 100]), attributes=attributes, crs="EPSG:26910"))
    result = run("model in.laz -o out.laz")
    assert not result.stderr and "Accuracy" not in result.stdout  # class 1 is "unclassified", and unknown to the model
    before, after = vl.read("in.laz"), vl.read("out.laz")
    assert after.crs == before.crs and share_right(after.attributes["label"], CLOUD) > 0.95
    np.testing.assert_array_equal(after.points, before.points)
    for name, values in before.attributes.items():
        np.testing.assert_array_equal(after.attributes[name], values, strict=True)


def test_a_bad_file_does_not_stop_the_rest_and_finished_ones_are_skipped():
    line = "model truth.npy scan.npy -o done --format ply --attribute kind --json"
    for expected in ((1, 0, 1), (0, 1, 1)):
        result = run(line)
        summary = json.loads(result.stdout)
        assert (summary["done"], summary["skipped"], summary["failed"]) == expected
        assert result.exit_code == 1 and "truth.npy" in result.stderr
    assert share_right(vl.read("done/scan.ply").attributes["kind"], CLOUD) > 0.95


def test_on_a_dask_cluster():
    with local_cluster(processes=False) as cluster:
        result = run(f"model scan.npy -o out.ply --labels truth.npy --scheduler {cluster.scheduler_address}")
    assert "Accuracy" in result.stdout and share_right(vl.read("out.ply").attributes["label"], CLOUD) > 0.95


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent scan.npy -o out.ply", "absent: No such file"),
        ("cut scan.npy -o out.ply", "cut short or damaged"),
        ("cut scan.npy short.npy -o folder", "cut short or damaged"),
        ("model absent.ply -o out.ply", "absent.ply: No such file"),
        ("model scan.npy -o out.ply --labels short.npy", "number 1,499, but there are 1,500 points"),
        ("model scan.npy -o scan.npy", "also an input"),
        ("model scan.npy -o short.npy", "exists already"),
        ("model scan.npy -o out.ply --plot cut", "exists already"),
        ("model scan.npy -o out.ply --scale 0", "scale is 0"),
        ("model scan.npy -o out.doc", "no known format"),
        ("model scan.npy -o out.bin", "no place for labels"),
        ("model scan.npy short.npy -o folder --format pts", "no place for labels. Choose another with --format"),
        ("model scan.npy -o out.ply --format las", "--format is for a folder"),
        ("model scan.npy -o out.ply --attribute=", "--attribute is empty"),
        ("model scan.npy -o out.ply --plot out.jpg", "ends in .png"),
        ("model scan.npy short.npy -o folder --labels truth.npy", "for one scan"),
    ],
)
def test_errors_are_one_line_and_write_nothing(tmp_path, line, message):
    before = set(tmp_path.iterdir())
    result = run(line)
    assert result.exit_code == 1 and message in result.stderr and result.stderr.count("\n") == 1
    assert set(tmp_path.iterdir()) == before
