"""Operators that say where a sparse tensor's rows go when it is densified, pruned or split by cloud."""

import math

from voxloom.frameworks import Op, Spec
from voxloom.frameworks.checks import MAX_ROWS
from voxloom.frameworks.eager import capturing
from voxloom.runtime.buffers import arange, cast, full, namespace
from voxloom.runtime.dispatch import Buffer
from voxloom.sparse.window import Axes

MAX_CLOUDS = 2**24  # in a result with a row for each


def _count_clouds(batch: Buffer, batch_size: int | None) -> int:
    if batch_size is not None and capturing(batch):
        return batch_size
    count = int(batch.max()) + 1 if len(batch) else 0
    if batch_size is not None and count > batch_size:
        raise ValueError(
            f"Sites: batch reaches {count - 1}, but batch_size is {batch_size}, so it has been edited in place. "
            "Make new sites from a copy."
        )
    return count if batch_size is None else batch_size


def _clouds(batch: Buffer, *, batch_size: int | None) -> tuple[Buffer]:
    count = _count_clouds(batch, batch_size)
    if count > MAX_CLOUDS:
        raise ValueError(
            f"Sites: batch and batch_size make {count:,} clouds, and the limit for a row per cloud is {MAX_CLOUDS:,}. "
            "Number the clouds from 0, without gaps."
        )
    return (full((count, 0), 0, batch),)


def _dense_cells(coords: Buffer, batch: Buffer, *, shape: Axes, batch_size: int | None) -> tuple[Buffer, Buffer]:
    clouds, volume = _count_clouds(batch, batch_size), math.prod(shape)
    if max(clouds, 1) * volume > MAX_ROWS:
        raise ValueError(
            f"dense: {clouds} grids of shape {shape} have {clouds * volume:,} cells, and the limit is {MAX_ROWS:,}. "
            "Downsample first."
        )
    cells, inside = batch, batch >= 0
    for axis, size in enumerate(shape):
        cells, inside = cells * size + coords[:, axis], inside & (coords[:, axis] >= 0) & (coords[:, axis] < size)
    cells = namespace(batch).where(inside, cells, -1)
    rows = full((clouds * volume + 1,), -1, batch)  # padding lands in the last cell
    rows[cells] = arange(len(cells), batch)
    return rows[:-1].reshape(clouds, volume), cells


def _occupied_cells(cells: Buffer) -> tuple[Buffer, ...]:
    xp, occupied = namespace(cells), (cells != 0).any(1)
    batch, *axes = xp.where(occupied)
    rows = cast(xp.where(occupied.reshape(-1))[0], "int32")
    return rows, cast(xp.stack(axes, 1), "int32"), cast(batch, "int32")


def _true_rows(mask: Buffer) -> tuple[Buffer]:
    return (cast(namespace(mask).where(mask)[0], "int32"),)


_SOME_ROWS = Spec((None,), "int32")

# (batch, *, batch_size) -> an array with a row per cloud and no columns
clouds = Op("clouds", _clouds, lambda batch, batch_size: (Spec((batch_size, 0), "int32"),))

# (coords, batch, *, shape, batch_size) -> the row in each cell of each cloud, or -1; and the cell of each row
dense_cells = Op(
    "dense_cells",
    _dense_cells,
    lambda coords, batch, shape, batch_size: (Spec((batch_size, math.prod(shape)), "int32"), batch),
)

# (a dense (B, C, *shape) array,) -> the flat number, coords and batch of each cell with a channel that is not zero
occupied_cells = Op(
    "occupied_cells",
    _occupied_cells,
    lambda dense: (_SOME_ROWS, Spec((None, len(dense.shape) - 2), "int32"), _SOME_ROWS),
)

true_rows = Op("true_rows", _true_rows, lambda mask: (_SOME_ROWS,))
