"""Sorting points into voxels."""

import torch
import triton.language as tl

from voxloom.primitives.cuda.reduce import SUM, reduce_lists
from voxloom.runtime.launch import cdiv, cuda_kernel
from voxloom.voxel.cuda.keys import device_grid, first_position, locate, read_sorted, store_cells, voxel_keys
from voxloom.voxel.grid import Grid
from voxloom.voxel.grouping import Detail

_BLOCK = tl.constexpr(256)
_PROGRAMS = tl.constexpr(2048)  # at most, so that each can add up the counts of those before it in one step


def sort_into_voxels(
    points: torch.Tensor,
    batch: torch.Tensor | None,
    *,
    caller: str,
    grid: Grid,
    means: bool,
    detail: Detail = "members",
) -> tuple[torch.Tensor, ...]:
    (rows, axes), on_device = points.shape, device_grid(caller, grid, points.dtype, points.device)
    keys, skipped = voxel_keys(points, batch, caller, grid, on_device)
    keys, wide_order = keys.sort(stable=True)
    run = max(cdiv(rows, _BLOCK.value * _PROGRAMS.value), 1) * _BLOCK.value  # the rows of a program
    programs, order, inverse = cdiv(rows, run), keys.new_empty(rows, dtype=torch.int32), wide_order.new_empty(rows)
    block_counts = order.new_empty(programs)
    _count_voxels(programs, keys, block_counts, rows, run, skipped)
    voxels = int(block_counts.cpu().numpy().sum())
    splits = order.new_empty(voxels + 1) if rows else order.new_zeros(1)
    coords, clouds, counts = order.new_empty((voxels, axes)), order.new_empty(voxels), order.new_empty(voxels)
    groups = splits, order, inverse, coords, clouds, counts
    inputs = keys, wide_order, block_counts, points, batch, on_device.rule
    _list_voxels(programs, *inputs, *groups, rows, run, skipped, **on_device.constants)
    return *groups, reduce_lists(SUM, points, splits, order, row_counts=counts) if means else points.new_empty(0, 3)


@cuda_kernel
def _count_voxels(keys: tl.tensor, block_counts: tl.tensor, rows: tl.int32, run: tl.int32, skipped: tl.int64) -> None:
    # block_counts[p] is the number of voxels that end in the run of program p.
    count = tl.zeros((_BLOCK,), tl.int32)
    for done in range(0, run, _BLOCK):
        i = tl.program_id(0).to(tl.int64) * run + done + tl.arange(0, _BLOCK)
        count += read_sorted(keys, i, rows, skipped)[2].to(tl.int32)
    tl.store(block_counts + tl.program_id(0), tl.sum(count))


@cuda_kernel
def _list_voxels(
    keys: tl.tensor,
    wide_order: tl.tensor,
    block_counts: tl.tensor,
    points: tl.tensor,
    batch: tl.tensor,
    rule: tl.tensor,
    splits: tl.tensor,
    order: tl.tensor,
    inverse: tl.tensor,
    coords: tl.tensor,
    clouds: tl.tensor,
    counts: tl.tensor,
    rows: tl.int32,
    run: tl.int32,
    skipped: tl.int64,
    AXES: tl.constexpr,
    COLUMNS: tl.constexpr,
    REVERSE_AXES: tl.constexpr,
    RECIPROCAL: tl.constexpr,
) -> None:
    # A lane per point, in sorted order. The last point of a voxel describes it, and searches for the first, which lies
    # between the last one that was found and the end of the block.
    others = tl.arange(0, _PROGRAMS)
    before = tl.sum(tl.load(block_counts + others, others < tl.program_id(0), 0))
    found = tl.zeros_like(before)
    tl.store(splits, 0, tl.program_id(0) == 0)
    for done in range(0, run, _BLOCK):
        i = tl.program_id(0).to(tl.int64) * run + done + tl.arange(0, _BLOCK)
        key, kept, last = read_sorted(keys, i, rows, skipped)
        ends, row = last.to(tl.int32), tl.load(wide_order + i, i < rows, 0)
        voxel = before + tl.cumsum(ends, 0) - ends
        tl.store(order + i, row, i < rows)
        tl.store(inverse + row, tl.where(kept, voxel, -1), i < rows)
        tl.store(splits + voxel + 1, i + 1, last)
        end = tl.minimum(tl.program_id(0).to(tl.int64) * run + done + _BLOCK, rows).to(tl.int32)
        first = found + first_position(keys + found, end - found, key)
        tl.store(counts + voxel, i + 1 - first, last)
        entry, _ = locate(points, batch, rule, row, last, AXES, AXES, COLUMNS, REVERSE_AXES, RECIPROCAL)
        store_cells(clouds, coords, voxel, last, entry, AXES)
        before, found = before + tl.sum(ends), tl.max(first)
