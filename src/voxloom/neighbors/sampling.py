"""Farthest point sampling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxloom.frameworks import Array, Op, Spec, common_framework
from voxloom.frameworks.base import INTEGER_TYPES
from voxloom.frameworks.checks import MAX_ROWS, as_integer, check_array
from voxloom.frameworks.lookup import find_framework
from voxloom.neighbors.arguments import check_cloud, search_dtype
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


_farthest = Op("farthest", _sample, _sample_shapes)


def farthest_points(
    points: Array, count: int, *, batch: Array = None, start: int | Sequence[int] | Array | None = None
) -> Array:
    """Choose points that spread evenly: each is exactly the farthest from all that came before it.

    Ties go to the lowest row. No row is chosen twice, and none that is not finite.

    Args:
        points: (N, 3) float.
        count: How many to choose from each cloud. Every cloud must have that many finite points.
        batch: (N,) integer labels, in any order, of the clouds 0 to B - 1. Rows with a negative label are left out.
        start: The first row to choose, or one for each cloud. By default it is the cloud's first finite row.

    Returns:
        int64 rows of `points`, in the order chosen: (count,), or (B, count) with a batch.

    >>> import numpy as np, voxloom as vl
    >>> points = np.array([[0.0, 0, 0], [0, 0, 0], [1, 0, 0], [5, 0, 0]])
    >>> vl.farthest_points(points, 4).tolist()
    [0, 3, 2, 1]
    """
    caller = "farthest_points"
    framework = common_framework(caller, points=points, batch=batch)
    check_cloud(caller, framework, "points", points, "batch", batch)
    count = as_integer(caller, "count", count, 0, MAX_ROWS)
    if start is not None:
        if find_framework(start) is None:
            listed: Any = start if isinstance(start, Sequence) else [start]
            rows = np.array([as_integer(caller, "start", row, 0, MAX_ROWS) for row in listed], np.int64)
            start = framework.from_buffer(rows, points)
        common_framework(caller, points=points, start=start)
        start = framework.reshape(start, (-1,))
        check_array(caller, "start", framework, start, ("B",), INTEGER_TYPES)
    return _farthest(framework.astype(points, search_dtype(framework.dtype(points))), batch, start, count=count)[0]
