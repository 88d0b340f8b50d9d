import json

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from voxloom.cli import app
from voxloom.cli.pictures import Panel, save_picture


@pytest.mark.slow
def test_a_short_demo(tmp_path):
    result = CliRunner().invoke(app, ["demo", "--sweeps", "2", "--steps", "2", "--json", "-o", str(tmp_path / "a.png")])
    stages = json.loads(result.stdout)["stages"]
    assert list(stages) == ["generate", "register", "train", "segment", "draw"]
    assert stages["register"]["error_mm"] < 30 and stages["register"]["error_degrees"] < 0.1
    assert 0 < stages["segment"]["mean_iou"] < stages["segment"]["accuracy"] < 1
    with Image.open(tmp_path / "a.png") as picture:
        assert picture.width > 1000


@pytest.mark.parametrize("points", [np.zeros((0, 3)), np.ones((1, 3)), np.full((2, 3), np.nan), 4e6 + np.eye(3)])
def test_any_cloud_can_be_drawn(tmp_path, points):
    save_picture(tmp_path / "a.png", [Panel("$_", {"$_$": points})])
    with Image.open(tmp_path / "a.png") as picture:
        assert picture.format == "PNG"
