"""Stands in for Open3D's learning operators (`ml`) and its registration (`pipelines`, `t.pipelines`).

Any other name, such as `io` or `geometry`, is Open3D's own if that is installed.
"""

from importlib import import_module
from typing import Any

from voxloom.compat.open3d._forward import forwarded


def __getattr__(name: str) -> Any:
    return import_module(f"{__name__}.{name}") if name in ("ml", "pipelines", "t") else forwarded(__name__, name)
