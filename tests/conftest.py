"""Fixtures shared by every test: the two back ends, and real scans where there are any."""

import os
from pathlib import Path

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when a kernel is defined


def pytest_configure(config):
    if log := os.environ.get("VOXLOOM_LAUNCH_LOG"):
        from tools.compile_kernels import record_launches

        record_launches(Path(log))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def share_the_gpu():
    """Hand back what a large test left in PyTorch's cache, which would starve the other test processes."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture(params=["numba", "triton"])
def device(request, monkeypatch):
    """The PyTorch device whose tensors reach each back end. Without a GPU, Triton's interpreter stands in."""
    if request.param == "numba":
        return "cpu"
    if HAS_GPU:
        return "cuda"
    monkeypatch.setattr("voxloom.runtime.dispatch.interpreting", True)
    patch_language_once_per_launch(monkeypatch)
    return "cpu"


def patch_language_once_per_launch(monkeypatch):
    """The interpreter patches `triton.language` at every call of a device function, which takes half its time."""
    from triton.runtime.interpreter import InterpretedFunction

    launch, call, patched = InterpretedFunction.run, InterpretedFunction.__call__, set()

    def fresh_launch(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    def quick_call(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "run", fresh_launch)
    monkeypatch.setattr(InterpretedFunction, "__call__", quick_call)


@pytest.fixture
def interpreted(request, device):
    """Whether `device` stands for the interpreter, which is slow and has no bfloat16."""
    return request.node.callspec.params["device"] == "triton" and not HAS_GPU


@pytest.fixture(scope="session")
def data():
    """The folder of real scans."""
    folder = os.environ.get("VOXLOOM_DATA")
    if not folder:
        pytest.skip("set VOXLOOM_DATA to the folder of real scans")
    return Path(folder)
