"""Runs commands in this process, or in one that can be interrupted."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from unittest import mock

from typer.testing import CliRunner

from voxloom.cli import app


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def refused(*arguments):
    """Return the one line of a command that must fail."""
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    assert line.startswith("error: ")
    return line


@contextmanager
def local_cluster(**options):
    from distributed import LocalCluster

    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    options = {"n_workers": 1, "threads_per_worker": 3, "protocol": "tcp://", **addresses, **options}
    with mock.patch.dict(os.environ), LocalCluster(**options) as cluster:  # Dask sets its workers' variables here too
        yield cluster


def writing(folder, *arguments):
    """Start a command, and return its process once a file appears in an empty folder."""
    # A shell has background jobs, and so perhaps this test, ignore Ctrl-C.
    script = "import signal, voxloom.cli; signal.signal(2, signal.default_int_handler); voxloom.cli.main()"
    os.mkdir(folder)
    process = subprocess.Popen([sys.executable, "-c", script, *map(str, arguments)], stderr=subprocess.PIPE, text=True)
    while process.poll() is None and not os.listdir(folder):
        time.sleep(0.01)
    return process
