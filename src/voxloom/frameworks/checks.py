"""Checks on the arguments of public functions. Each error gives the value, the cause and the cure."""

import numbers
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxloom.frameworks.base import FLOAT_TYPES, INTEGER_TYPES, Array, Framework
from voxloom.frameworks.lookup import find_framework, framework_of

MAX_ROWS = 2**31 - 2**16
"""Plans number rows with 32 bits; the margin lets kernels round a count up to whole tiles."""

_LARGEST = sys.float_info.max


def check_array(
    caller: str, name: str, framework: Framework, array: Array, shape: Sequence[int | str], dtypes: Sequence[str]
) -> None:
    """Require an element type and a shape, such as ("N", 3), where a letter stands for any size."""
    if array is None:
        raise TypeError(f"{caller}: {name} is None. Pass an array.")
    dtype = framework.dtype(array)
    if dtype not in dtypes:
        raise TypeError(f"{caller}: {name} has type {dtype}. Convert it to one of: {', '.join(dtypes)}.")
    actual = array.shape
    fits = len(actual) == len(shape)
    for size, wanted in zip(actual, shape):
        fits = fits and (isinstance(wanted, str) or size is None or size == wanted)
    if not fits:
        layout = f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"
        raise ValueError(f"{caller}: {name} has shape {tuple(actual)}. Pass an array of shape {layout}.")
    if shape and type(actual[0]) is int and not framework.is_compiling() and actual[0] > MAX_ROWS:
        raise ValueError(f"{caller}: {name} has {actual[0]:,} rows, and the limit is {MAX_ROWS:,}. Split the input.")


def check_same_rows(caller: str, name: str, array: Array, other_name: str, other: Array) -> None:
    """Require as many rows in `array` as in `other`. Counts that are not known yet are compared when they are."""
    rows, wanted, framework = array.shape[0], other.shape[0], framework_of(array)
    if type(rows) is not int or type(wanted) is not int or framework.is_compiling():
        message = f"{caller}: {name} and {other_name} differ in their number of rows. Pass one row for each."
        framework.require_same_rows(array, other, message)
    elif rows != wanted:
        raise ValueError(
            f"{caller}: {name} has {rows} rows, but {other_name} has {wanted}. Pass one row for each of those."
        )


def check_matrix(caller: str, framework: Framework, name: str, array: Array, width: int, **batch: Array) -> None:
    """Require (N, width) floats, such as points or boxes, with an integer label for each row if there is a batch."""
    check_array(caller, name, framework, array, ("N", width), FLOAT_TYPES)
    for batch_name, labels in batch.items():
        if labels is not None:
            check_array(caller, batch_name, framework, labels, ("N",), INTEGER_TYPES)
            check_same_rows(caller, batch_name, labels, name, array)


def check_both_batched(caller: str, batch: Array, others: str, other_batch: Array) -> None:
    """Require labels for both the points and the `others`, or for neither."""
    if (batch is None) != (other_batch is None):
        has, lacks = (others, "points") if batch is None else ("points", others)
        raise ValueError(f"{caller}: the {has} have a batch, but the {lacks} have none. Pass one for both, or neither.")


def check_choice(caller: str, name: str, value: Any, choices: Sequence[str]) -> None:
    """Require one of a few names."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{caller}: {name} is {value!r}. Choose one of: {', '.join(map(repr, choices))}.")


def as_integer(caller: str, name: str, value: Any, low: int, high: int = 2**31 - 1) -> int:
    """Return an integer option that lies from `low` to `high`."""
    if type(value) is not int:
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{caller}: {name} is {value!r}. Pass an integer.") from None
    if not low <= value <= high:
        raise ValueError(f"{caller}: {name} is {value}. Pass an integer from {low} to {high:,}.")
    return value


def as_integers(caller: str, name: str, value: Any, axes: int, low: int, high: int = 2**31 - 1) -> tuple[int, ...]:
    """Return an integer per axis, given one for all axes or one for each."""
    if type(value) is int or isinstance(value, numbers.Number) or not hasattr(value, "__len__"):
        return (as_integer(caller, name, value, low, high),) * axes
    if len(value) != axes:
        raise ValueError(f"{caller}: {name} is {value!r}, but there are {axes} axes. Pass one integer, or {axes}.")
    return tuple([as_integer(caller, name, item, low, high) for item in value])


def as_floats(caller: str, name: str, value: Any, axes: int = 3, *, positive: bool = False) -> tuple[float, ...]:
    """Return a finite number per axis, given one for all axes or one for each."""
    low = 0 if positive else -_LARGEST
    if type(value) in (float, int) and low < value < _LARGEST:
        return (float(value),) * axes
    if type(value) in (tuple, list) and len(value) == axes:
        return tuple([as_floats(caller, name, item, 1, positive=positive)[0] for item in value])
    framework = find_framework(value)
    try:
        given = np.asarray(value if framework is None else framework.to_numpy(value))
        if given.dtype == bool:
            raise TypeError
        numbers = tuple(np.broadcast_to(given.astype(float, casting="same_kind"), axes).tolist())
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{caller}: {name} holds {value!r}. Pass one number, or one for each axis.") from None
    if not all(low < number < _LARGEST for number in numbers):
        raise ValueError(f"{caller}: {name} holds {value!r}. Pass finite numbers{' above 0' * positive}.")
    return numbers
