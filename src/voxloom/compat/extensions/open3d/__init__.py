"""Open3D's packages `ml`, `ml.torch` and `ml.tf`, without the libraries that they would load.

Those libraries tie Open3D to one version of each framework. The modules that hold operators are replaced by the
drop-in's; layers, models, datasets and pipelines are still found in Open3D's own folders.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType


def stand_in_for(package: str) -> tuple[list[str], Callable[[str], ModuleType]]:
    """The `__path__` of one of the installed Open3D's packages, and a `__getattr__` that imports its modules."""

    def find(name: str) -> ModuleType:
        if name.startswith("_") or find_spec(f"{package}.{name}") is None:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return import_module(f"{package}.{name}")

    return [str(Path(sys.modules["open3d"].__path__[0], *package.split(".")[1:]))], find
