"""Answering to spconv's own name, in this process and in those that it starts."""

import os
import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

_PREFIX = "voxloom.compat."
_PACKAGES = ("spconv", "cumm")

# A new process finds this folder first on its path. The modules there call `take_over`.
_REDIRECTS = str(Path(__file__).with_name("_redirects"))


class _Aliases(MetaPathFinder, Loader):
    """Makes `spconv.x` the very module `voxloom.compat.spconv.x`, so that no class exists twice."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        found = find_spec(_PREFIX + fullname) if fullname.partition(".")[0] in _PACKAGES else None
        return found and ModuleSpec(fullname, self, is_package=found.submodule_search_locations is not None)

    def exec_module(self, module: ModuleType) -> None:
        take_over(module.__name__)


_FINDER = _Aliases()


def take_over(name: str) -> None:
    """Put the drop-in in the place of a module that is being imported, and of every later one of its family."""
    _intercept()
    sys.modules[name] = import_module(_PREFIX + name)


def install(name: str) -> None:
    """Make `import spconv` give the drop-in, here and in every Python process started from here.

    It is for code that cannot be edited. Call it before that code imports spconv; a second call does nothing.
    Child processes inherit it through `sys.path` and `PYTHONPATH`.

    Args:
        name: "spconv". The other drop-ins replace only a part of their package, so change those imports instead.

    Raises:
        RuntimeError: If the real package has been imported already.
    """
    if name != "spconv":
        raise ValueError(
            f"install: name is {name!r}, but only 'spconv' is replaced as a whole. "
            f"For the other drop-ins, put '{_PREFIX}' before the import."
        )
    for package in _PACKAGES:
        loaded = sys.modules.get(package)
        if loaded is not None and loaded.__name__ != _PREFIX + package:
            raise RuntimeError(
                f"install: the real {package} has been imported already, and the two cannot be mixed. "
                "Call install before that import, or run: python -m voxloom.compat spconv SCRIPT"
            )
    _intercept()
    if _REDIRECTS not in sys.path:
        sys.path.insert(0, _REDIRECTS)
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", _REDIRECTS)]
    os.environ["PYTHONPATH"] = os.pathsep.join([_REDIRECTS, *others])


def _intercept() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
