"""Hard voxelisation: each of a voxel's first points gets a slot, which is a row of the padded result."""

import torch
import triton.language as tl

from voxloom.runtime.launch import cdiv, cuda_kernel, next_power_of_2
from voxloom.voxel.cuda.keys import device_grid, first_position, locate, read_sorted, store_cells, voxel_keys
from voxloom.voxel.grid import Grid
from voxloom.voxel.limits import check_slots, within_cap

_BLOCK = tl.constexpr(256)


def hard_voxelize(
    points: torch.Tensor,
    batch: torch.Tensor | None,
    *,
    caller: str,
    grid: Grid,
    max_points: int,
    max_voxels: int,
    first_seen: bool,
) -> tuple[torch.Tensor, ...]:
    (rows, stride), on_device = points.shape, device_grid(caller, grid, points.dtype, points.device)
    keys, skipped = voxel_keys(points, batch, caller, grid, on_device)
    keys, order = keys.sort(stable=True)
    programs, marks = cdiv(rows, _BLOCK.value), keys.new_empty(rows, dtype=torch.int32)
    _mark_first_points(programs, keys, order, marks, rows, skipped, FIRST_SEEN=first_seen)
    ranks = marks.cumsum(0, dtype=torch.int32)
    slots, inverse = marks.new_empty(rows), order.new_empty(rows)
    voxels = int(ranks[-1]) if rows else 0
    if first_seen:
        voxels = min(voxels, max_voxels)
    elif voxels > max_voxels:
        _unmark_past_cap(marks, order, batch, max_voxels)
        ranks = marks.cumsum(0, dtype=torch.int32)
        voxels = int(ranks[-1])
    check_slots(caller, voxels, max_points)
    outputs = (
        slots,
        inverse,
        marks.new_empty((voxels, len(grid.size))),
        marks.new_empty(voxels),
        marks.new_empty(voxels),
    )
    inputs = keys, order, marks, ranks, points, batch, on_device.rule
    _assign_slots(
        programs,
        *inputs,
        *outputs,
        rows,
        stride,
        voxels,
        max_points,
        skipped,
        **on_device.constants,
        FIRST_SEEN=first_seen,
    )
    return outputs


def fill_slots(x: torch.Tensor, slots: torch.Tensor, counts: torch.Tensor, *, max_points: int) -> tuple[torch.Tensor]:
    rows, channels = x.shape
    y, lanes = x.new_zeros((counts.shape[0] * max_points, channels)), min(next_power_of_2(channels), 128)
    _fill(cdiv(rows, 1024 // lanes), x, slots, y, rows, channels, ROWS=1024 // lanes, LANES=lanes)
    return (y,)


def _unmark_past_cap(marks: torch.Tensor, order: torch.Tensor, batch: torch.Tensor | None, max_voxels: int) -> None:
    """Of each cloud's voxels, leave marked the `max_voxels` that are seen first."""
    (starts,) = marks.nonzero(as_tuple=True)
    firsts = order[starts]
    clouds = torch.zeros_like(firsts) if batch is None else batch.long()[firsts]
    marks[starts[((clouds << 31) + firsts).argsort()]] = within_cap(clouds, max_voxels).int()


@cuda_kernel
def _mark_first_points(
    keys: tl.tensor, order: tl.tensor, marks: tl.tensor, rows: tl.int32, skipped: tl.int64, FIRST_SEEN: tl.constexpr
) -> None:
    # A mark of 1 stands for a voxel. It lies at the row of its first point if FIRST_SEEN, and otherwise at that
    # point's sorted position. Either way, a running sum then numbers the voxels in the order wanted.
    i = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    key, kept, _ = read_sorted(keys, i, rows, skipped)
    first = kept & (key != tl.load(keys + i - 1, kept & (i > 0), -1))
    tl.store(marks + (tl.load(order + i, i < rows, 0) if FIRST_SEEN else i), first.to(tl.int32), i < rows)


@cuda_kernel
def _assign_slots(
    keys: tl.tensor,
    order: tl.tensor,
    marks: tl.tensor,
    ranks: tl.tensor,
    points: tl.tensor,
    batch: tl.tensor,
    rule: tl.tensor,
    slots: tl.tensor,
    inverse: tl.tensor,
    coords: tl.tensor,
    clouds: tl.tensor,
    counts: tl.tensor,
    rows: tl.int32,
    stride: tl.int32,
    voxels: tl.int32,
    max_points: tl.int32,
    skipped: tl.int64,
    AXES: tl.constexpr,
    COLUMNS: tl.constexpr,
    REVERSE_AXES: tl.constexpr,
    RECIPROCAL: tl.constexpr,
    FIRST_SEEN: tl.constexpr,
) -> None:
    # A lane per point, in sorted order. The last point of a voxel describes it.
    i = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    key, kept, last = read_sorted(keys, i, rows, skipped)
    row, start = tl.load(order + i, i < rows, 0), first_position(keys, rows, key)
    mark = tl.load(order + start, kept, 0) if FIRST_SEEN else start
    voxel = tl.load(ranks + mark, kept, 0) - 1
    kept &= (tl.load(marks + mark, kept, 0) > 0) & (voxel < voxels)
    has_slot, last = kept & (i - start < max_points), last & kept
    slot = tl.where(has_slot, voxel.to(tl.int64) * max_points + i - start, -1)
    tl.store(inverse + row, tl.where(kept, voxel, -1), i < rows)
    tl.store(slots + row, slot, i < rows)
    tl.store(counts + voxel, tl.minimum(i + 1 - start, max_points), last)
    entry, _ = locate(points, batch, rule, row, last, stride, AXES, COLUMNS, REVERSE_AXES, RECIPROCAL)
    store_cells(clouds, coords, voxel, last, entry, AXES)


@cuda_kernel
def _fill(
    x: tl.tensor,
    slots: tl.tensor,
    y: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    slot = tl.load(slots + row, row < rows, -1).to(tl.int64)
    for start in range(0, channels, LANES):
        c = start + tl.arange(0, LANES)[None, :]
        live = (slot >= 0) & (c < channels)
        tl.store(y + slot * channels + c, tl.load(x + row * channels + c, live), live)
