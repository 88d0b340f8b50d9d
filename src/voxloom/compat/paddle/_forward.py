"""Hands what a drop-in module lacks, such as batch norm and the activations, to Paddle itself."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def forwarder(drop_in: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module, which finds public names in the Paddle module that it stands in for."""

    def find(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"module {drop_in!r} has no attribute {name!r}")
        return getattr(import_module(drop_in.removeprefix("voxloom.compat.")), name)

    return find
