"""Switching a program to the drop-ins without editing it. Each case needs a process of its own."""

import os
import subprocess
import sys

import pytest

from voxloom import compat
from voxloom.compat._unsupported import others_unsupported

PROGRAM = """
import multiprocessing, subprocess, sys

def report():
    import spconv.constants
    from cumm import tensorview
    from spconv.core import ConvAlgo
    import voxloom.compat.spconv.core as ours
    print(spconv.__name__, tensorview.__name__, ConvAlgo is ours.ConvAlgo, flush=True)

if __name__ == "__main__":
    {setup}
    report()
    for method in {{"spawn", "forkserver"}} & set(multiprocessing.get_all_start_methods()):
        child = multiprocessing.get_context(method).Process(target=report)
        child.start()
        child.join()
    subprocess.run([sys.executable, "-c", "import program; program.report()"])
    sys.exit(int(sys.argv[1]))
"""


def python(*arguments, folder=None):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("setup", "launcher"),
    [("import voxloom; voxloom.compat.install('spconv')", ()), ("pass", ("-m", "voxloom.compat", "all"))],
    ids=["install", "launcher"],
)
def test_the_program_and_its_children_get_the_drop_in(tmp_path, setup, launcher):
    (tmp_path / "program.py").write_text(PROGRAM.format(setup=setup))
    done = python(*launcher, "program.py", "7", folder=tmp_path)
    assert done.stdout.splitlines() == ["voxloom.compat.spconv voxloom.compat.cumm.tensorview True"] * 4, done.stderr
    assert done.returncode == 7


def test_the_imports_of_detection_toolboxes():
    code = """
import voxloom
voxloom.compat.install("spconv")
voxloom.compat.install("spconv")
import spconv
assert float(spconv.__version__[2:]) >= 2.2 and spconv.__version__ >= "2.0.0"
spconv.constants.SPCONV_USE_DIRECT_TABLE = False
from spconv.pytorch import SparseConv4d, SparseConvTranspose2d, SparseInverseConv3d, SparseMaxPool3d, SubMConv2d
from spconv.pytorch.utils import PointToVoxel
from spconv.utils import Point2VoxelCPU3d
assert not hasattr(spconv.utils, "VoxelGenerator") and not hasattr(spconv.utils, "VoxelGeneratorV2")
import spconv.pytorch as sp
assert isinstance(SubMConv2d(1, 1, 3), sp.conv.SparseConvolution) and not sp.modules.is_spconv_module(sp.Identity())
import spconv.no_such_module
"""
    assert python("-c", code).stderr.endswith("ModuleNotFoundError: No module named 'spconv.no_such_module'\n")


def test_an_imported_spconv_is_not_mixed_in(monkeypatch):
    monkeypatch.setitem(sys.modules, "spconv", type(sys)("spconv"))
    with pytest.raises(RuntimeError, match="real spconv has been imported already"):
        compat.install("spconv")


def test_other_names_are_refused():
    with pytest.raises(ValueError, match=r"put 'voxloom\.compat\.' before the import"):
        compat.install("spconv,paddle")
    done = python("-m", "voxloom.compat", "paddle", "program.py")
    assert done.returncode == 1 and "Traceback" not in done.stderr


def test_names_cost_nothing_and_win_over_a_copy_beside_the_program(tmp_path):
    (tmp_path / "spconv.py").write_text("raise SystemExit('the copy')")
    (tmp_path / "program.py").write_text(
        "import sys\nassert not {'numpy', 'torch', 'spconv'} & set(sys.modules)\nimport spconv\nprint(spconv.__name__)"
    )
    done = python("-m", "voxloom.compat", "mmcv, SpConv", "program.py", folder=tmp_path)
    assert done.stdout == "voxloom.compat.spconv\n", done.stderr


def test_the_users_own_sitecustomize_still_runs(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    done = python("-m", "voxloom.compat", "all", "-c", "import sitecustomize; print(sitecustomize.MARK)")
    assert done.stdout == "theirs\n", done.stderr


def test_an_unsupported_name_raises_only_when_called():
    find = others_unsupported("mmcv._ext")

    class Derived(find("Layer")):
        pass

    for call, name in ((find("deform_conv"), "deform_conv"), (Derived, "Layer")):
        with pytest.raises(NotImplementedError, match=rf"mmcv\._ext\.{name} is not supported"):
            call(1, stride=2)
    with pytest.raises(AttributeError):
        find("__path__")


def test_importing_a_module_does_not_hide_the_class_or_function_of_its_name():
    code = """
import MinkowskiEngine as ME
from MinkowskiEngine.MinkowskiConvolution import MinkowskiConvolution
from MinkowskiEngineBackend._C import CoordinateMapKey
from MinkowskiOps import cat
assert (ME.MinkowskiConvolution, ME.CoordinateMapKey, ME.cat) == (MinkowskiConvolution, CoordinateMapKey, cat)
from torch_scatter.scatter import scatter
import torch_scatter
assert torch_scatter.scatter is scatter
"""
    done = python("-m", "voxloom.compat", "MinkowskiEngine,torch_scatter", "-c", code)
    assert done.returncode == 0, done.stderr
