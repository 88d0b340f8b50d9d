"""Points in boxes on CUDA, in tiles of points by boxes. A box's sine and cosine serve a whole row of its tile."""

import torch
import triton
import triton.language as tl

from voxloom.boxes.cuda.geometry import WORD, any_bits, holds, load_frame
from voxloom.boxes.points import check_members
from voxloom.runtime.launch import cdiv, cuda_kernel

CHUNK = 4096
"""The points that one program lists for its boxes."""


def first_box(
    points: torch.Tensor, boxes: torch.Tensor, batch: torch.Tensor | None, box_batch: torch.Tensor | None
) -> tuple[torch.Tensor]:
    size = points.shape[0]
    lowest = points.new_empty(size, dtype=torch.int64)
    _lowest_by_warps(cdiv(size, WORD.value), points, boxes, batch, box_batch, size, boxes.shape[0], lowest)
    return (lowest,)


def box_members(
    points: torch.Tensor, boxes: torch.Tensor, batch: torch.Tensor | None, box_batch: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    size, count = points.shape[0], boxes.shape[0]
    chunks = max(cdiv(size, CHUNK), 1)
    counts = points.new_zeros(count * chunks + 1, dtype=torch.int64)
    programs, arguments = chunks * cdiv(count, 8), (points, boxes, batch, box_batch, size, count, chunks)
    options = {"CHUNK": CHUNK, "POINTS": 256, "BOXES": 8, "enable_fp_fusion": False}
    _list(programs, *arguments, counts, None, **options)
    starts = counts.cumsum(0)
    rows = starts.new_empty(check_members(int(starts[-1])))
    if rows.shape[0]:
        _list(programs, *arguments, starts, rows, **options)
    return rows, starts[::chunks].contiguous()


@triton.jit
def _load_points(points: tl.tensor, row: tl.tensor, present: tl.tensor) -> tl.tuple:
    at = points + row.to(tl.int64) * 3
    return tl.load(at, present, float("nan")), tl.load(at + 1, present, float("nan")), tl.load(at + 2, present, 0)


@triton.jit
def _label(batch: tl.tensor, row: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.load(batch + row, row < size).to(tl.int64)


@triton.jit
def _span(values: tl.tensor) -> tl.tuple:
    known = values == values
    return tl.min(tl.where(known, values, float("inf"))), tl.max(tl.where(known, values, float("-inf")))


@triton.jit
def _reaches(centre: tl.tensor, reach: tl.tensor, span: tl.tuple) -> tl.tensor:
    return (centre + reach >= span[0]) & (centre - reach <= span[1])


@cuda_kernel
def _lowest(
    points: tl.tensor,
    boxes: tl.tensor,
    batch: tl.tensor,
    box_batch: tl.tensor,
    size: tl.int32,
    count: tl.int32,
    lowest: tl.tensor,
) -> None:
    # Points that follow each other in a scan lie close together, so most tiles have no box near their bounds.
    row = tl.program_id(0) * WORD + tl.arange(0, WORD)[:, None]
    x, y, z = _load_points(points, row, row < size)
    span_x, span_y, least = _span(x), _span(y), tl.full((WORD, WORD), count, tl.int32)
    for tile in range(tl.cdiv(count, WORD), 0, -1):
        box = (tile - 1) * WORD + tl.arange(0, WORD)[None, :]
        at, present = boxes + box.to(tl.int64) * 7, box < count
        reach = (tl.load(at + 3, present, 0) + tl.load(at + 4, present, 0)) * 0.501
        near = _reaches(tl.load(at, present, 0), reach, span_x) & _reaches(tl.load(at + 1, present, 0), reach, span_y)
        if any_bits(near & present):
            inside = holds(load_frame(boxes, box, present, False), x, y, z)
            if batch is not None:
                inside &= _label(batch, row, size) == _label(box_batch, box, count)
            least = tl.where(inside, box, least)
    found = tl.min(least, 1, keep_dims=True)
    tl.store(lowest + row, tl.where(found < count, found, -1), row < size)


_lowest_by_warps = _lowest.variant(num_warps=1, enable_fp_fusion=False)


@cuda_kernel
def _list(
    points: tl.tensor,
    boxes: tl.tensor,
    batch: tl.tensor,
    box_batch: tl.tensor,
    size: tl.int32,
    count: tl.int32,
    chunks: tl.int32,
    counts: tl.tensor,
    rows: tl.tensor,
    CHUNK: tl.constexpr,
    POINTS: tl.constexpr,
    BOXES: tl.constexpr,
) -> None:
    # `counts` has a 0, and then an entry per box and chunk. Without `rows` this counts into it; with them, it has been
    # summed, and so says where each part of a list starts.
    chunk, box = tl.program_id(0) % chunks, tl.program_id(0) // chunks * BOXES + tl.arange(0, BOXES)[:, None]
    frame, entry = load_frame(boxes, box, box < count, False), counts + box.to(tl.int64) * chunks + chunk
    end = tl.load(entry, box < count, 0) if rows is not None else tl.zeros((BOXES, 1), tl.int64)
    for first in range(chunk * CHUNK, tl.minimum((chunk + 1) * CHUNK, size), POINTS):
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
