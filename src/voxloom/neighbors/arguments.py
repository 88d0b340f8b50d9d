"""Checks and conversions that the neighbour functions share."""

import math
import numbers
from functools import lru_cache
from typing import Any

import numpy as np

from voxloom.frameworks.checks import MAX_ROWS

_HUGE = 1e308  # stands for integers that no float holds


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
