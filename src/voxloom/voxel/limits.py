"""Limits on cells, clouds and slots, which the kernels of every device share."""

import math

from voxloom.frameworks import framework_of
from voxloom.frameworks.checks import MAX_ROWS
from voxloom.runtime.buffers import arange, cast, full, namespace
from voxloom.runtime.dispatch import Buffer
from voxloom.voxel.grid import CELL_LIMIT, Grid


def check_extent(caller: str, points: Buffer, batch: Buffer, grid: Grid, lows: list[int], highs: list[int]) -> bool:
    """Require every (cloud, *cell) to lie within the limits, given bounds on them. Return whether those do too."""
    if lows[0] >= 0 and min(lows) > -CELL_LIMIT and max(highs) < CELL_LIMIT:
        return True
    to_numpy = framework_of(points).to_numpy
    if lows[0] < 0 or highs[0] >= CELL_LIMIT:
        clouds = to_numpy(batch)
        row = int(((clouds < 0) | (clouds >= CELL_LIMIT)).argmax())
        raise ValueError(f"{caller}: batch[{row}] is {clouds[row]}. Number the clouds from 0 to {CELL_LIMIT - 1:,}.")
    strays = (abs(grid.cells(caller, to_numpy(points)).astype(float)) >= CELL_LIMIT).any(1)
    if strays.any():
        row = int(strays.argmax())
        raise ValueError(
            f"{caller}: points[{row}] is {points[row].tolist()}, more than 2**31 voxels of size {grid.size} from "
            f"{grid.origin}. Drop the stray points, raise the voxel size, or move the origin to the cloud."
        )
    return False


def ranked_keys(cells: Buffer, batch: Buffer) -> Buffer:
    """Keys for the result of `Grid.cells` where it is too wide to pack. That of skipped points is the row count."""
    xp, rows = namespace(cells), len(cells)
    inside, keys = cells[:, 0] < math.inf, full((rows,), rows, cells, "int64")
    ranks = 0 if batch is None else cast(batch, "int64")[inside]
    for column in cast(cells[inside], "int64").T:
        ranks = xp.unique((ranks << 32) + column, return_inverse=True)[1]
    keys[inside] = ranks
    return keys


def within_cap(batch: Buffer, max_voxels: int) -> Buffer:
    """Whether each entry of an ascending `batch` is among the first `max_voxels` of its cloud."""
    return arange(len(batch), batch) - namespace(batch).searchsorted(batch, batch) < max_voxels


def check_slots(caller: str, voxels: int, max_points: int) -> None:
    """Require no more slots than a plan can number."""
    if voxels * max_points > MAX_ROWS:
        raise ValueError(
            f"{caller}: {voxels:,} voxels of {max_points:,} slots make more than {MAX_ROWS:,}. "
            "Lower the cap on the points of a voxel, or on the voxels."
        )
