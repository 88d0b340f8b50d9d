"""Which points lie in which boxes."""

from dataclasses import dataclass

from voxloom.boxes.arguments import points_and_boxes
from voxloom.frameworks import Array, Op, Spec, array_tree
from voxloom.frameworks.checks import MAX_ROWS, as_integer
from voxloom.runtime.buffers import arange, full, namespace
from voxloom.runtime.dispatch import Buffer, Kernel

# (points, boxes, batch, box_batch) -> (boxes (N,) int64,): the lowest box that holds each point, or -1.
#
# A box holds the points with its own label that lie inside it or on a face. What is not finite is skipped.
first_box = Kernel("first_box", "voxloom.boxes.{}.points")

# (points, boxes, batch, box_batch) -> (rows (E,) int64, splits (M + 1,) int64): the points of each box, ascending.
box_members = Kernel("box_members", "voxloom.boxes.{}.points")


@array_tree()
@dataclass(frozen=True, eq=False)
class BoxPoints:
    """A list of points for each box, in ascending order. Box m owns the entries `splits[m]:splits[m + 1]`.

    Attributes:
        indices: (E,) int64 rows of the points.
        splits: (M + 1,) int64.
    """

    indices: Array
    splits: Array


def check_members(count: int) -> int:
    """Refuse a result with more entries than a plan can number."""
    if count > MAX_ROWS:
        raise ValueError(
            f"Points in boxes: the result would have {count:,} entries, and the limit is {MAX_ROWS:,}. "
            "Pass some of the boxes at a time."
        )
    return count


def _first_box_shapes(points: Spec, boxes: Spec, batch: Spec | None, box_batch: Spec | None) -> tuple[Spec]:
    return (Spec(points.shape[:1], "int64"),)


def _member_shapes(points: Spec, boxes: Spec, batch: Spec | None, box_batch: Spec | None) -> tuple[Spec, Spec]:
    return Spec((None,), "int64"), Spec((None if boxes.shape[0] is None else boxes.shape[0] + 1,), "int64")


def _sample(points: Buffer, boxes: Buffer, batch: Buffer, box_batch: Buffer, *, count: int) -> tuple[Buffer]:
    check_members(len(boxes) * count)
    rows, splits = box_members(points, boxes, batch, box_batch)
    if not len(rows):
        return (full((len(boxes), count), -1, points, "int64"),)
    starts, sizes = splits[:-1, None], (splits[1:] - splits[:-1])[:, None]
    places = starts + arange(count, points, "int64") % sizes.clip(1)
    return (namespace(rows).where(sizes > 0, rows[places.clip(0, len(rows) - 1)], -1),)


def _sample_shapes(points: Spec, boxes: Spec, batch: Spec | None, box_batch: Spec | None, *, count: int) -> tuple[Spec]:
    return (Spec((boxes.shape[0], count), "int64"),)


_points_in_boxes = Op("points_in_boxes", first_box, _first_box_shapes)
list_members = Op("box_points", box_members, _member_shapes)
_sample_box_points = Op("sample_box_points", _sample, _sample_shapes)


def points_in_boxes(points: Array, boxes: Array, *, batch: Array = None, box_batch: Array = None) -> Array:
    """Find the box that each point lies in. A point on a face is inside.

    Args:
        points: (N, 3) float.
        boxes: (M, 7) float, as in `box_iou`. One that is not finite, or has a negative size, holds nothing.
        batch: (N,) integer labels, in any order. A box then holds only points with its own label.
        box_batch: (M,) labels, if and only if there is a `batch`.

    Returns:
        (N,) int64: the lowest row of a box that holds the point, or -1.

    >>> import numpy as np, voxloom as vl
    >>> points = np.array([[1.5, 1, 0], [1.5, -1, 0]])
    >>> vl.points_in_boxes(points, np.array([[0, 0, 0, 4, 2, 1, np.pi / 6]])).tolist()
    [0, -1]
    """
    return _points_in_boxes(*points_and_boxes("points_in_boxes", points, boxes, batch, box_batch))[0]


def box_points(points: Array, boxes: Array, *, batch: Array = None, box_batch: Array = None) -> BoxPoints:
    """List all the points in each box. The arguments are as in `points_in_boxes`, and a point may be in many lists.

    >>> import numpy as np
    >>> points = np.array([[0.0, 0, 0], [5, 0, 0], [1, 0, 0]])
    >>> found = box_points(points, np.array([[0.0, 0, 0, 4, 2, 1, 0], [3, 0, 0, 4, 2, 1, 0]]))
    >>> found.indices.tolist(), found.splits.tolist()
    ([0, 2, 1, 2], [0, 2, 4])
    """
    return BoxPoints(*list_members(*points_and_boxes("box_points", points, boxes, batch, box_batch)))


def sample_box_points(
    points: Array, boxes: Array, count: int, *, batch: Array = None, box_batch: Array = None
) -> Array:
    """Take the first `count` points in each box, as PointRCNN does. The other arguments are as in `points_in_boxes`.

    Returns:
        (M, count) int64 rows of the points. A box with too few repeats them in turn, and one with none gets -1.

    >>> import numpy as np
    >>> points = np.array([[0.0, 0, 0], [5, 0, 0], [1, 0, 0]])
    >>> sample_box_points(points, np.array([[0.0, 0, 0, 4, 2, 1, 0], [9, 0, 0, 4, 2, 1, 0]]), 3).tolist()
    [[0, 2, 0], [-1, -1, -1]]
    """
    caller = "sample_box_points"
    arrays = points_and_boxes(caller, points, boxes, batch, box_batch)
    return _sample_box_points(*arrays, count=as_integer(caller, "count", count, 0, MAX_ROWS))[0]
