"""The package as a stranger gets it: installed into an empty environment, and run outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
NUMPY_ONLY = """
import numpy as np, voxloom as vl
x = vl.SparseTensor(np.array([[1.0], [10.0], [100.0]]), np.array([[0], [1], [2]]))
print(vl.subm_conv(x, np.array([1.0, 2.0, 3.0]).reshape(3, 1, 1)).features.ravel().tolist())
print(vl.PointIndex(np.eye(3)).knn(np.eye(3)[::-1], 1).indices.ravel().tolist())
"""


class Environment:
    def __init__(self, folder):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)

    def run(self, program, *args, **variables):
        inherited = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "TRITON_INTERPRET")}
        command = [self.folder / "venv/bin" / program, *args]
        return subprocess.run(command, cwd=self.folder, env=inherited | variables, capture_output=True, text=True)

    def output(self, program, *args, **variables):
        result = self.run(program, *args, **variables)
        assert result.returncode == 0, result.stderr
        return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT], check=True)
    return next(folder.glob("voxloom-*-py3-none-any.whl"))


@pytest.fixture(scope="module")
def bare(wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("bare"))
    environment.output("pip", "install", wheel)
    return environment


def test_a_read_only_install_with_no_home_runs_the_numpy_operators(bare):
    """File modes would not bind root, so the process refuses its own writes."""
    read_only = """
import os, sys
def refuse_writes(event, args):
    if event in ("os.mkdir", "tempfile.mkdtemp") or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)):
        raise PermissionError(30, "Read-only file system", args[0])
sys.addaudithook(refuse_writes)
"""
    homeless = {"HOME": os.devnull, "XDG_CACHE_HOME": "", "VOXLOOM_CACHE_DIR": ""}
    lines = bare.output("python", "-c", read_only + NUMPY_ONLY, **homeless).splitlines()
    assert lines == ["[32.0, 321.0, 210.0]", "[2, 1, 0]"]


def test_register_needs_no_extra(bare):
    corner = np.random.default_rng(0).random((6000, 3))
    corner[np.arange(6000), np.arange(6000) % 3] = 0
    np.save(bare.folder / "target.npy", corner)
    np.save(bare.folder / "source.npy", corner - [0.03, 0.02, 0.01])
    result = json.loads(bare.output("voxloom", "register", "source.npy", "target.npy", "--json"))
    np.testing.assert_allclose(np.array(result["T_target_source"])[:3, 3], [0.03, 0.02, 0.01], atol=1e-3)


@pytest.mark.parametrize("command", [("voxloom", "demo"), ("python", "-c", "import voxloom; voxloom.nn")])
def test_a_missing_extra_names_its_install_line(bare, command):
    result = bare.run(*command)
    assert result.returncode != 0 and "voxloom[torch]" in result.stderr.splitlines()[-1]


def test_the_demo_runs_from_a_git_url_and_from_the_wheel(wheel, tmp_path):
    environment = Environment(tmp_path)
    environment.output("pip", "install", "torch==2.13.0", f"voxloom[torch] @ git+file://localhost{ROOT}")
    for _ in ("git", "wheel"):
        environment.output("voxloom", "demo")
        (picture,) = tmp_path.glob("*.png")
        picture.unlink()
        environment.output("pip", "install", "--force-reinstall", "--no-deps", wheel)
