"""Checks on the options that registration's functions share."""

import math
import numbers
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from voxloom.frameworks.checks import check_choice
from voxloom.registration import costs

RobustOption: TypeAlias = str | tuple[str, float | str] | tuple[str, float | str, float] | None

AXES = ("roll", "pitch", "yaw", "x", "y", "z")
MAX_LEVELS = 64

_KINDS = {
    "l2": costs.L2,
    "l1": costs.L1,
    "huber": costs.HUBER,
    "cauchy": costs.CAUCHY,
    "geman_mcclure": costs.GEMAN_MCCLURE,
    "tukey": costs.TUKEY,
    "generalized": costs.GENERALIZED,
}
ROBUST_SCALE = 5.6
"""An automatic scale, in median residuals. It makes Geman-McClure 95% efficient on normal noise."""

# The other weights' scales, as multiples of that, for about the same efficiency. L1's only keeps its weight finite.
_SPREADS = {costs.L1: 0.01, costs.HUBER: 0.36, costs.CAUCHY: 0.63, costs.TUKEY: 1.24, costs.GENERALIZED: 0.35}


@dataclass(frozen=True)
class Robust:
    """A robust weight. Its scale is a length, or None where the residuals set it."""

    kind: int = costs.L2
    scale: float | None = None
    shape: float = 1.0

    @classmethod
    def generalized(cls, scale: float | None, shape: float) -> "Robust":
        """Barron's weight, whose formula gives way to its limits at shapes 2 and −∞."""
        kind = costs.L2 if abs(shape - 2) < 0.002 else costs.WELSCH if shape < -1e7 else costs.GENERALIZED
        return cls(kind, scale, shape)

    @property
    def adapts(self) -> bool:
        return self.scale is None and self.kind != costs.L2

    def scale_for(self, robust_scale: float) -> float:
        return robust_scale * _SPREADS.get(self.kind, 1.0) if self.scale is None else self.scale


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def as_number(caller: str, name: str, value: Any, low: float, high: float, wanted: str) -> float:
    """Return a real option that lies from `low` to `high`; `wanted` says that in words."""
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{caller}: {name} is {value!r}. Pass {wanted}.")
    number: Any = value
    if not low <= number <= high or sys.float_info.max < abs(number) < math.inf:  # an integer may fit no float
        raise ValueError(f"{caller}: {name} is {value}. Pass {wanted}.")
    return float(value)


def as_length(caller: str, name: str, value: Any, infinite: bool = False) -> float:
    """Return a positive length, whose square neither overflows nor vanishes."""
    return as_number(caller, name, value, 1e-100, math.inf if infinite else 1e100, "a positive length")


def as_method(caller: str, method: Any) -> int:
    check_choice(caller, "method", method, costs.METHODS)
    return costs.METHODS.index(method)


def as_search(caller: str, search: Any) -> bool | None:
    """True, False, or None for "auto"."""
    if not isinstance(search, bool | np.bool_) and not is_auto(search):
        raise ValueError(f"{caller}: search is {search!r}. Pass True, False or 'auto'.")
    return None if is_auto(search) else bool(search)


def as_lambda(caller: str, value: Any) -> float:
    return as_number(caller, "lambda_geometric", value, 0, 1, "a number from 0 to 1")


def as_robust(caller: str, robust: Any) -> Robust:
    """Read None, "auto", a name, (name, scale) or ("generalized", scale, shape)."""
    if robust is None:
        return Robust()
    parts = tuple(robust) if isinstance(robust, tuple | list) and robust else (robust,)
    name = "geman_mcclure" if is_auto(parts[0]) else parts[0]
    check_choice(caller, "robust", name, ("auto", *_KINDS))
    if len(parts) > (3 if name == "generalized" else 2):
        raise ValueError(
            f"{caller}: robust is {robust!r}. Pass a name, (name, scale) or ('generalized', scale, shape)."
        )
    scale = None if len(parts) < 2 or is_auto(parts[1]) else as_length(caller, "the scale in robust", parts[1])
    if name != "generalized":
        return Robust(_KINDS[name], scale)
    shape = parts[2] if len(parts) == 3 else 1.0
    return Robust.generalized(scale, as_number(caller, "the shape in robust", shape, -math.inf, 10, "at most 10"))


def as_lengths(caller: str, name: str, value: Any) -> list[Any]:
    """Return an option as one entry per level: "auto" alone, or lengths. A voxel size may be None."""
    if is_auto(value):
        return ["auto"]
    single = isinstance(value, str | bytes) or not (isinstance(value, Sequence) or len(getattr(value, "shape", ())))
    if not single and not 1 <= len(value) <= MAX_LEVELS:
        raise ValueError(f"{caller}: {name} has {len(value)} entries. Pass one per level, from 1 to {MAX_LEVELS}.")
    sizes = name == "voxel_size"
    return [
        None if entry is None and sizes else as_length(caller, name, entry, infinite=not sizes)
        for entry in ([value] if single else value)
    ]


def check_levels(caller: str, sizes: list[Any], distances: list[Any]) -> None:
    if any((coarse or 0) < (fine or 0) for coarse, fine in pairwise(sizes)):
        raise ValueError(f"{caller}: voxel_size is {sizes}, which grows. List the levels coarsest first.")
    if len(sizes) != len(distances) and 1 not in (len(sizes), len(distances)):
        raise ValueError(
            f"{caller}: voxel_size has {len(sizes)} entries, but max_distance has {len(distances)}. "
            "Pass one of each per level, coarsest first, or a single value for all."
        )


def as_locks(caller: str, lock: Any) -> tuple[int, ...]:
    """The positions in a twist of the named axes."""
    names = [lock] if isinstance(lock, str) or not hasattr(lock, "__iter__") else list(lock)
    for name in names:
        check_choice(caller, "an axis in lock", name, AXES)
    return tuple(sorted({AXES.index(name) for name in names}))
