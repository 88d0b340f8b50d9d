"""Back ends for other devices: registration, entry points, and a simulated PyTorch device named "mlu"."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import voxloom as vl
from voxloom.runtime import dispatch

ROOT = Path(__file__).parents[2]
PLUGIN = ROOT / "examples/backend_plugin"


def install(folder, entry_points):
    """Leave in `folder` the metadata that installing a package would."""
    info = folder / "plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    lines = [f"{name} = {value}" for name, value in entry_points.items()]
    (info / "entry_points.txt").write_text("\n".join(["[voxloom.backends]", *lines]))


@pytest.mark.slow
def test_on_a_device_named_mlu(tmp_path):
    project = pytest.importorskip("tomllib").loads((PLUGIN / "pyproject.toml").read_text())["project"]
    install(tmp_path, project["entry-points"]["voxloom.backends"])
    path = os.pathsep.join([str(tmp_path), str(PLUGIN), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/runtime/on_mlu.py"]
    environment = {**os.environ, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_broken_plug_in_is_named_and_can_be_set_aside(tmp_path, monkeypatch):
    install(tmp_path, {"npu": "absent_module"})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(dispatch, "_backends", {})
    with pytest.raises(ImportError, match="'npu' devices, absent_module"):
        dispatch.backend_for("npu")
    vl.register_backend("npu", None)
    assert dispatch.backend_for("npu") is None


@pytest.mark.parametrize(
    ("device_type", "backend", "error"),
    [("cpu", None, ValueError), ("mlu:0", None, ValueError), (0, None, ValueError), ("mlu", {}, TypeError)],
)
def test_bad_arguments(device_type, backend, error):
    with pytest.raises(error, match="register_backend"):
        vl.register_backend(device_type, backend)
