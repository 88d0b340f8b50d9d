"""What is particular to a Dask cluster: workers that die, are missing, or have several threads."""

import json
import os
import signal
import socket
import time
from pathlib import Path

import numpy as np
import pytest

import voxloom as vl
from tests.cli.helpers import local_cluster, refused, run, writing
from voxloom.cli.cluster import run_on_cluster


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vl.write("a.ply", np.eye(3))


def test_a_scheduler_that_does_not_answer_is_named(monkeypatch):
    monkeypatch.setattr("voxloom.cli.cluster._CONNECT_SECONDS", 0.5)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        assert address in refused("downsample", "a.ply", "out/", "--voxel-size", 1, "--scheduler", address)
    assert "is empty" in refused("downsample", "a.ply", "out/", "--voxel-size", 1, "--scheduler", "")


def test_a_cluster_without_workers_is_given_up_on():
    with local_cluster(n_workers=0) as cluster:
        where = ["--scheduler", cluster.scheduler_address, "--wait", 0.1]
        result = run("downsample", "a.ply", "out/", "--voxel-size", 1, *where)
    assert result.exit_code == 1 and "has had no worker for 0.1 seconds" in result.stderr


@pytest.mark.slow
def test_only_the_file_that_kills_its_worker_fails_and_each_has_the_workers_threads(monkeypatch):
    def attempt(source, output):
        first_time = not output.exists()
        output.touch()
        if source.name == "deadly" or (source.name == "unlucky" and first_time):
            os._exit(1)
        return {"status": "done", "threads": vl.get_num_threads()}

    monkeypatch.delenv("VOXLOOM_NUM_THREADS", raising=False)
    pairs = [(Path(name), Path(f"{name}.out")) for name in ("deadly", "sound", "unlucky", "also sound")]
    with local_cluster() as cluster:
        outcomes = dict(run_on_cluster(attempt, pairs, cluster.scheduler_address, 120))
    assert list(outcomes) == [1, 3, 0, 2] and "worker died" in outcomes.pop(0)["error"]
    assert all(outcome == {"status": "done", "threads": 3} for outcome in outcomes.values())


def test_tasks_do_not_pile_up():
    pairs, held = [(Path("a"), Path("b"))] * 40, []
    with local_cluster(processes=False) as cluster:
        for _ in run_on_cluster(lambda *_: {"status": "done"}, pairs, cluster.scheduler_address, 120):
            held.append(len(cluster.scheduler.tasks))
    assert len(held) == 40 and max(held) <= 3


@pytest.mark.slow
def test_a_cluster_begins_no_file_after_ctrl_c_and_its_loss_is_one_line():
    vl.write("a.ply", np.random.default_rng(0).random((400_000, 3), np.float32))
    names = ["a.ply", "b.ply", "c.ply", "d.ply", "e.ply", "f.ply"]
    for name in names[1:]:
        os.link("a.ply", name)
    with local_cluster() as cluster:
        options = ["--voxel-size", 1e-3, "--format", "csv", "--scheduler", cluster.scheduler_address]
        with writing("out", "downsample", *names, *options, "-o", "out") as process:
            process.send_signal(signal.SIGINT)
            assert (process.stderr.read().splitlines()[-1], process.wait()) == ("interrupted", 130)
        with cluster.get_client() as client:
            while any(client.run(lambda dask_worker: dask_worker.state.executing_count).values()):
                time.sleep(0.05)
        assert len(list(Path("out").glob("*.csv"))) < 3
        assert json.loads(run("downsample", "a.ply", *options, "-o", "out", "--json").stdout)["skipped"] == 1
        process = writing("more", "downsample", *names, *options, "-o", "more")
    with process:
        said = process.stderr.read()
    assert process.returncode == 1 and "has gone away" in said.splitlines()[-1] and "Traceback" not in said
