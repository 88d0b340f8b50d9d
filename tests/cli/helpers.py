"""Runs commands in this process, or in one that can be interrupted."""

import os
import subprocess
import sys
import time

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


def writing(folder, *arguments):
    """Start a command, and return its process once a file appears in an empty folder."""
    # A shell has background jobs, and so perhaps this test, ignore Ctrl-C.
    script = "import signal, voxloom.cli; signal.signal(2, signal.default_int_handler); voxloom.cli.main()"
    os.mkdir(folder)
    process = subprocess.Popen([sys.executable, "-c", script, *map(str, arguments)], stderr=subprocess.PIPE, text=True)
    while process.poll() is None and not os.listdir(folder):
        time.sleep(0.01)
    return process
