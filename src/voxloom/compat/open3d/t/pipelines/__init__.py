"""Stands in for `open3d.t.pipelines`."""

from typing import Any

from voxloom.compat.open3d._forward import forwarded
from voxloom.compat.open3d.t.pipelines import registration

__all__ = ["registration"]


def __getattr__(name: str) -> Any:
    return forwarded(__name__, name)
