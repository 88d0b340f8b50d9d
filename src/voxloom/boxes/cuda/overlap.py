"""Overlaps on CUDA. In a matrix, each thread owns a column of 32 rows, and measures only the pairs that are near."""

import torch
import triton.language as tl

from voxloom.boxes.cuda.geometry import WORD, any_bits, load_frame, near_bits, overlap
from voxloom.primitives.cuda.bits import lowest_bit
from voxloom.runtime.launch import cdiv, cuda_kernel

WARPS, PAIRS = 1, 128


def intersect_boxes(a: torch.Tensor, b: torch.Tensor, *, bev: bool, iou: bool, aligned: bool) -> tuple[torch.Tensor]:
    rows, columns, options = a.shape[0], b.shape[0], {"BEV": bev, "IOU": iou, "enable_fp_fusion": False}
    if aligned:
        values = a.new_empty(rows)
        _row_by_row(cdiv(rows, PAIRS), a, b, values, rows, BLOCK=PAIRS, **options)
    else:
        values, tiles = a.new_empty((rows, columns)), cdiv(rows, WORD.value) * cdiv(columns, 32 * WARPS)
        _matrix(tiles, a, b, values, rows, columns, BLOCK=32 * WARPS, num_warps=WARPS, **options)
    return (values,)


@cuda_kernel
def _row_by_row(
    a: tl.tensor,
    b: tl.tensor,
    values: tl.tensor,
    rows: tl.int32,
    BEV: tl.constexpr,
    IOU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = overlap(load_frame(a, row, row < rows, BEV), load_frame(b, row, row < rows, BEV), IOU)
    tl.store(values + row, value, row < rows)


@cuda_kernel
def _matrix(
    a: tl.tensor,
    b: tl.tensor,
    values: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    BEV: tl.constexpr,
    IOU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    across = tl.cdiv(columns, BLOCK)
    first, column = tl.program_id(0) // across * WORD, tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    frame, tile = load_frame(b, column, column < columns, BEV), first + tl.arange(0, WORD)[:, None]
    near = near_bits(frame, a, tile, tile < rows)
    apart = (near[None, :] >> tile - first & 1) == 0
    tl.store(values + tile * columns + column[None, :], 0, apart & (tile < rows) & (column[None, :] < columns))
    while any_bits(near):
        row = first + lowest_bit(near)
        tl.store(values + row * columns + column, overlap(load_frame(a, row, near != 0, BEV), frame, IOU), near != 0)
        near &= near - 1
