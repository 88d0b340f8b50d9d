"""Answering to other libraries' own names, in this process and in those that it starts."""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, spec_from_file_location
from types import ModuleType
from typing import Any

from voxloom.compat._names import COMPLETED, NAMES, UNBUILT, drop_in_for

# A new process finds this folder first on its path, and the `sitecustomize` there installs the names in the variable.
_STARTUP = os.path.join(os.path.dirname(__file__), "_startup")
_VARIABLE = "VOXLOOM_COMPAT"


class _Aliases:
    """A finder and loader that makes `spconv.x` the very module `voxloom.compat.spconv.x`, so no class exists twice."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        for name in self.names:
            if (ours := drop_in_for(fullname, name)) and (found := find_spec(ours)):
                loader: Any = self
                is_package = found.submodule_search_locations is not None
                return ModuleSpec(fullname, loader, origin=found.origin, loader_state=ours, is_package=is_package)
            if folder := UNBUILT.get(name, {}).get(fullname):
                return _in_checkout(fullname, folder)
            if ours := COMPLETED.get(name, {}).get(fullname):
                return _completed(PathFinder.find_spec(fullname, path), ours)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        alias, ours = module.__name__, module.__spec__.loader_state
        sys.modules[alias] = import_module(ours)
        # Importing a module binds it in its package, which would then lose a function of the same name.
        for name in [name for name in list(sys.modules) if name.startswith(f"{ours}.")]:
            sys.modules.setdefault(alias + name.removeprefix(ours), sys.modules[name])


def _in_checkout(package: str, folder: str) -> ModuleSpec | None:
    """The package in this folder of a checkout, which is the working folder or one on the path."""
    files = (os.path.join(root, folder, "__init__.py") for root in (*sys.path, os.getcwd()))
    file = next(filter(os.path.isfile, files), None)
    return None if file is None else spec_from_file_location(package, os.path.abspath(file))


def _completed(spec: ModuleSpec | None, ours: str) -> ModuleSpec | None:
    """Have the `complete` of our module called on the one that `spec` loads."""
    if spec is not None:
        loader: Any = spec.loader
        load = loader.exec_module

        def load_and_complete(module: ModuleType) -> None:
            load(module)
            import_module(ours).complete(module)

        loader.exec_module = load_and_complete
    return spec


_FINDER = _Aliases()


def install(name: str) -> None:
    """Make other libraries' imports give the drop-ins, here and in every Python process started from here.

    It is for code that cannot be edited. Call it before that code's imports. A drop-in wins over an installed copy, and
    is not loaded until it is imported. Child processes inherit it through the environment.

    Args:
        name: "all", or names joined by commas. "spconv", "MinkowskiEngine", "torch_scatter" and "torch_cluster" stand
            for whole packages. "mmcv", "open3d", "openpcdet" and "pointops" supply only the compiled operators beneath
            those projects, whose own Python stays in charge.

    Raises:
        RuntimeError: If a module to be replaced has been imported already.
    """
    names = _parse(name)
    for each in names - _FINDER.names:
        for module in list(sys.modules):
            if drop_in_for(module, each) and sys.modules[module] is not None:
                raise RuntimeError(
                    f"install: the real {module} has been imported already, and the two cannot be mixed. "
                    f"Call install before that import, or run: python -m voxloom.compat {name} SCRIPT"
                )
    _FINDER.names |= names
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", _STARTUP)]
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *others])
    os.environ[_VARIABLE] = ",".join(sorted(_FINDER.names))


def _parse(joined: str) -> set[str]:
    if not isinstance(joined, str):
        raise TypeError(f"install: name is {joined!r}, but must be one string, such as 'spconv,torch_scatter'.")
    known = {name.lower(): {name} for name in NAMES} | {"all": set(NAMES)}
    names: set[str] = set()
    for word in joined.split(","):
        if (key := word.strip().lower().replace("-", "_")) not in known:
            raise ValueError(
                f"install: {word!r} is not a name that can be installed. Give 'all', or any of {', '.join(NAMES)}, "
                "joined by commas. For the other drop-ins, put 'voxloom.compat.' before the import."
            )
        names |= known[key]
    return names
