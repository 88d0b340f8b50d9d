"""Overlaps on CUDA. Each program owns a tile of the result, and no pair takes a branch."""

import torch
import triton.language as tl

from voxloom.boxes.cuda.geometry import load_frame, overlap
from voxloom.runtime.launch import cdiv, cuda_kernel

ROWS, COLUMNS, PAIRS = 32, 64, 128


def intersect_boxes(a: torch.Tensor, b: torch.Tensor, *, bev: bool, iou: bool, aligned: bool) -> tuple[torch.Tensor]:
    rows, columns = a.shape[0], b.shape[0]
    if aligned:
        values = a.new_empty(rows)
        _row_by_row(cdiv(rows, PAIRS), a, b, values, rows, BEV=bev, IOU=iou, BLOCK=PAIRS, enable_fp_fusion=False)
    else:
        values, tiles = a.new_empty((rows, columns)), cdiv(rows, ROWS) * cdiv(columns, COLUMNS)
        _matrix(
            tiles, a, b, values, rows, columns, BEV=bev, IOU=iou, ROWS=ROWS, COLUMNS=COLUMNS, enable_fp_fusion=False
        )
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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(columns, COLUMNS)
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    value = overlap(load_frame(a, row, row < rows, BEV), load_frame(b, column, column < columns, BEV), IOU)
    tl.store(values + row * columns + column, value, (row < rows) & (column < columns))
