"""Pooling features into a grid that turns with each box."""

import math
from collections.abc import Sequence

from voxloom.boxes.arguments import points_and_boxes
from voxloom.boxes.points import check_members, list_members
from voxloom.frameworks import Array, Op, Spec, common_framework
from voxloom.frameworks.base import FLOAT_TYPES
from voxloom.frameworks.checks import MAX_ROWS, as_integer, as_integers, check_array, check_choice, check_same_rows
from voxloom.primitives import CSR, Adjacency
from voxloom.primitives.reduction import REDUCTIONS, reduce_rows
from voxloom.runtime.buffers import arange, cast, full, namespace, repeat, stable_order
from voxloom.runtime.dispatch import Buffer


def _cells(points: Buffer, boxes: Buffer, grid: Sequence[int]) -> Buffer:
    """The cell of each point, in the box on the same row."""
    xp = namespace(points)
    (x, y, z), cos, sin = (points - boxes[:, :3]).T, xp.cos(boxes[:, 6]), xp.sin(boxes[:, 6])
    cells = 0
    for offset, size, count in zip((x * cos + y * sin, y * cos - x * sin, z), boxes[:, 3:6].T, grid):
        steps = (offset + size / 2) / xp.where(size > 0, size / count, 1)
        cells = cells * count + cast(steps, "int64").clip(0, count - 1)
    return cells


def _group(
    points: Buffer, boxes: Buffer, rows: Buffer, splits: Buffer, *, grid: tuple[int, ...], max_points: int
) -> tuple[Buffer, Buffer]:
    xp, total = namespace(points), check_members(len(boxes) * math.prod(grid))
    owners = repeat(arange(len(boxes), points, "int64"), splits, len(rows))
    cells = owners * math.prod(grid) + _cells(points[rows], boxes[owners], grid)
    order = stable_order(cells)
    rows, cells = rows[order], cells[order]
    if max_points < len(rows):
        kept = arange(len(rows), points) - xp.searchsorted(cells, cells) < max_points
        rows, cells = rows[kept], cells[kept]
    splits = full((total + 1,), 0, points)
    splits[1:] = xp.bincount(cells, minlength=total).cumsum(0)
    return splits, cast(rows, "int32")


def _group_shapes(
    points: Spec, boxes: Spec, rows: Spec, splits: Spec, *, grid: tuple[int, ...], max_points: int
) -> tuple[Spec, Spec]:
    size = None if boxes.shape[0] is None else boxes.shape[0] * math.prod(grid) + 1
    return Spec((size,), "int32"), Spec((None,), "int32")


# (points, boxes, rows, splits, grid, max_points) -> (splits, columns)
#
# Deals the points that `list_members` found in each box into its cells, and keeps the first of each cell.
group_in_cells = Op("box_cells", _group, _group_shapes)


def box_pool(
    points: Array,
    features: Array,
    boxes: Array,
    grid: int | Sequence[int],
    *,
    reduce: str = "max",
    max_points: int | None = None,
    batch: Array = None,
    box_batch: Array = None,
) -> Array:
    """Cut each box into equal cells, and merge the features of the points in each: the RoI-aware pooling of Part-A².

    Args:
        points: (N, 3) float. For a sparse tensor, pass the centres of its voxels.
        features: (N, C) float.
        boxes: (M, 7) float, as in `points_in_boxes`. They may overlap.
        grid: The cells along a box's own x, y and z, or one number for all three.
        reduce: "max", "min", "mean" or "sum". Ties go to the lowest row.
        max_points: Merge only so many of a cell's first points.
        batch: (N,) integer labels, in any order. A box then holds only points with its own label.
        box_batch: (M,) labels, if and only if there is a `batch`.

    Returns:
        (M, X, Y, Z, C), with 0 in an empty cell. Gradients reach the features only.

    >>> import numpy as np
    >>> points, features = np.array([[-1.0, 0, 0], [1, 0, 0], [1.5, 0, 0]]), np.array([[1.0], [2.0], [3.0]])
    >>> box_pool(points, features, np.array([[0.0, 0, 0, 4, 2, 1, 0]]), (2, 1, 1)).ravel().tolist()
    [1.0, 3.0]
    """
    caller = "box_pool"
    arrays = points_and_boxes(caller, points, boxes, batch, box_batch)
    framework = common_framework(caller, points=points, features=features)
    check_array(caller, "features", framework, features, ("N", "C"), FLOAT_TYPES)
    check_same_rows(caller, "features", features, "points", points)
    check_choice(caller, "reduce", reduce, REDUCTIONS)
    grid = as_integers(caller, "grid", grid, 3, 1)
    max_points = MAX_ROWS if max_points is None else as_integer(caller, "max_points", max_points, 1)
    splits, rows = group_in_cells(*arrays[:2], *list_members(*arrays), grid=grid, max_points=max_points)
    pooled = reduce_rows(features, Adjacency(CSR(splits, rows), features), reduce, splits[1:] - splits[:-1])
    return framework.reshape(pooled, (framework.rows(boxes), *grid, features.shape[1]))
