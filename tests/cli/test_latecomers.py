"""A file that appears at an output's path while a command works."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import voxloom as vl
from tests.cli.helpers import run
from tests.registration import sites
from voxloom.io import reading
from voxloom.segmentation import Model, train

SCANS = sites.dunes(2).scans
BATCH = ("downsample", "a.ply", "out/", "--voxel-size")


@pytest.fixture(autouse=True)
def _scans(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, points in zip(("a.ply", "b.ply"), SCANS):
        vl.write(name, vl.PointCloud(points, attributes={"label": np.where(points[:, 2] < 0, 2, 6).astype(np.uint8)}))


def meanwhile(monkeypatch, *names, error=None):
    """Have somebody else write some files as soon as the command looks at its input."""

    def check_signature(*_):
        for name in names:
            Path(name).write_text("theirs")
        if error:
            raise error

    monkeypatch.setattr(reading, "check_signature", check_signature)


@pytest.mark.parametrize(
    ("line", "outputs"),
    [
        ("convert a.ply c.ply", "c.ply"),
        ("downsample a.ply c.ply --voxel-size 1", "c.ply"),
        ("register a.ply b.ply -o c.ply --plot c.png --device cpu", "c.ply c.png"),
        ("merge a.ply b.ply -o c.ply --device cpu", "c.ply c.poses.json c.links.csv"),
        ("train a.ply -o c.safetensors --steps 1 --device cpu", "c.safetensors"),
        ("segment model a.ply -o c.ply --plot c.png --views 1 --device cpu", "c.ply c.png"),
    ],
)
def test_neither_that_file_nor_the_work_is_lost(monkeypatch, line, outputs):
    if "model" in line:
        train(vl.read("a.ply"), steps=1, device="cpu").save("model")
    meanwhile(monkeypatch, *outputs.split())
    result = run(*line.split())
    assert (result.exit_code, result.stdout) == (1, "")
    message = result.stderr.splitlines()[-1]
    meanwhile(monkeypatch)
    for name in outputs.split():
        [spare] = Path().glob(name.replace(".", "-*.", 1))
        assert Path(name).read_text() == "theirs" and name in message and spare.name in message
        opener = {".ply": vl.read, ".png": lambda path: Image.open(path).verify() is None, ".safetensors": Model.load}
        assert opener.get(spare.suffix, os.path.getsize)(spare)


def test_overwrite_replaces_it(monkeypatch):
    meanwhile(monkeypatch, "c.ply")
    assert run("convert", "a.ply", "c.ply", "--overwrite").exit_code == 0
    assert Path("c.ply").read_bytes() == Path("a.ply").read_bytes() and len(os.listdir()) == 3


@pytest.mark.parametrize("redone", [False, True])
@pytest.mark.parametrize("error", [None, ValueError("damaged")])
def test_a_batch_keeps_it_and_never_takes_it_for_its_own(monkeypatch, redone, error):
    if redone:
        run(*BATCH, 2)
    meanwhile(monkeypatch, "out/a.ply", error=error)
    assert "1 failed" in run(*BATCH, 1).stdout
    meanwhile(monkeypatch)
    for size in (1, 3):
        assert "1 failed" in run(*BATCH, size).stdout and Path("out/a.ply").read_text() == "theirs"
    assert len(list(Path("out").glob("a-*.ply"))) == (error is None)
