"""Matching each moved source point to its nearest target point. A warp takes a run of the source tree's slots."""

import torch
import triton.language as tl

from voxloom.neighbors.cuda.walk import load_four, nearest_one
from voxloom.neighbors.tree import BOX_VALUES
from voxloom.registration.cuda.formulas import plus, rotated
from voxloom.runtime.launch import cdiv, cuda_kernel

_BLOCK = 32


def match_points(
    source: torch.Tensor,
    leaves: torch.Tensor,
    boxes: torch.Tensor,
    notes: torch.Tensor | None,
    *,
    rows: int,
    pose: tuple[float, ...],
    limit: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    matches, width = source.new_empty(rows, dtype=torch.int32), boxes.numel() // BOX_VALUES
    arguments = source, leaves, boxes, matches, rows, width, *pose, limit
    _match_points(cdiv(rows, _BLOCK), *arguments, BLOCK=_BLOCK, num_warps=1, enable_fp_fusion=False)
    return matches, leaves.new_empty(0) if notes is None else notes


@cuda_kernel
def _match_points(
    source: tl.tensor, leaves: tl.tensor, boxes: tl.tensor, matches: tl.tensor, rows: tl.int32, width: tl.int32,
    r00: tl.float64, r01: tl.float64, r02: tl.float64, tx: tl.float64,
    r10: tl.float64, r11: tl.float64, r12: tl.float64, ty: tl.float64,
    r20: tl.float64, r21: tl.float64, r22: tl.float64, tz: tl.float64,
    limit: tl.float64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # A lane moves one slot's point in float64, walks the tree in the target's type, and writes its own row's match.
    # No product is fused with a sum, so that distances round as they do on the CPU.
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = slot < rows
    x, y, z, row = load_four(source, tl.where(live, slot, 0))
    rotation = ((r00, r01, r02), (r10, r11, r12), (r20, r21, r22))
    p = plus(rotated(rotation, (x.to(tl.float64), y.to(tl.float64), z.to(tl.float64))), 1.0, (tx, ty, tz))
    bound, nothing = tl.zeros((BLOCK,), tl.float64) + limit, tl.full((BLOCK,), -1, tl.int32)
    _, found = nearest_one(leaves, boxes, width, p[0], p[1], p[2], bound, nothing, live)
    tl.store(matches + row, found, live)
