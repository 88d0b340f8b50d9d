"""Stands in for `open3d.t`."""

from typing import Any

from voxloom.compat.open3d._forward import forwarded
from voxloom.compat.open3d.t import pipelines

__all__ = ["pipelines"]


def __getattr__(name: str) -> Any:
    return forwarded(__name__, name)
