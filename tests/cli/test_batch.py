"""Many files, here or on a Dask cluster."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import voxloom as vl
from tests.cli.helpers import local_cluster, refused, run
from tests.io.helpers import survey


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vl.write("a.ply", np.float32([[0.25, 0, 0], [0.75, 0, 0], [5, 5, 5]]))


@pytest.fixture(params=["here", "on a cluster"])
def where(request):
    if request.param == "here":
        yield []
        return
    with local_cluster() as cluster:
        yield ["--scheduler", cluster.scheduler_address]


def test_one_bad_file_stops_nothing_and_a_second_run_skips_the_finished(tmp_path, where):
    (tmp_path / "bad.ply").write_text("ply\n")
    survey(tmp_path / "c.las")
    command = ["downsample", "a.ply", "bad.ply", "c.las", "out", "--voxel-size", 1, "--format", "pcd", *where]
    result = run(*command)
    assert result.exit_code == 1 and result.stdout == "2 done, 0 skipped, 1 failed\nfailed: bad.ply\n"
    assert "c.pcd: this format has no place for the coordinate system" in result.stderr and "cut short" in result.stderr
    assert sorted(os.listdir("out")) == [".voxloom", "a.pcd", "c.pcd"]
    assert vl.read("out/a.pcd").points.tolist() == [[0.5, 0, 0], [5, 5, 5]]

    vl.write("bad.ply", np.eye(3))
    result = run(*command, "--json")
    assert result.exit_code == 0
    assert [file["status"] for file in json.loads(result.stdout)["files"]] == ["skipped", "done", "skipped"]
    os.utime("out/a.pcd", (0, 0))
    assert run(*command).stdout.startswith("1 done, 2 skipped")
    assert run(*command, "--overwrite").stdout.startswith("3 done")
    assert "Wrote 2 points" in run("downsample", "a.ply", "one.ply", "--voxel-size", 1, *where).stdout


def test_outputs_in_a_folder_never_clash_or_replace_inputs(tmp_path):
    (tmp_path / "more").mkdir()
    vl.write("more/a.ply", np.eye(3))
    (tmp_path / "more/folder.ply").mkdir()
    assert "both become" in refused("downsample", "a.ply", "more", "out/", "--voxel-size", 1)
    assert "--overwrite" in refused("downsample", "more", "more", "--voxel-size", 1)
    assert "--format" in refused("downsample", "a.ply", "b.ptx", "out/", "--voxel-size", 1)
    vl.write("b.ply", np.eye(3))
    assert "need a folder" in refused("downsample", "a.ply", "more/a.ply", "b.ply", "--voxel-size", 1)
    assert run("downsample", "more", "out", "--voxel-size", 1).exit_code == 0
    assert sorted(os.listdir("out")) == [".voxloom", "a.ply"]


def batch(source="a.ply", folder="out/", *options, size=1):
    [file] = json.loads(run("downsample", source, folder, "--voxel-size", size, "--json", *options).stdout)["files"]
    return file.get("error", file["status"])


def change_unnoticeably(path):
    """Alter the last value, but neither the file's size nor its date."""
    before = os.stat(path)
    while os.stat(path).st_ctime_ns == before.st_ctime_ns:
        Path(path).write_bytes(Path(path).read_bytes()[:-4] + np.float32(77).tobytes())
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_only_the_same_work_is_skipped(monkeypatch):
    assert [batch(), batch(), batch(size=8), batch(size=8)] == ["done", "skipped", "done", "skipped"]
    assert len(vl.read("out/a.ply")) == 1
    assert batch("a.ply", "out/", "--keep-original", size=8) == "done"
    assert batch() == "done"
    change_unnoticeably("a.ply")
    assert batch() == "done" and vl.read("out/a.ply").points.max() == 77
    monkeypatch.setattr(vl, "__version__", "99")
    assert batch() == "done"
    os.remove("out/a.ply")
    assert batch() == "done"


@pytest.mark.parametrize(
    ("meddle", "cause"),
    [
        (lambda: change_unnoticeably("out/a.ply"), "has changed"),
        (lambda: shutil.rmtree("out/.voxloom"), "no record"),
        (lambda: Path("out/.voxloom/a.ply.json").write_text("[1"), "no record"),
        (lambda: batch("north/a.ply", "out/", "--overwrite"), "from ../north/a.ply"),
    ],
)
def test_a_batch_replaces_only_its_own_outputs(meddle, cause):
    os.mkdir("north")
    vl.write("north/a.ply", np.eye(3))
    batch()
    meddle()
    before = Path("out/a.ply").read_bytes()
    for size in (1, 8):
        assert cause in batch(size=size) and Path("out/a.ply").read_bytes() == before
    assert batch("a.ply", "out/", "--overwrite") == "done"


def test_a_copy_of_the_outputs_is_still_known():
    batch()
    shutil.copytree("out", "copy", copy_function=shutil.copy)
    assert batch("a.ply", "copy/", size=8) == "done"


def test_an_output_is_on_record_even_if_ctrl_c_follows_at_once(monkeypatch):
    def write_and_stop(path, *_):
        vl.write(path, np.eye(3))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("voxloom.processing.streams.save", write_and_stop)
        assert run("downsample", "a.ply", "out/", "--voxel-size", 1).exit_code == 130
    assert batch() == "skipped"
