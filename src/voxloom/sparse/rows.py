"""Operators that say where a sparse tensor's rows go when it is densified, pruned or split by cloud."""

import math

from voxloom.frameworks import Op, Spec
from voxloom.frameworks.checks import MAX_ROWS
from voxloom.runtime.buffers import cast, full, namespace
from voxloom.runtime.dispatch import Buffer, Kernel
from voxloom.sparse.window import Axes

MAX_CLOUDS = 2**24  # in a result with a row for each
_ONE, _SOME_ROWS = Spec((1,), "int32"), Spec((None,), "int32")


def check_one_cloud(caller: str, clouds: int) -> None:
    if clouds > 1:
        raise ValueError(f"{caller}: batch is None, but the sites are those of {clouds} clouds. Pass each row's cloud.")


def _count_clouds(last_cloud: Buffer, batch_size: int | None) -> int:
    return int(last_cloud[0]) + 1 if batch_size is None else batch_size


def _last_cloud_shapes(batch: Spec) -> tuple[Spec]:
    return (_ONE,)


def _last_cloud(batch: Buffer) -> tuple[Buffer]:
    """The greatest cloud number, or -1."""
    return (namespace(batch).amax(batch, 0, keepdims=True) if batch.shape[0] else full((1,), -1, batch),)


def _only_cloud_shapes(queries: Spec, last_cloud: Spec, *, caller: str) -> tuple[Spec]:
    return (Spec(queries.shape[:1], "int32"),)


def _only_cloud(queries: Buffer, last_cloud: Buffer, *, caller: str) -> tuple[Buffer]:
    """A batch of zeros for the queries, if there is no other cloud."""
    check_one_cloud(caller, _count_clouds(last_cloud, None))
    return (full((len(queries),), 0, queries),)


def _clouds_shapes(batch: Spec, last_cloud: Spec | None, *, batch_size: int | None) -> tuple[Spec]:
    return (Spec((batch_size, 0), "int32"),)


def _clouds(batch: Buffer, last_cloud: Buffer, *, batch_size: int | None) -> tuple[Buffer]:
    """An array with a row per cloud and no columns."""
    count = _count_clouds(last_cloud, batch_size)
    if count > MAX_CLOUDS:
        raise ValueError(
            f"Sites: batch and batch_size make {count:,} clouds, and the limit for a row per cloud is {MAX_CLOUDS:,}. "
            "Number the clouds from 0, without gaps."
        )
    return (full((count, 0), 0, batch),)


def _dense_shapes(
    coords: Spec, batch: Spec, last_cloud: Spec | None, *, shape: Axes, batch_size: int | None
) -> tuple[Spec, Spec]:
    return Spec((batch_size, math.prod(shape)), "int32"), batch


def _dense_cells(
    coords: Buffer, batch: Buffer, last_cloud: Buffer, *, shape: Axes, batch_size: int | None
) -> tuple[Buffer, Buffer]:
    """The row in each cell of each cloud, or -1; and the cell of each row."""
    clouds, volume = _count_clouds(last_cloud, batch_size), math.prod(shape)
    if max(clouds, 1) * volume > MAX_ROWS:
        raise ValueError(
            f"dense: {clouds} grids of shape {shape} have {clouds * volume:,} cells, and the limit is {MAX_ROWS:,}. "
            "Downsample first."
        )
    rows, cells = _number_cells(coords, batch, shape=shape, count=clouds * volume)
    return rows.reshape(clouds, volume), cells


def _occupied_shapes(dense: Spec) -> tuple[Spec, Spec, Spec, Spec]:
    return _SOME_ROWS, Spec((None, len(dense.shape) - 2), "int32"), _SOME_ROWS, _ONE


def _occupied_cells(dense: Buffer) -> tuple[Buffer, ...]:
    """Of a (B, C, *shape) array: the flat number, coords and batch of each cell that is not all zero; and B - 1."""
    xp, occupied = namespace(dense), (dense != 0).any(1)
    batch, *axes = xp.where(occupied)
    rows = cast(xp.where(occupied.reshape(-1))[0], "int32")
    return rows, cast(xp.stack(axes, 1), "int32"), cast(batch, "int32"), full((1,), len(dense) - 1, rows)


def _true_shapes(mask: Spec) -> tuple[Spec]:
    return (_SOME_ROWS,)


def _true_rows(mask: Buffer) -> tuple[Buffer]:
    return (cast(namespace(mask).where(mask)[0], "int32"),)


def _matched_shapes(table: Spec, batch: Spec, other_batch: Spec, *, caller: str) -> tuple[Spec]:
    return (batch,)


def _matched_rows(table: Buffer, batch: Buffer, other_batch: Buffer, *, caller: str) -> tuple[Buffer]:
    """The one row of a table from other sites to these, if both have the same sites."""
    mine, theirs, shared = (int((array >= 0).sum()) for array in (batch, other_batch, table))
    if not mine == theirs == shared:
        raise ValueError(
            f"{caller}: the tensors have {mine:,} and {theirs:,} sites, of which they share {shared:,}. "
            "Give them the same sites, as by passing one as the onto of the other's convolution."
        )
    return (table[0] + 0,)


# Returns the row in each of `count` cells, and the cell of each row; -1 for none.
_number_cells = Kernel("number_cells", "voxloom.sparse.{}.cells")

last_cloud = Op("last_cloud", _last_cloud, _last_cloud_shapes)
only_cloud = Op("only_cloud", _only_cloud, _only_cloud_shapes, strided=(0,))
clouds = Op("clouds", _clouds, _clouds_shapes)
dense_cells = Op("dense_cells", _dense_cells, _dense_shapes)
occupied_cells = Op("occupied_cells", _occupied_cells, _occupied_shapes)
true_rows = Op("true_rows", _true_rows, _true_shapes)
matched_rows = Op("matched_rows", _matched_rows, _matched_shapes)
