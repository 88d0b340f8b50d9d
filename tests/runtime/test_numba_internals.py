"""Each private part of Numba that voxloom uses. If one fails after an upgrade, mend runtime/numba_internals.py."""

import re
from pathlib import Path

import numba
import numpy as np

import voxloom
from voxloom.runtime import numba_internals as internals

SOURCES = {path: path.read_text() for path in Path(voxloom.__file__).parent.rglob("*.py")}


def test_no_other_module_imports_from_beneath_the_public_interface():
    private = re.compile(r"(from|import) numba\.(?!extending\b)")
    assert [path.name for path, text in SOURCES.items() if private.search(text)] == ["numba_internals.py"]


def test_the_helpers_of_code_generation_exist():
    used = {name for text in SOURCES.values() for name in re.findall(r"cgutils\.(\w+)", text)}
    assert not used - set(dir(internals.cgutils)), "numba.core.cgutils has lost these names"


def test_the_lock_is_the_one_that_the_compiler_takes():
    held = []

    class Spy(internals.NullCache):
        def load_overload(self, signature, context):
            held.append(internals.global_compiler_lock.is_locked())

    dispatcher = numba.njit(lambda: 1)
    internals.set_cache(dispatcher, Spy())
    dispatcher()
    assert held, "Numba's dispatcher no longer asks `_cache` for compiled functions"
    assert held == [True], "Numba no longer compiles under `global_compiler_lock`"


def test_a_compiled_function_survives_as_bytes():
    helper = numba.njit(**internals.INLINED)(lambda words: internals.trailing_zeros(words[0]))
    dispatcher = numba.njit(lambda words: helper(words))
    assert dispatcher(np.array([40])) == 3
    (result,) = dispatcher.overloads.values()
    loaded = internals.load_compiled(dispatcher.targetctx, internals.dump_compiled(result))
    assert loaded.entry_point(np.array([16])) == 4, "`CompileResult._reduce` and `_rebuild` no longer match"


def test_cpu_features_are_signed_names():
    assert all(re.fullmatch(r"([+-][\w.-]+)?", feature) for feature in internals.cpu_features())
