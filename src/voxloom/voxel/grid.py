"""A grid, and the rule that takes a point to its cell."""

import math
from typing import Any, NamedTuple

import numpy as np

from voxloom.frameworks import Array, Framework
from voxloom.frameworks.lookup import find_framework

Axes = tuple[float, ...]

CELL_LIMIT = 2**31 - 1
"""Cells lie strictly between this and its negative. Kernels clamp to it, which is how an overflow shows."""


class Grid(NamedTuple):
    """A point p lies in cell floor((p - origin) / size), worked out in the type of p.

    Attributes:
        size: A cell's edge along each axis.
        origin: The low corner of cell 0.
        shape: Skip the points outside these many cells, counted from 0.
        upper: Skip the points outside [origin, upper].
        reciprocal: Multiply by 1 / size, which rounds differently at a border.
        backwards: List the axes of a cell, and so sort by them, from last to first.
    """

    size: Axes
    origin: Axes
    shape: tuple[int, ...] | None = None
    upper: Axes | None = None
    reciprocal: bool = False
    backwards: bool = False

    def table(self, dtype: str) -> np.ndarray:
        """What kernels read, (5, D): origin, size or its reciprocal, least and greatest position, last cell."""
        axes, largest = len(self.size), np.finfo(dtype).max
        bounded = self.shape is not None or self.upper is not None
        rows = [
            self.origin,
            self.size,
            self.origin if bounded else [-largest] * axes,
            self.upper or [largest] * axes,
            [math.inf] * axes if self.shape is None else [cells - 1 for cells in self.shape],
        ]
        with np.errstate(over="ignore", divide="ignore"):
            table = np.array(rows, dtype)
            table[:4] = table[:4].clip(-largest, largest)
            if self.reciprocal:
                table[1] = 1 / table[1]
        return table

    def centres(self, framework: Framework, coords: Array, dtype: str) -> Array:
        """The centre of each cell of `coords` (M, D)."""
        size, origin = (framework.from_buffer(np.array(axes, dtype), coords) for axes in (self.size, self.origin))
        return framework.astype(coords, dtype) * size + size / 2 + origin


def as_axes(caller: str, name: str, value: Any, axes: int = 3, *, positive: bool = False) -> Axes:
    """Return a finite number per axis, given one for all axes or one for each."""
    if type(value) is float or (type(value) is int and abs(value) < 2**63):
        numbers = (float(value),) * axes
    else:
        framework = find_framework(value)
        try:
            given = np.asarray(value if framework is None else framework.to_numpy(value))
            numbers = tuple(np.broadcast_to(given.astype(float, casting="same_kind"), axes).tolist())
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{caller}: {name} is {value!r}. Pass one number, or {axes}, one for each axis.") from None
    low = 0 if positive else -math.inf
    for number in numbers:
        if not low < number < math.inf:
            raise ValueError(f"{caller}: {name} is {value!r}. Pass finite numbers{' above 0' * positive}.")
    return numbers


def boxed_grid(caller: str, size: Axes, low: Axes, high: Axes) -> Grid:
    """The grid that fills a box with a whole number of cells, the nearest to its extent."""
    cells = [(b - a) / edge for a, b, edge in zip(low, high, size)]
    if not all(0.5 <= count < CELL_LIMIT - 1 for count in cells):
        raise ValueError(
            f"{caller}: the box from {low} to {high} spans {tuple(cells)} voxels of size {size}. "
            f"Give the low corner first, and a size that makes 1 to {CELL_LIMIT - 2:,} voxels along each axis."
        )
    return Grid(size, low, tuple(math.floor(count + 0.5) for count in cells))
