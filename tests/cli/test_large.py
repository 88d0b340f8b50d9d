"""Files that take many chunks: results, progress, and what is left after a failure."""

import errno
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

import voxloom as vl
from tests.cli.helpers import refused, run
from tests.io.helpers import survey
from voxloom.cli import output


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TMPDIR", raising=False)
    survey(tmp_path / "a.las", point_format=7, version="1.4")


def use_little_memory(monkeypatch):
    monkeypatch.setattr("voxloom.processing.streams.CHUNK_ROWS", 23)
    monkeypatch.setattr("voxloom.processing.voxels._VOXEL_BYTES", 5000)
    monkeypatch.setattr("voxloom.processing.spill._HELD_BYTES", 0)


@pytest.mark.parametrize(
    "line",
    [
        "info a.las",
        "convert a.las b.laz",
        "convert a.las b.ply",
        "downsample a.las b.las --voxel-size 2",
        "downsample a.las b.pcd --voxel-size 2 --keep-original",
    ],
)
def test_results_do_not_depend_on_the_chunks(monkeypatch, line):
    def outcome():
        result, written = run(*line.split(), "--json"), {path: path.read_bytes() for path in Path().glob("b.*")}
        assert result.exit_code == 0 and len(os.listdir()) == 1 + len(written)
        for path in written:
            path.unlink()
        return json.loads(result.stdout), result.stderr, written

    whole = outcome()
    use_little_memory(monkeypatch)
    assert outcome() == whole


def test_degrees_are_judged_by_the_whole_file(monkeypatch):
    use_little_memory(monkeypatch)
    random = np.random.default_rng(0)
    mast = random.uniform((8.5, 47.3, 400), (8.51, 47.31, 440), (60, 3))
    vl.write("degrees.ply", mast)
    vl.write("metres.ply", np.r_[mast, random.uniform(0, 90, (60, 3))])
    assert "longitude" in refused("downsample", "degrees.ply", "b.ply", "--voxel-size", 1)
    assert run("downsample", "metres.ply", "b.ply", "--voxel-size", 1).exit_code == 0


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_one_line_and_leaves_nothing(tmp_path, monkeypatch):
    use_little_memory(monkeypatch)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: open("/dev/full", "r+b"))  # noqa: SIM115
    line = refused("downsample", "a.las", "b.las", "--voxel-size", 0.1)
    assert f"{tmp_path}: {os.strerror(errno.ENOSPC)}" in line and "TMPDIR" in line and os.listdir() == ["a.las"]


def test_each_stage_tells_its_own_time_left(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(output.time, "monotonic", lambda: now)
    with output.progress("a.las") as bar:
        for now, *state in [(20, "reading", 1, 4), (80, "reading", 4, 4), (90, "writing", 1, 10)]:  # noqa: B007
            bar.report(*state)
    assert capsys.readouterr().err.strip().splitlines() == [
        "a.las: 25%, reading, 0:01:00 left",
        "a.las: 100%, reading, 0:00:00 left",
        "a.las: 10%, writing, 0:01:30 left",
    ]
