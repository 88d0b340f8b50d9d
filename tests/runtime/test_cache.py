"""The kernel cache, seen from fresh processes on a copy of the runtime."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import voxloom

HELPER = "from voxloom.runtime.jit import cpu_inline\n@cpu_inline\ndef offset():\n    return {}\n"
KERNEL = """
from voxloom.helper import offset
from voxloom.runtime.jit import cpu_kernel
@cpu_kernel
def shifted(x):
    return x + offset()
"""
CALL = "from voxloom.kernel import shifted; print(shifted({}), len(shifted.stats.cache_hits))"


@pytest.fixture
def package(tmp_path):
    folder = tmp_path / "voxloom"
    shutil.copytree(Path(voxloom.__file__).parent / "runtime", folder / "runtime")
    (folder / "__init__.py").touch()
    (folder / "helper.py").write_text(HELPER.format(1))
    (folder / "kernel.py").write_text(KERNEL)
    return folder


def start(package, argument, cache="cache"):
    environment = {**os.environ, "VOXLOOM_CACHE_DIR": str(package.parent / cache)}
    command = [sys.executable, "-B", "-c", CALL.format(argument)]
    return subprocess.Popen(command, cwd=package.parent, env=environment, stdout=subprocess.PIPE, text=True)


def answer(process):
    """The kernel's result, and whether it came from the cache."""
    return process.communicate()[0].split()


def test_processes_share_kernels_and_never_run_stale_ones(package):
    together = [start(package, argument) for argument in (10, 10, 10.5)]
    assert [answer(process)[0] for process in together] == ["11", "11", "11.5"]
    assert answer(start(package, 10.5)) == ["11.5", "1"]
    (package / "helper.py").write_text(HELPER.format(2))
    assert answer(start(package, 10)) == ["12", "0"]
    for file in (package.parent / "cache").iterdir():
        file.write_bytes(file.read_bytes()[:100])
    assert answer(start(package, 10)) == ["12", "0"]


def test_nowhere_to_write(package):
    assert answer(start(package, 10, cache="voxloom/helper.py/cache")) == ["11", "0"]
