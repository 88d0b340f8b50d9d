"""Points in boxes on CUDA, in tiles of points by boxes. A box's sine and cosine serve a whole row of its tile."""

import torch
import triton
import triton.language as tl

from voxloom.boxes.cuda.geometry import holds, load_frame
from voxloom.boxes.points import check_members
from voxloom.runtime.launch import cdiv, cuda_kernel

POINTS, BOXES, WARPS = 32, 32, 1
STRETCH = 4096
"""The points that one program lists for its boxes."""


def first_box(
    points: torch.Tensor, boxes: torch.Tensor, batch: torch.Tensor | None, box_batch: torch.Tensor | None
) -> tuple[torch.Tensor]:
    size = points.shape[0]
    lowest = points.new_empty(size, dtype=torch.int64)
    arguments = points, boxes, batch, box_batch, size, boxes.shape[0], lowest
    _lowest(cdiv(size, POINTS), *arguments, POINTS=POINTS, BOXES=BOXES, num_warps=WARPS, enable_fp_fusion=False)
    return (lowest,)


def box_members(
    points: torch.Tensor, boxes: torch.Tensor, batch: torch.Tensor | None, box_batch: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    size, count = points.shape[0], boxes.shape[0]
    stretches = max(cdiv(size, STRETCH), 1)
    tally = points.new_zeros(count * stretches + 1, dtype=torch.int64)
    programs, arguments = stretches * cdiv(count, 8), (points, boxes, batch, box_batch, size, count, stretches)
    options = {"STRETCH": STRETCH, "POINTS": 256, "BOXES": 8, "enable_fp_fusion": False}
    _list(programs, *arguments, tally, None, **options)
    starts = tally.cumsum(0)
    rows = starts.new_empty(check_members(int(starts[-1])))
    if rows.shape[0]:
        _list(programs, *arguments, starts, rows, **options)
    return rows, starts[::stretches].contiguous()


@triton.jit
def _load_points(points: tl.tensor, row: tl.tensor, present: tl.tensor) -> tl.tuple:
    at = points + row.to(tl.int64) * 3
    return tl.load(at, present, float("nan")), tl.load(at + 1, present, 0), tl.load(at + 2, present, 0)


@triton.jit
def _label(batch: tl.tensor, row: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.load(batch + row, row < size).to(tl.int64)


@cuda_kernel
def _lowest(
    points: tl.tensor,
    boxes: tl.tensor,
    batch: tl.tensor,
    box_batch: tl.tensor,
    size: tl.int32,
    count: tl.int32,
    lowest: tl.tensor,
    POINTS: tl.constexpr,
    BOXES: tl.constexpr,
) -> None:
    row = tl.program_id(0) * POINTS + tl.arange(0, POINTS)[:, None]
    x, y, z = _load_points(points, row, row < size)
    least = tl.full((POINTS, BOXES), count, tl.int32)
    for tile in range(tl.cdiv(count, BOXES), 0, -1):
        box = (tile - 1) * BOXES + tl.arange(0, BOXES)[None, :]
        inside = holds(load_frame(boxes, box, box < count, False), x, y, z)
        if batch is not None:
            inside &= _label(batch, row, size) == _label(box_batch, box, count)
        least = tl.where(inside, box, least)
    found = tl.min(least, 1, keep_dims=True)
    tl.store(lowest + row, tl.where(found < count, found, -1), row < size)


@cuda_kernel
def _list(
    points: tl.tensor,
    boxes: tl.tensor,
    batch: tl.tensor,
    box_batch: tl.tensor,
    size: tl.int32,
    count: tl.int32,
    stretches: tl.int32,
    tally: tl.tensor,
    rows: tl.tensor,
    STRETCH: tl.constexpr,
    POINTS: tl.constexpr,
    BOXES: tl.constexpr,
) -> None:
    # `tally` has a 0, and then an entry per box and stretch. Without `rows` this counts into it; with them, it has been
    # summed, and so says where each part of a list starts.
    stretch, box = tl.program_id(0) % stretches, tl.program_id(0) // stretches * BOXES + tl.arange(0, BOXES)[:, None]
    frame, entry = load_frame(boxes, box, box < count, False), tally + box.to(tl.int64) * stretches + stretch
    end = tl.load(entry, box < count, 0) if rows is not None else tl.zeros((BOXES, 1), tl.int64)
    for first in range(stretch * STRETCH, tl.minimum((stretch + 1) * STRETCH, size), POINTS):
        row = first + tl.arange(0, POINTS)[None, :]
        x, y, z = _load_points(points, row, row < size)
        inside = holds(frame, x, y, z)
        if batch is not None:
            inside &= _label(batch, row, size) == _label(box_batch, box, count)
        if rows is not None:
            tl.store(rows + end + tl.cumsum(inside.to(tl.int32), 1) - 1, row, inside)
        end += tl.sum(inside.to(tl.int32), 1, keep_dims=True)
    if rows is None:
        tl.store(entry + 1, end, box < count)
