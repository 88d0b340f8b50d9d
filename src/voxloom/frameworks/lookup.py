"""Finds the adapter for an array. A framework is imported only once the caller has used it."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

from voxloom.frameworks.base import Array, Framework
from voxloom.frameworks.trees import announce_trees
from voxloom.runtime.versions import LEAST, require_version

# (top-level package, name) of an array's base class, and the adapter's module.
_ADAPTERS = {
    ("numpy", "ndarray"): "numpy",
    ("torch", "Tensor"): "torch",
    ("jax", "Array"): "jax",
    ("jax", "Tracer"): "jax",
    ("jaxlib", "ArrayImpl"): "jax",
    ("tensorflow", "Tensor"): "tensorflow",
    ("tensorflow", "Variable"): "tensorflow",
    ("paddle", "Tensor"): "paddle",
}
_modules: dict[type, str] = {}
_loaded: dict[str, Framework | None] = {"": None}

Function = TypeVar("Function", bound=Callable[..., Any])


def traced_as_constant(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the import: the compiler calls the function, not traces it."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@traced_as_constant
def _load(kind: type) -> str:
    """Load the adapter for a type, and return its key in `_loaded`. The compiler takes only literals as constants."""
    if kind not in _modules:
        names = ((base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__)
        module = next((_ADAPTERS[name] for name in names if name in _ADAPTERS), "")
        if module not in _loaded:
            if module in LEAST:
                require_version(module)
            _loaded[module] = import_module(f"voxloom.frameworks.{module}").FRAMEWORK
            announce_trees()
        _modules[kind] = module
    return _modules[kind]


def find_framework(value: object) -> Framework | None:
    """Return the adapter for an array, or None if the value is no array."""
    module = _load(type(value))
    return _loaded[module]


def framework_of(array: Array) -> Framework:
    """Return the adapter for an array that has been checked already."""
    module = _load(type(array))
    return _loaded[module] or common_framework("voxloom", array=array)


def common_framework(caller: str, **arrays: Array) -> Framework:
    """Return the adapter for a call's arrays, which must share framework and device.

    All but the first may be None.
    """
    chosen, device, first = None, None, ""
    for name, array in arrays.items():
        if array is None and chosen is not None:
            continue
        module = _load(type(array))
        framework = _loaded[module]
        if framework is None:
            raise TypeError(
                f"{caller}: {name} is of type {type(array).__name__}, which is not an array. "
                "Pass a NumPy, PyTorch, TensorFlow, JAX or Paddle array."
            )
        if flaw := framework.flaw(array):
            raise TypeError(f"{caller}: {name} {flaw}")
        if chosen is None:
            chosen, device, first = framework, framework.device(array), name
        elif framework is not chosen:
            raise TypeError(
                f"{caller}: {first} is a {chosen.name} array, but {name} is a {framework.name} array. "
                "Convert them to one framework."
            )
        elif device is not None and framework.device(array) not in (device, None):
            raise ValueError(
                f"{caller}: {first} is on {device}, but {name} is on {framework.device(array)}. "
                "Move them to one device."
            )
    assert chosen is not None
    return chosen
