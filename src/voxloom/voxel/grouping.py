"""The planner: which points share a voxel?"""

import math
from typing import Any, NamedTuple

from voxloom.frameworks import Array, Framework, Op, Spec, common_framework
from voxloom.frameworks.base import FLOAT_TYPES, HALF_TYPES, INTEGER_TYPES
from voxloom.frameworks.checks import check_array, check_same_rows
from voxloom.primitives.edges import Edges, Lists
from voxloom.runtime.dispatch import Buffer, Kernel
from voxloom.voxel.grid import CELL_LIMIT, Grid

FEATURE_TYPES = (*FLOAT_TYPES, *(dtype for dtype in INTEGER_TYPES if dtype != "uint64"))


class Groups(NamedTuple):
    """N points sorted into M voxels, in int32.

    Attributes:
        splits: (M + 1,): voxel i holds the points `order[splits[i]:splits[i + 1]]`, in ascending order.
        order: (N,), with the skipped points last.
        inverse: (N,): each point's voxel, or -1.
        coords: (M, D), sorted within each cloud.
        batch: (M,), ascending.
        counts: (M,).
    """

    splits: Array
    order: Array
    inverse: Array
    coords: Array
    batch: Array
    counts: Array

    def edges(self) -> Edges:
        """The plan that takes points to their voxels."""
        return Edges(Lists(self.splits, self.order), self.inverse, Lists(None, self.inverse[:, None]))


def check_cloud(caller: str, points: Array, features: Array, batch: Array, axes: int = 3) -> Framework:
    """Check the arrays that describe a cloud, and return their framework."""
    framework = common_framework(caller, points=points, features=features, batch=batch)
    check_array(caller, "points", framework, points, ("N", axes), FLOAT_TYPES)
    if features is not None:
        check_array(caller, "features", framework, features, ("N", "C"), FEATURE_TYPES)
        check_same_rows(caller, "features", features, "points", points)
    if batch is not None:
        check_array(caller, "batch", framework, batch, ("N",), INTEGER_TYPES)
        check_same_rows(caller, "batch", batch, "points", points)
    return framework


def widened(framework: Framework, array: Array) -> Array:
    """The array in float32, if it is of a half type."""
    return framework.astype(array, "float32") if framework.dtype(array) in HALF_TYPES else array


def group_points(caller: str, framework: Framework, points: Array, batch: Array, grid: Grid) -> Groups:
    """Sort points into the cells of a grid. Those that are not finite, or lie outside it, are skipped."""
    return Groups(*_group(widened(framework, points), batch, caller=caller, **grid._asdict()))


def locate_points(caller: str, framework: Framework, points: Array, grid: Grid) -> Array:
    """Each point's cell, (N, D) int32, with -1 all along a skipped row."""
    return _locate(widened(framework, points), caller=caller, **grid._asdict())[0]


def _first_beyond(column: Buffer, low: int) -> int:
    return int((((column < low) | (column == CELL_LIMIT)) * 1).argmax())


def _checked_cells(points: Buffer, batch: Buffer, caller: str, grid: Grid) -> tuple[Buffer, Buffer, int]:
    """Return the cells, their bounds, and how many cells those enclose."""
    cells, bounds = _locate_cells(points, batch, grid=grid)
    negated, highs = bounds.tolist()
    if highs[0] == CELL_LIMIT:
        row = _first_beyond(cells[:, 0], -1)
        raise ValueError(
            f"{caller}: batch[{row}] is {int(batch[row])}. Number the clouds from 0 to {CELL_LIMIT - 1:,}."
        )
    for column in range(1, len(highs)):
        if CELL_LIMIT in (negated[column], highs[column]):
            row = _first_beyond(cells[:, column], 1 - CELL_LIMIT)
            raise ValueError(
                f"{caller}: points[{row}] is {points[row].tolist()}, more than 2**31 voxels of size {grid.size} from "
                f"{grid.origin}. Drop the stray points, raise the voxel size, or move the origin to the cloud."
            )
    return cells, bounds, math.prod([max(high + low + 1, 0) for low, high in zip(negated, highs)])


def _group_forward(points: Buffer, batch: Buffer, *, caller: str, **grid: Any) -> tuple[Buffer, ...]:
    cells, bounds, volume = _checked_cells(points, batch, caller, Grid(**grid))
    return _group_cells(cells, bounds, volume=volume)


def _group_shapes(points: Spec, batch: Spec | None, **_: Any) -> tuple[Spec, ...]:
    rows, axes = points.shape
    return tuple(Spec(shape, "int32") for shape in [(None,), (rows,), (rows,), (None, axes), (None,), (None,)])


def _locate_forward(points: Buffer, *, caller: str, **grid: Any) -> tuple[Buffer]:
    return (_checked_cells(points, None, caller, Grid(**grid))[0][:, 1:] + 0,)


# (points, batch, *, grid) -> (cells, bounds), in int32. A row of cells (N, 1 + D) is a point's cloud and cell, or all
# -1 if it is skipped. Cells are clamped to ±CELL_LIMIT, and a cloud's number that is out of range becomes CELL_LIMIT.
# bounds (2, 1 + D) holds the maxima of -cells and of cells over the other rows, or -CELL_LIMIT if there are none.
_locate_cells = Kernel("locate_cells", "voxloom.voxel.{}.grouping")

# (cells, bounds, *, volume) -> the fields of Groups. `volume` is the number of cells within the bounds.
_group_cells = Kernel("group_cells", "voxloom.voxel.{}.grouping")

_group = Op("group_points", _group_forward, _group_shapes)
_locate = Op("locate_points", _locate_forward, lambda points, **_: (Spec(points.shape, "int32"),))
