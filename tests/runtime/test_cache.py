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


def start(package, code, cache="cache"):
    environment = {**os.environ, "VOXLOOM_CACHE_DIR": str(package.parent / cache)}
    command = [sys.executable, "-B", "-c", code]
    return subprocess.Popen(command, cwd=package.parent, env=environment, stdout=subprocess.PIPE, text=True)


def answer(process):
    """The kernel's result, and whether it came from the cache."""
    return process.communicate()[0].split()


def test_processes_share_kernels_and_never_run_stale_ones(package):
    together = [start(package, CALL.format(argument)) for argument in (10, 10, 10.5)]
    assert [answer(process)[0] for process in together] == ["11", "11", "11.5"]
    assert answer(start(package, CALL.format(10.5))) == ["11.5", "1"]
    (package / "helper.py").write_text(HELPER.format(2))
    assert answer(start(package, CALL.format(10))) == ["12", "0"]
    for damage in (lambda data: data[:100], lambda data: data[:700] + bytes(512) + data[1212:]):
        for file in (package.parent / "cache").iterdir():
            file.write_bytes(damage(file.read_bytes()))
        assert answer(start(package, CALL.format(10))) == ["12", "0"]


def test_nowhere_to_write(package):
    assert answer(start(package, CALL.format(10), cache="voxloom/helper.py/cache")) == ["11", "0"]


def test_a_child_forked_during_a_compilation_can_compile(package):
    code = """
import os, signal, threading, time
from voxloom.runtime.numba_internals import global_compiler_lock
from voxloom.kernel import shifted
compiling = threading.Event()
def compile_slowly():
    with global_compiler_lock:
        compiling.set()
        time.sleep(0.3)
threading.Thread(target=compile_slowly).start()
compiling.wait()
if os.fork() == 0:
    signal.alarm(120)
    os._exit(shifted(6))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert answer(start(package, code)) == ["7"]


def test_compiling_is_announced_once_and_on_a_terminal_only(package):
    code = """
import io, sys
sys.stderr = io.StringIO()
sys.stderr.isatty = lambda: {}
from voxloom.kernel import shifted
shifted(1), shifted(1.5)
print(sys.stderr.getvalue().count("compiling"))
"""
    assert answer(start(package, code.format(True))) == ["1"]
    assert answer(start(package, code.format(True))) == ["0"]  # from the cache
    assert answer(start(package, code.format(False), cache="empty")) == ["0"]
