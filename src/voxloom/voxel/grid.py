"""A grid, and the rule that takes a point to its cell."""

import math
from typing import NamedTuple

import numpy as np

from voxloom.frameworks import Array, Framework
from voxloom.runtime.buffers import device_of, namespace, to_device
from voxloom.runtime.dispatch import Buffer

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
        reverse_axes: List the axes of a cell, and so sort by them, from last to first.
    """

    size: Axes
    origin: Axes
    shape: tuple[int, ...] | None = None
    upper: Axes | None = None
    reciprocal: bool = False
    reverse_axes: bool = False

    def table(self, caller: str, dtype: str) -> np.ndarray:
        """What kernels read, (5, D): origin, size or its reciprocal, least and greatest position, last cell."""
        axes, tiny, largest = len(self.size), float(np.finfo(dtype).tiny), float(np.finfo(dtype).max)
        if min(self.size) < tiny or max(map(abs, self.size + self.origin + (self.upper or ()))) > largest:
            raise ValueError(
                f"{caller}: a voxel size of {self.size} from {self.origin} does not fit the points' type, {dtype}. "
                f"Keep sizes from {tiny:.2g} and all numbers within ±{largest:.2g}."
            )
        bounded = self.shape is not None or self.upper is not None
        last = [math.inf] * axes if self.shape is None else [cells - 1 for cells in self.shape]
        least, greatest = self.origin if bounded else [-largest] * axes, self.upper or [largest] * axes
        table = np.array([self.origin, self.size, least, greatest, last], dtype)
        if self.reciprocal:
            table[1] = 1 / table[1]
        if self.shape is not None:  # float32 may round a last cell up, past the end
            np.nextafter(table[4], 0, out=table[4], where=table[4] > np.array(last))
        return table

    def cells(self, caller: str, points: Buffer) -> Buffer:
        """The rule itself, for cold paths: the cells of (N, D or more) points as floats, all NaN in a skipped row."""
        xp, axes = namespace(points), len(self.size)
        table = self.table(caller, f"float{8 * points.itemsize}")
        points, (origin, scale, least, greatest, last) = points[:, :axes], to_device(table, device_of(points))
        with np.errstate(all="ignore"):
            cells = xp.floor((points - origin) * scale if self.reciprocal else (points - origin) / scale)
        inside = ((points >= least) & (points <= greatest) & (cells <= last)).all(1)[:, None]
        return xp.where(inside, xp.flip(cells, (1,)) if self.reverse_axes else cells, math.nan)

    def centres(self, framework: Framework, coords: Array, dtype: str) -> Array:
        """The centre of each cell of `coords` (M, D)."""
        size, origin = (framework.from_buffer(np.array(axes, dtype), coords) for axes in (self.size, self.origin))
        return framework.astype(coords, dtype) * size + size / 2 + origin


def boxed_grid(caller: str, size: Axes, low: Axes, high: Axes, dtype: str = "float64") -> Grid:
    """The grid that fills a box with a whole number of cells: the nearest to its extent, worked out in `dtype`."""
    with np.errstate(all="ignore"):
        cells = tuple(((np.array(high, dtype) - np.array(low, dtype)) / np.array(size, dtype)).tolist())
    if not all(0.5 <= count < CELL_LIMIT - 1 for count in cells):
        raise ValueError(
            f"{caller}: the box from {low} to {high} spans {cells} voxels of size {size}. "
            f"Give the low corner first, and a size that makes 1 to {CELL_LIMIT - 2:,} voxels along each axis."
        )
    return Grid(size, low, tuple(math.floor(count + 0.5) for count in cells))
