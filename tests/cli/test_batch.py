"""Many files, here or on a Dask cluster."""

import json
import os
import signal
import socket
import time

import numpy as np
import pytest

import voxloom as vl
from tests.cli.helpers import refused, run, writing
from tests.io.helpers import survey


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vl.write("a.ply", np.float32([[0.25, 0, 0], [0.75, 0, 0], [5, 5, 5]]))


def local_cluster():
    from distributed import LocalCluster

    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    return LocalCluster(n_workers=1, threads_per_worker=3, **settings)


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
    monkeypatch.setattr("voxloom.cli.cluster._CONNECT_SECONDS", 0.5)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        assert address in refused("downsample", "a.ply", "out/", "--voxel-size", 1, "--scheduler", address)
    assert "is empty" in refused("downsample", "a.ply", "out/", "--voxel-size", 1, "--scheduler", "")


def test_outputs_in_a_folder_never_clash_or_replace_inputs(tmp_path):
    (tmp_path / "more").mkdir()
    vl.write("more/a.ply", np.eye(3))
    (tmp_path / "more/folder.ply").mkdir()
    assert "both become" in refused("downsample", "a.ply", "more", "out/", "--voxel-size", 1)
    assert "--overwrite" in refused("downsample", "more", "more", "--voxel-size", 1)
    vl.write("b.ply", np.eye(3))
    assert "need a folder" in refused("downsample", "a.ply", "more/a.ply", "b.ply", "--voxel-size", 1)
    assert run("downsample", "more", "out", "--voxel-size", 1).exit_code == 0 and os.listdir("out") == ["a.ply"]


def test_a_cluster_begins_no_file_after_ctrl_c_and_its_loss_is_one_line():
    vl.write("a.ply", np.random.default_rng(0).random((400_000, 3), np.float32))
    names = ["a.ply", "b.ply", "c.ply", "d.ply", "e.ply", "f.ply"]
    for name in names[1:]:
        os.link("a.ply", name)
    with local_cluster() as cluster:
        command = ["downsample", *names, "--voxel-size", 1e-3, "--format", "csv", "--scheduler"]
        with writing("out", *command, cluster.scheduler_address, "-o", "out") as process:
            process.send_signal(signal.SIGINT)
            assert (process.stderr.read().splitlines()[-1], process.wait()) == ("interrupted", 130)
        with cluster.get_client() as client:
            while any(client.run(lambda dask_worker: dask_worker.state.executing_count).values()):
                time.sleep(0.05)
        assert len(os.listdir("out")) < 3  # though each of the three threads had been handed a file
        process = writing("more", *command, cluster.scheduler_address, "-o", "more")
    with process:
        said = process.stderr.read()
    assert process.returncode == 1 and "has gone away" in said.splitlines()[-1] and "Traceback" not in said
