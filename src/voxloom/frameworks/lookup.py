"""Finds the adapter for an array. A framework is imported only once the caller has used it."""

from importlib import import_module

from voxloom.frameworks.base import Array, Framework

# (top-level package, name) of an array's base class, and the adapter's module.
_ADAPTERS = {
    ("numpy", "ndarray"): "numpy",
    ("torch", "Tensor"): "torch",
}
_known: dict[type, Framework] = {}


def find_framework(value: object) -> Framework | None:
    """Return the adapter for an array, or None if the value is no array."""
    kind = type(value)
    if kind not in _known:
        names = ((base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__)
        module = next((_ADAPTERS[name] for name in names if name in _ADAPTERS), None)
        if module is None:
            return None
        _known[kind] = import_module(f"voxloom.frameworks.{module}").FRAMEWORK
    return _known[kind]


def framework_of(array: Array) -> Framework:
    """Return the adapter for an array that has been checked already."""
    return _known.get(type(array)) or common_framework("voxloom", array=array)


def common_framework(caller: str, **arrays: Array) -> Framework:
    """Return the adapter for a call's arrays, which must share framework and device.

    All but the first may be None.
    """
    chosen, device, first = None, None, ""
    for name, array in arrays.items():
        if array is None and chosen is not None:
            continue
        framework = _known.get(type(array)) or find_framework(array)
        if framework is None:
            raise TypeError(
                f"{caller}: {name} is of type {type(array).__name__}, which is not an array. "
                "Pass a NumPy, PyTorch, TensorFlow, JAX or Paddle array."
            )
        if chosen is None:
            chosen, device, first = framework, framework.device(array), name
        elif framework is not chosen:
            raise TypeError(
                f"{caller}: {first} is a {chosen.name} array, but {name} is a {framework.name} array. "
                "Convert them to one framework."
            )
        elif framework.device(array) != device:
            raise ValueError(
                f"{caller}: {first} is on {device}, but {name} is on {framework.device(array)}. "
                "Move them to one device."
            )
    assert chosen is not None
    return chosen
