"""Giving the points of each voxel their slots."""

import torch
import triton.language as tl

from voxloom.primitives.cuda.lists import owning_list
from voxloom.runtime.launch import cdiv, cuda_kernel

_BLOCK = tl.constexpr(256)


def assign_slots(
    splits: torch.Tensor, order: torch.Tensor, kept: torch.Tensor, *, width: int
) -> tuple[torch.Tensor, ...]:
    rows, voxels = len(order), len(splits) - 1
    places = order.new_full((voxels,), -1)
    places[kept] = torch.arange(len(kept), dtype=torch.int32, device=kept.device)
    members, counts = order.new_full((len(kept) * width,), -1), order.new_empty(len(kept))
    slots, inverse = torch.empty_like(order), torch.empty_like(order)
    _assign(cdiv(rows, _BLOCK.value), splits, order, places, members, slots, inverse, counts, rows, voxels, width)
    return members, slots, inverse, counts


@cuda_kernel
def _assign(
    splits: tl.tensor,
    order: tl.tensor,
    places: tl.tensor,
    members: tl.tensor,
    slots: tl.tensor,
    inverse: tl.tensor,
    counts: tl.tensor,
    rows: tl.int32,
    voxels: tl.int32,
    width: tl.int32,
) -> None:
    # A lane per point, in sorted order. places[v] is the place of voxel v in the output, or -1.
    i = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    row, voxel = tl.load(order + i, i < rows, 0), owning_list(splits, 0, voxels, i)
    place = tl.load(places + voxel, voxel < voxels, -1)
    rank = i - tl.load(splits + voxel)
    seated = (place >= 0) & (rank < width)
    slot = tl.where(seated, place * width + rank, -1)
    tl.store(inverse + row, place, i < rows)
    tl.store(slots + row, slot, i < rows)
    tl.store(members + slot, row, seated)
    opens = seated & (rank == 0)
    tl.store(counts + place, tl.minimum(tl.load(splits + voxel + 1, opens, 0) - i, width), opens)
