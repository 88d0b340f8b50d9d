"""Checks and conversions that the neighbour functions share."""

import math
import numbers
from functools import lru_cache
from typing import Any

import numpy as np

from voxloom.frameworks import Array, Framework
from voxloom.frameworks.base import FLOAT_TYPES, INTEGER_TYPES
from voxloom.frameworks.checks import MAX_ROWS, check_array, check_same_rows

_HUGE = 1e308  # stands for integers that no float holds


def search_dtype(dtype: str) -> str:
    """The type in which distances between points of `dtype` are computed."""
    return "float64" if dtype == "float64" else "float32"


def check_cloud(
    caller: str, framework: Framework, name: str, points: Array, batch_name: str = "", batch: Array = None
) -> None:
    """Require (N, 3) floats, with an integer label for each row if there are any."""
    check_array(caller, name, framework, points, ("N", 3), FLOAT_TYPES)
    if batch is not None:
        check_array(caller, batch_name, framework, batch, ("N",), INTEGER_TYPES)
        check_same_rows(caller, batch_name, batch, name, points)


def check_both_batched(caller: str, batch: Array, query_batch: Array) -> None:
    """Require labels for both points and queries, or for neither."""
    if (batch is None) != (query_batch is None):
        has, lacks = ("queries", "points") if batch is None else ("points", "queries")
        raise ValueError(f"{caller}: the {has} have a batch, but the {lacks} have none. Pass one for both, or neither.")


def as_length(caller: str, name: str, value: Any) -> float:
    """Return an option that is a number from 0 to infinity."""
    if type(value) is not float:
        if type(value) is bool or not (isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()):
            raise TypeError(f"{caller}: {name} is {value!r}. Pass one number.")
        value = float(max(-_HUGE, min(value, _HUGE)) if type(value) is int else value)
    if not value >= 0:
        raise ValueError(f"{caller}: {name} is {value}. Pass a number that is at least 0.")
    return value


@lru_cache(256)
def squared_limit(distance: float, itemsize: int) -> float:
    """The greatest finite square whose root, rounded as results are, is no more than `distance`."""
    real = np.dtype(f"f{itemsize}").type
    largest = float(np.finfo(real).max)
    if distance >= math.sqrt(largest):
        return largest
    with np.errstate(all="ignore"):
        # No more than three floats share a root. Where subnormals are flushed to 0, all those do, but then none arises.
        bits = np.square(real(distance)).view(f"i{itemsize}") + np.arange(-2, 5, dtype=f"i{itemsize}")
        squares = bits[bits >= 0].view(real)
        return float(squares[np.sqrt(squares) <= real(distance)][-1])


def check_pairs(count: int) -> int:
    """Refuse a result with more neighbours than a plan can number."""
    if count > MAX_ROWS:
        raise ValueError(
            f"Neighbour search: it would return {count:,} neighbours or more, and the limit is {MAX_ROWS:,}. "
            "Ask for fewer of them, or search for some of the queries at a time."
        )
    return count
