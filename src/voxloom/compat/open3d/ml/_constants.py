"""Sizes, ranges and fillers. They reach the operators as arrays, as they do in Open3D, so a graph may compute them."""

from typing import Any

import numpy as np

from voxloom.frameworks import Array, Framework
from voxloom.frameworks.lookup import find_framework


def as_constant(caller: str, name: str, framework: Framework, value: Any, like: Array, dtype: str) -> Array:
    """Numbers, or an array that Open3D lets stay on the host, as an array without gradient on the device of `like`."""
    own = find_framework(value)
    if own is framework and framework.device(value) == framework.device(like):
        return framework.astype(framework.stop_gradient(value), dtype)
    numbers = np.array(value if own is None else own.to_numpy(value))
    if numbers.dtype.kind not in "biuf":
        raise TypeError(f"{caller}: {name} is {value!r}. Pass a number, or an array of numbers.")
    return framework.astype(framework.from_buffer(numbers, like), dtype)
