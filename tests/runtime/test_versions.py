"""A library that is too old gets a plain message."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from voxloom.runtime.versions import LEAST, is_older

OLD_JAX = """
import sys, types
import voxloom as vl
sys.modules["jax"] = types.SimpleNamespace(__version__="0.9.2")
vl.PointIndex(type("Array", (), {"__module__": "jax"})())
"""


@pytest.mark.parametrize(
    ("version", "older"),
    [("2.4.1+cu121", True), ("1.13.0", True), ("2.5.0a0+git12", False), ("2.10", False), ("3", False)],
)
def test_versions_compare_as_numbers(version, older):
    assert is_older(version, "2.5") == older


def test_the_package_states_the_same_floors():
    stated = re.findall(r'"(torch|jax)>=([\d.]+)"', (Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert {("torch", LEAST["torch"]), ("jax", LEAST["jax"])} <= set(stated)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import torch; torch.__version__ = '2.4.1'; import voxloom.nn", "voxloom needs torch 2.5 or newer"),
        ("import torch; torch.__version__ = '2.9.0'; import voxloom.export", "voxloom.export needs torch 2.11 or"),
        (OLD_JAX, "voxloom needs jax 0.10 or newer, but this is 0.9.2"),
    ],
    ids=["torch", "export", "jax"],
)
def test_an_old_library_is_named_with_the_cure(code, message):
    last_line = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]
    assert message in last_line and "pip install" in last_line
