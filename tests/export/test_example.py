import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from examples import export_onnx

WITHOUT_TORCH = """
import runpy, sys
sys.modules["torch"] = sys.modules["voxloom"] = sys.modules["onnx"] = None
runpy.run_path(sys.argv.pop(1))
"""


@pytest.mark.slow
def test_a_scan_is_labelled_without_pytorch(tmp_path):
    export_onnx.main(tmp_path, steps=30)
    script = Path(export_onnx.__file__).with_name("export_label.py")
    command = [sys.executable, "-c", WITHOUT_TORCH, script, "labeller.onnx", "scan.bin", "labels.npy"]
    subprocess.run(command, cwd=tmp_path, check=True)
    truth = export_onnx.make_scan(100)[1].numpy()
    assert (np.load(tmp_path / "labels.npy") == truth).mean() > np.bincount(truth).max() / len(truth) + 0.2
