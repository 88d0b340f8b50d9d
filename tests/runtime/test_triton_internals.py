"""The private parts of Triton that runtime/launch.py, and no other module, uses to call a compiled kernel."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import pytest

import voxloom

triton = pytest.importorskip("triton")


def test_no_other_module_reaches_beneath_the_language():
    private = re.compile(r"\btriton\.(?!jit\b|language\b)\w")
    sources = Path(voxloom.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text())] == ["launch.py"]


def test_triton_calls_a_compiled_kernel_as_the_launcher_does():
    source = ast.parse(textwrap.dedent(inspect.getsource(triton.JITFunction.run)))
    calls = [node for node in ast.walk(source) if isinstance(node, ast.Call) and ast.unparse(node.func) == "kernel.run"]
    assert calls, "JITFunction.run no longer calls `kernel.run`: mend runtime/launch.py"
    expected = "grid_0 grid_1 grid_2 stream kernel.function kernel.packed_metadata launch_metadata enter exit *"
    arguments = [ast.unparse(argument) for argument in calls[0].args]
    assert len(arguments) == 10 and all(part in given for part, given in zip(expected.split(), arguments)), (
        f"A compiled kernel now takes {arguments}: mend runtime/launch.py"
    )


def test_the_cache_folder_is_a_setting():
    assert isinstance(triton.knobs.cache.dir, str), "triton.knobs.cache.dir has moved: mend runtime/launch.py"
