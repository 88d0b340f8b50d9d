"""Matching each moved source point to its nearest target point."""

import torch
import triton.language as tl

from voxloom.neighbors.cuda.walk import nearest_one
from voxloom.neighbors.tree import BOX_VALUES
from voxloom.registration.cuda.formulas import dot, plus, rotated, row
from voxloom.runtime.launch import cdiv, cuda_kernel

_BLOCK = 32


def match_points(
    source: torch.Tensor,
    target: torch.Tensor,
    leaves: torch.Tensor,
    boxes: torch.Tensor,
    guesses: torch.Tensor | None,
    *,
    pose: tuple[float, ...],
    limit: float,
) -> tuple[torch.Tensor]:
    rows, width = source.shape[0], boxes.numel() // BOX_VALUES
    matches = source.new_empty(rows, dtype=torch.int32)
    arrays = source, target, leaves, boxes, guesses, matches
    _match_points(cdiv(rows, _BLOCK), *arrays, rows, width, *pose, limit, BLOCK=_BLOCK, num_warps=1)
    return (matches,)


@cuda_kernel
def _match_points(
    source: tl.tensor, target: tl.tensor, leaves: tl.tensor, boxes: tl.tensor, guesses: tl.tensor, matches: tl.tensor,
    rows: tl.int32, width: tl.int32,
    r00: tl.float64, r01: tl.float64, r02: tl.float64, tx: tl.float64,
    r10: tl.float64, r11: tl.float64, r12: tl.float64, ty: tl.float64,
    r20: tl.float64, r21: tl.float64, r22: tl.float64, tz: tl.float64,
    limit: tl.float64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # A lane moves one source point in float64, walks the tree in the target's type, and writes its own match.
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = i < rows
    real: tl.constexpr = target.dtype.element_ty
    rotation = ((r00, r01, r02), (r10, r11, r12), (r20, r21, r22))
    p = plus(rotated(rotation, row(source, i, live, 3)), 1.0, (tx, ty, tz))
    x, y, z = p[0].to(real), p[1].to(real), p[2].to(real)
    bound = tl.zeros((BLOCK,), tl.float64) + limit
    if guesses is not None:
        j = tl.load(guesses + i, live, -1)
        d = plus(row(target, j, j >= 0, 3), -1.0, (x.to(tl.float64), y.to(tl.float64), z.to(tl.float64)))
        bound = tl.where(j >= 0, tl.minimum(bound, dot(d, d) * 1.00001), bound)  # the margin covers rounding
    _, found = nearest_one(leaves, boxes, width, x, y, z, bound.to(real), tl.full((BLOCK,), -1, tl.int32), live)
    tl.store(matches + i, found, live)
