"""Giving the points of each voxel their slots."""

import torch
import triton.language as tl

from voxloom.primitives.cuda.lists import owning_list
from voxloom.runtime.launch import cdiv, cuda_kernel

_BLOCK = tl.constexpr(256)


def order_by_arrival(splits: torch.Tensor, order: torch.Tensor, batch: torch.Tensor | None) -> tuple[torch.Tensor]:
    firsts = order.index_select(0, splits[:-1])
    return ((firsts if batch is None else (batch.long() << 31) + firsts).argsort(),)


def assign_slots(
    splits: torch.Tensor, order: torch.Tensor, coords: torch.Tensor, kept: torch.Tensor, *, width: int
) -> tuple[torch.Tensor, ...]:
    rows, (voxels, axes), count = order.shape[0], coords.shape, kept.shape[0]
    places, members = order.new_full((voxels,), -1), order.new_full((count * width,), -1)
    counts, kept_coords = order.new_empty(count), order.new_empty((count, axes))
    slots, inverse = order.new_empty(rows), kept.new_empty(rows)
    _place(cdiv(count, _BLOCK.value), kept, splits, coords, places, counts, kept_coords, count, width, AXES=axes)
    _assign(cdiv(rows, _BLOCK.value), splits, order, places, members, slots, inverse, rows, voxels, width)
    return members, slots, inverse, counts, kept_coords


@cuda_kernel
def _place(
    kept: tl.tensor,
    splits: tl.tensor,
    coords: tl.tensor,
    places: tl.tensor,
    counts: tl.tensor,
    kept_coords: tl.tensor,
    count: tl.int32,
    width: tl.int32,
    AXES: tl.constexpr,
) -> None:
    # A lane per voxel that is kept. places[v] becomes the place of voxel v in the output.
    place = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    real = place < count
    voxel = tl.load(kept + place, real, 0)
    tl.store(places + voxel, place, real)
    tl.store(counts + place, tl.minimum(tl.load(splits + voxel + 1) - tl.load(splits + voxel), width), real)
    for axis in tl.static_range(AXES):
        tl.store(kept_coords + place * AXES + axis, tl.load(coords + voxel * AXES + axis), real)


@cuda_kernel
def _assign(
    splits: tl.tensor,
    order: tl.tensor,
    places: tl.tensor,
    members: tl.tensor,
    slots: tl.tensor,
    inverse: tl.tensor,
    rows: tl.int32,
    voxels: tl.int32,
    width: tl.int32,
) -> None:
    # A lane per point, in sorted order.
    i = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    row, voxel = tl.load(order + i, i < rows, 0), owning_list(splits, 0, voxels, i)
    place = tl.load(places + voxel, voxel < voxels, -1)
    rank = i - tl.load(splits + voxel)
    seated = (place >= 0) & (rank < width)
    slot = tl.where(seated, place * width + rank, -1)
    tl.store(inverse + row, place, i < rows)
    tl.store(slots + row, slot, i < rows)
    tl.store(members + slot, row, seated)
