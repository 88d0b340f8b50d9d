"""Farthest point sampling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxloom.frameworks import Array, Op, Spec, common_framework, framework_of
from voxloom.frameworks.base import INTEGER_TYPES
from voxloom.frameworks.checks import MAX_ROWS, as_integer, check_array, check_matrix
from voxloom.frameworks.lookup import find_framework
from voxloom.runtime.buffers import arange, cast, full, namespace
from voxloom.runtime.dispatch import Buffer, Kernel

# (points, batch, starts, clouds, count, ceiling, repeat) -> (rows (clouds, count) int64,)
#
# Samples the clouds labelled 0 to clouds - 1; or, of (clouds, N, 3) points, each item, with rows counted within it.
# `starts` is None or a row per cloud. Squared distances are capped at `ceiling`, and ties go to the lowest row.
# With `repeat`, a row can be chosen again; a cloud that has no row left to choose gets -1.
farthest = Kernel("farthest", "voxloom.neighbors.{}.sampling")

# (distances (B, N, N), order (N,), count, ceiling) -> (places (B, count) int64,)
#
# The same, with `repeat`, from a matrix of distances whose rows and columns are taken in `order`.
farthest_in_matrix = Kernel("farthest_in_matrix", "voxloom.neighbors.{}.sampling")


def _too_few(count: int, cloud: str, available: int) -> ValueError:
    return ValueError(f"farthest_points: count is {count:,}, but {cloud} has {available:,} finite points. Lower count.")


def _check_starts(points: Buffer, batch: Buffer, starts: Buffer, clouds: int) -> None:
    if len(starts) != clouds:
        raise ValueError(f"farthest_points: start has {len(starts)} rows for {clouds} clouds. Pass one for each.")
    xp = namespace(points)
    rows = starts.clip(0, len(points) - 1)
    fine = (rows == starts) & xp.isfinite(points[rows]).all(1)
    if batch is not None:
        fine &= batch[rows] == arange(clouds, points)
    if not fine.all():
        cloud = fine.tolist().index(False)
        raise ValueError(
            f"farthest_points: start is {int(starts[cloud])}{f' for cloud {cloud}' * (batch is not None)}. "
            "Pass the row of one of that cloud's finite points."
        )


def _sample(points: Buffer, batch: Buffer, starts: Buffer, *, count: int) -> tuple[Buffer]:
    xp = namespace(points)
    if batch is not None:
        batch = cast(batch, "int64")
    clouds = 1 if batch is None else max(int(batch.max()) + 1, 0) if len(batch) else 0
    if clouds * count > len(points) or clouds > MAX_ROWS:
        if batch is None:
            raise _too_few(count, "the cloud", int(xp.isfinite(points).all(1).sum()))
        raise ValueError(
            f"farthest_points: count is {count:,} for each of the clouds 0 to {clouds - 1:,}, but there are only "
            f"{len(points):,} points. Lower count, or number the clouds from 0 without gaps."
        )
    if clouds * count == 0:
        rows = full((clouds, count), 0, points, "int64")
    else:
        if starts is not None:
            starts = cast(starts, "int64")
            _check_starts(points, batch, starts, clouds)
        (rows,) = farthest(points, batch, starts, clouds=clouds, count=count, ceiling=math.inf, repeat=False)
        if int(rows[:, -1].min()) < 0:
            cloud = int(rows[:, -1].argmin())
            raise _too_few(count, "the cloud" if batch is None else f"cloud {cloud}", int((rows[cloud] >= 0).sum()))
    return (rows[0] if batch is None else rows,)


def _sample_shapes(points: Spec, batch: Spec | None, starts: Spec | None, *, count: int) -> tuple[Spec]:
    return (Spec((count,) if batch is None else (None if starts is None else starts.shape[0], count), "int64"),)


def farthest_per_cloud(
    points: Buffer, batch: Buffer, starts: Buffer, counts: Buffer, *, ceiling: float, repeat: bool
) -> tuple[Buffer]:
    """`farthest`, with an int64 count for each of the clouds that int64 `batch` labels. The rows come end to end.

    A shorter sample is the start of a longer one, so clouds with like counts are sampled together and then cut short.
    """
    xp, ends, waiting = namespace(points), counts.cumsum(0), counts
    rows = full((int(counts.sum()),), -1, points, "int64")
    clouds = xp.where((batch >= 0) & (batch < len(counts)), batch, -1)
    while len(rows) and len(points) and (most := int(waiting.max())) > 0:
        now = waiting * 8 > most
        labels = xp.where(now[clouds] & (clouds >= 0), now.cumsum(0)[clouds] - 1, -1)
        options = {"clouds": int(now.sum()), "count": most, "ceiling": ceiling, "repeat": repeat}
        (chosen,) = farthest(points, labels, None if starts is None else starts[now], **options)
        turns = arange(most, points, "int64")
        wanted = turns < counts[now][:, None]
        rows[((ends - counts)[now][:, None] + turns)[wanted]] = chosen[wanted]
        waiting = xp.where(now, 0, waiting)
    return (rows,)


def _per_cloud_shapes(
    points: Spec, batch: Spec, starts: Spec | None, counts: Spec, *, ceiling: float, repeat: bool
) -> tuple[Spec]:
    return (Spec((None,), "int64"),)


def _sample_each(points: Buffer, batch: Buffer, starts: Buffer, counts: Buffer) -> tuple[Buffer]:
    xp, counts = namespace(points), cast(counts, "int64")
    batch = full((len(points),), 0, points, "int64") if batch is None else cast(batch, "int64")
    if len(batch) and int(batch.max()) >= len(counts):
        raise ValueError(
            f"farthest_points: count has {len(counts)} entries, but there is a cloud {int(batch.max()):,}. "
            "Pass one for each cloud, and number the clouds from 0."
        )
    sizes = xp.bincount(batch[(batch >= 0) & xp.isfinite(points).all(1)], minlength=len(counts))
    for cloud, (count, size) in enumerate(zip(counts.tolist(), sizes.tolist())):
        if as_integer("farthest_points", "count", count, 0, MAX_ROWS) > size:
            raise _too_few(count, f"cloud {cloud}", size)
    if starts is not None and len(points):
        starts = cast(starts, "int64")
        _check_starts(points, batch, starts, len(counts))
    return farthest_per_cloud(points, batch, starts, counts, ceiling=math.inf, repeat=False)


def _sample_each_shapes(points: Spec, batch: Spec | None, starts: Spec | None, counts: Spec) -> tuple[Spec]:
    return (Spec((None,), "int64"),)


_farthest = Op("farthest", _sample, _sample_shapes)
_farthest_each = Op("farthest_each", _sample_each, _sample_each_shapes)
sample_per_cloud = Op("farthest_per_cloud", farthest_per_cloud, _per_cloud_shapes)


def _per_cloud(name: str, value: Any, points: Array) -> Array:
    """An integer for each cloud, as a vector beside the points."""
    caller, framework = "farthest_points", framework_of(points)
    if find_framework(value) is None:
        listed = value if isinstance(value, Sequence) else [value]
        numbers = np.array([as_integer(caller, name, number, 0, MAX_ROWS) for number in listed], np.int64)
        value = framework.from_buffer(numbers, points)
    common_framework(caller, points=points, **{name: value})
    value = framework.reshape(value, (-1,))
    check_array(caller, name, framework, value, ("B",), INTEGER_TYPES)
    return value


def farthest_points(
    points: Array,
    count: int | Sequence[int] | Array,
    *,
    batch: Array = None,
    start: int | Sequence[int] | Array | None = None,
) -> Array:
    """Choose points that spread evenly: each is exactly the farthest from all that came before it.

    Ties go to the lowest row. No row is chosen twice, and none that is not finite.

    Args:
        points: (N, 3) float.
        count: How many to choose from every cloud, or a number for each. A cloud must have that many finite points.
        batch: (N,) integer labels, in any order, of the clouds 0 to B - 1. Rows with a negative label are left out.
        start: The first row to choose, or one for each cloud. By default it is the cloud's first finite row.

    Returns:
        int64 rows of `points`, in the order chosen: (count,), or (B, count) with a batch. With a count for each
        cloud, their rows come end to end in one vector.

    >>> import numpy as np, voxloom as vl
    >>> points = np.array([[0.0, 0, 0], [0, 0, 0], [1, 0, 0], [5, 0, 0]])
    >>> vl.farthest_points(points, 4).tolist()
    [0, 3, 2, 1]
    >>> vl.farthest_points(points, [1, 2], batch=np.array([0, 1, 1, 1])).tolist()
    [0, 1, 3]
    """
    caller = "farthest_points"
    framework = common_framework(caller, points=points, batch=batch)
    check_matrix(caller, framework, "points", points, 3, batch=batch)
    points = framework.widened(points)
    starts = None if start is None else _per_cloud("start", start, points)
    if isinstance(count, Sequence) or len(getattr(count, "shape", ())):
        return _farthest_each(points, batch, starts, _per_cloud("count", count, points))[0]
    return _farthest(points, batch, starts, count=as_integer(caller, "count", count, 0, MAX_ROWS))[0]
