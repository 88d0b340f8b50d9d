"""Open3D-ML's models under the launcher, against the same script on Open3D's own operators."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

COMPARED = ["KPConv", "SparseConvUnet", "PointPillars", "PointRCNN"]  # Open3D has no CPU kernel for PVCNN


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("open3d_ml"), Path(__file__).with_name("models.py")
    (folder / "kernels/dispositions").mkdir(parents=True)  # or KPConv spends long on placing its kernel's points
    np.save(folder / "kernels/dispositions/k_015_center_3D.npy", np.random.default_rng(0).uniform(-0.5, 0.5, (15, 3)))
    paths = os.pathsep.join([str(script.parents[3]), os.environ.get("PYTHONPATH", "")])

    def run(launcher, models):
        command = [sys.executable, *launcher, script, "results.pt", *models]
        subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": paths}, check=True)
        return torch.load(folder / "results.pt", weights_only=False)

    return run(["-m", "voxloom.compat", "all"], [*COMPARED, "PVCNN"]), run([], COMPARED)


def test_only_the_launcher_brings_in_the_drop_in(results):
    assert [run["operators"] for run in results] == ["voxloom.compat.open3d.ml.torch.ops", "open3d.ml.torch.ops"]


@pytest.mark.parametrize("model", COMPARED)
def test_inference_agrees(results, model):
    ours, theirs = (run[model]["output"] for run in results)
    assert theirs.size
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4 * abs(theirs).max())


@pytest.mark.parametrize("model", COMPARED[1:])
def test_a_training_step_agrees(results, model):
    ours, theirs = (run[model] for run in results)
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-4)
    np.testing.assert_allclose(ours["gradients"], theirs["gradients"], rtol=1e-2)


@pytest.mark.parametrize("model", ["KPConv", "PVCNN"])
def test_a_training_step_reaches_every_layer(results, model):
    ours = results[0][model]
    assert np.isfinite(ours["output"]).all() and np.isfinite(ours["loss"]) and (ours["gradients"] > 0).all()
