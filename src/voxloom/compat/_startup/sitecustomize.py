"""What Python runs on starting, in a process that has inherited `voxloom.compat.install`."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec


def _start() -> None:
    # The environment also reaches other Pythons, which may not have voxloom.
    if os.environ.get("VOXLOOM_COMPAT") and find_spec("voxloom"):
        from voxloom.compat import install

        install(os.environ["VOXLOOM_COMPAT"])

    # Python runs only the first `sitecustomize` on its path, so this one runs the one that it hides.
    hidden = PathFinder.find_spec(__name__, sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :])
    if hidden and hidden.loader:
        sys.modules[__name__] = module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules[__name__])


if __name__ == "sitecustomize":
    _start()
