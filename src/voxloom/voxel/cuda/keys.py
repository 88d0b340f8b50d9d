"""Giving each point a key that sorts as its (cloud, *cell) does."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from voxloom.keys.cuda.fields import field_bits, pack_rows
from voxloom.keys.layout import key_layout
from voxloom.primitives.cuda.reduce import owning_list
from voxloom.runtime.launch import cdiv, cuda_kernel, next_power_of_2
from voxloom.voxel.grid import CELL_LIMIT, Grid
from voxloom.voxel.limits import check_extent, ranked_keys

_LIMIT = tl.constexpr(CELL_LIMIT)
_BLOCK = tl.constexpr(256)


class DeviceGrid(NamedTuple):
    """A grid as kernels take it.

    Attributes:
        rule: `Grid.table`.
        constants: What `locate` needs to know when it is compiled.
        bounds: Those of a grid with a shape, as `_find_bounds` would find them if one cloud filled it.
        end: The end of the keys within those bounds.
    """

    rule: torch.Tensor
    constants: dict[str, Any]
    bounds: torch.Tensor | None
    end: int


@lru_cache(64)
def device_grid(caller: str, grid: Grid, dtype: torch.dtype, device: torch.device) -> DeviceGrid:
    axes, bounds, end = len(grid.size), None, 0
    table = grid.table(caller, "float64" if dtype == torch.float64 else "float32")
    if grid.shape is not None:
        last = [cells - 1 for cells in (grid.shape[::-1] if grid.reverse_axes else grid.shape)]
        bounds = torch.tensor([0] * (axes + 2) + last, dtype=torch.int32, device=device)
        end = key_layout([0] * axes, last).end
    columns = next_power_of_2(1 + axes)
    constants = {"AXES": axes, "COLUMNS": columns, "REVERSE_AXES": grid.reverse_axes, "RECIPROCAL": grid.reciprocal}
    return DeviceGrid(torch.from_numpy(table).to(device), constants, bounds, end)


def voxel_keys(
    points: torch.Tensor, batch: torch.Tensor | None, caller: str, grid: Grid, on_device: DeviceGrid
) -> tuple[torch.Tensor, int]:
    """Return the keys, and the key of skipped points, which is above the rest."""
    (rows, stride), (rule, constants, bounds, skipped), columns = points.shape, on_device, 1 + len(grid.size)
    programs = cdiv(rows, _BLOCK.value)
    if bounds is None or batch is not None:
        bounds = points.new_full((2 * columns,), -CELL_LIMIT, dtype=torch.int32)
        _find_bounds(programs, points, batch, rule, bounds, rows, stride, **constants)
        maxima = bounds.tolist()
        lows, highs = [-negated for negated in maxima[:columns]], maxima[columns:]
        check_extent(caller, points, batch, grid, lows, highs)
        skipped = key_layout(lows, highs).end
    if skipped >= 2**63:
        return ranked_keys(grid.cells(caller, points), batch), rows
    keys = points.new_empty(rows, dtype=torch.int32 if skipped < 2**31 else torch.int64)  # half the passes of the sort
    _pack(programs, points, batch, rule, bounds, keys, rows, stride, skipped, **constants)
    return keys, skipped


@triton.jit
def locate(
    points: tl.tensor,
    batch: tl.tensor,
    rule: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    stride: tl.tensor,
    AXES: tl.constexpr,
    COLUMNS: tl.constexpr,
    REVERSE_AXES: tl.constexpr,
    RECIPROCAL: tl.constexpr,
) -> tl.tuple:
    """A tile with the (cloud, *cell) of each row, then zeros, and a column that says which rows are not skipped.

    Whatever is out of range becomes ±CELL_LIMIT.
    """
    column, row, live = tl.arange(0, COLUMNS)[None, :], row[:, None], live[:, None]
    axis, spatial = AXES - column if REVERSE_AXES else column - 1, (column > 0) & (column <= AXES)
    origin, scale = tl.load(rule + axis, spatial, 0), tl.load(rule + AXES + axis, spatial, 1)
    least, greatest = tl.load(rule + 2 * AXES + axis, spatial, 0), tl.load(rule + 3 * AXES + axis, spatial, 0)
    p = tl.load(points + row * stride + axis, live & spatial, 0)
    if RECIPROCAL:
        cell = (p - origin) * scale
    elif p.dtype.is_fp32():  # where the operator is only approximate
        cell = tl.div_rn(p - origin, tl.broadcast_to(scale, p.shape))
    else:
        cell = (p - origin) / scale
    whole = tl.floor(cell)
    cell = tl.where(whole > cell, -1, whole)  # the instruction takes a subnormal number for 0
    within = (p >= least) & (p <= greatest) & (cell <= tl.load(rule + 4 * AXES + axis, spatial, 0))
    fits = tl.abs(cell) < 2147483648.0
    entry = tl.maximum(tl.where(fits, tl.where(fits, cell, 0).to(tl.int32), _LIMIT), -_LIMIT)
    if batch is not None:
        cloud = tl.load(batch + row, live, 0).to(tl.int64)
        entry = tl.where(column == 0, tl.where((cloud >= 0) & (cloud < _LIMIT), cloud, _LIMIT).to(tl.int32), entry)
    return entry, live & (tl.min(within.to(tl.int32), 1, keep_dims=True) > 0)


@triton.jit
def store_cells(
    clouds: tl.tensor, coords: tl.tensor, voxel: tl.tensor, live: tl.tensor, entry: tl.tensor, AXES: tl.constexpr
) -> None:
    """Write a tile of `locate` to the rows `voxel` of `clouds` and `coords`."""
    column, voxel, live = tl.arange(0, entry.shape[1])[None, :], voxel.to(tl.int64)[:, None], live[:, None]
    tl.store(clouds + voxel + column, entry, live & (column == 0))
    tl.store(coords + voxel * AXES + column - 1, entry, live & (column > 0) & (column <= AXES))


@triton.jit
def read_sorted(keys: tl.tensor, i: tl.tensor, rows: tl.tensor, skipped: tl.tensor) -> tl.tuple:
    """The key at each sorted position, whether its point is in a voxel, and whether it is the last one there."""
    key = tl.load(keys + i, i < rows, 0)
    kept = (i < rows) & (key.to(tl.int64) < skipped)
    return key, kept, kept & (key != tl.load(keys + i + 1, i + 1 < rows, -1))


@triton.jit
def first_position(keys: tl.tensor, rows: tl.tensor, key: tl.tensor) -> tl.tensor:
    """How many of the sorted keys lie below each `key`. The search never reads the entry before them."""
    return owning_list(keys - 1, 0, rows, key - 1)


@cuda_kernel
def _find_bounds(
    points: tl.tensor,
    batch: tl.tensor,
    rule: tl.tensor,
    bounds: tl.tensor,
    rows: tl.int32,
    stride: tl.int32,
    AXES: tl.constexpr,
    COLUMNS: tl.constexpr,
    REVERSE_AXES: tl.constexpr,
    RECIPROCAL: tl.constexpr,
) -> None:
    # `bounds` gathers the maxima of -(cloud, *cell), then of (cloud, *cell). Of a skipped point, the cloud counts.
    i, column = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK), tl.arange(0, COLUMNS)
    entry, inside = locate(points, batch, rule, i, i < rows, stride, AXES, COLUMNS, REVERSE_AXES, RECIPROCAL)
    counted, real = inside | ((column == 0)[None, :] & (i < rows)[:, None]), column <= AXES
    tl.atomic_max(bounds + column, tl.max(tl.where(counted, -entry, -_LIMIT), 0), real, sem="relaxed")
    tl.atomic_max(bounds + 1 + AXES + column, tl.max(tl.where(counted, entry, -_LIMIT), 0), real, sem="relaxed")


@cuda_kernel
def _pack(
    points: tl.tensor,
    batch: tl.tensor,
    rule: tl.tensor,
    bounds: tl.tensor,
    keys: tl.tensor,
    rows: tl.int32,
    stride: tl.int32,
    skipped: tl.int64,
    AXES: tl.constexpr,
    COLUMNS: tl.constexpr,
    REVERSE_AXES: tl.constexpr,
    RECIPROCAL: tl.constexpr,
) -> None:
    i, column = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK), tl.arange(0, COLUMNS)
    entry, inside = locate(points, batch, rule, i, i < rows, stride, AXES, COLUMNS, REVERSE_AXES, RECIPROCAL)
    low, high = -tl.load(bounds + column, column <= AXES, 0), tl.load(bounds + 1 + AXES + column, column <= AXES, 0)
    key = pack_rows(entry, low, field_bits(low, high))
    tl.store(keys + i[:, None], tl.where(inside, key, skipped), i[:, None] < rows)
