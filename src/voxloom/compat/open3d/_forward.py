"""Hands what a drop-in module lacks, such as geometry or files, to Open3D itself."""

import functools
from importlib import import_module
from typing import Any


def forwarded(drop_in: str, name: str) -> Any:
    """Return a name of the Open3D module that the module `drop_in` stands in for."""
    original = drop_in.removeprefix("voxloom.compat.")
    missing = AttributeError(f"module {drop_in!r} has no attribute {name!r}, and found no {original} that has")
    if name.startswith("_"):
        raise missing
    try:
        module = import_module(original)
    except ImportError:
        raise missing from None
    if name not in vars(module):
        raise missing
    value = vars(module)[name]
    if isinstance(value, type) or not callable(value):
        return value

    def theirs(option: Any) -> Any:
        if not type(option).__module__.startswith("voxloom.compat.open3d"):
            return option
        return getattr(module, type(option).__name__)(**{key: theirs(item) for key, item in vars(option).items()})

    @functools.wraps(value)
    def call(*args: Any, **kwargs: Any) -> Any:
        return value(*map(theirs, args), **{key: theirs(item) for key, item in kwargs.items()})

    return call
