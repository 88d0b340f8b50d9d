"""Numbering the cells of a batch of dense grids."""

import torch
import triton.language as tl

from voxloom.runtime.launch import cdiv, cuda_kernel
from voxloom.sparse.window import Axes

_BLOCK = tl.constexpr(256)


def number_cells(coords: torch.Tensor, batch: torch.Tensor, *, shape: Axes, count: int) -> tuple[torch.Tensor, ...]:
    (sites, ndim), rows, cells = coords.shape, batch.new_full((count,), -1), torch.empty_like(batch)
    _number(cdiv(sites, _BLOCK.value), coords, batch, rows, cells, sites, count, *(*shape, 1, 1, 1)[:4], NDIM=ndim)
    return rows, cells


@cuda_kernel
def _number(
    coords: tl.tensor,
    batch: tl.tensor,
    rows: tl.tensor,
    cells: tl.tensor,
    sites: tl.int32,
    count: tl.int32,
    size_x: tl.int32,
    size_y: tl.int32,
    size_z: tl.int32,
    size_w: tl.int32,
    NDIM: tl.constexpr,
) -> None:
    row, sizes = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK), (size_x, size_y, size_z, size_w)
    cell = tl.load(batch + row, row < sites, -1)
    real = cell >= 0
    for axis in tl.static_range(NDIM):
        cell = cell * sizes[axis] + tl.load(coords + row.to(tl.int64) * NDIM + axis, real, 0)
    real &= (cell >= 0) & (cell < count)
    tl.store(cells + row, tl.where(real, cell, -1), row < sites)
    tl.store(rows + cell, row, real)
