"""Voxel queries on CUDA. Each program owns a query, and packs the hits among BLOCK voxels at a time."""

import torch
import triton
import triton.language as tl

from voxloom.neighbors.cuda.tree import load_point
from voxloom.neighbors.cuda.walk import L2, distance_to
from voxloom.runtime.launch import cuda_kernel


def scan_voxels(
    queries: torch.Tensor,
    points: torch.Tensor,
    cells: torch.Tensor,
    table: torch.Tensor,
    *,
    count: int,
    reach: tuple[int, ...],
    limit: float,
) -> tuple[torch.Tensor]:
    rows = cells.new_full((queries.shape[0], count), -1)
    arguments = queries, points, cells, table, rows, *table.shape, *reach, count, limit
    _scan(queries.shape[0], *arguments, BLOCK=128, num_warps=1, enable_fp_fusion=False)
    return (rows,)


@triton.jit
def _window(cell: tl.tensor, reach: tl.tensor, size: tl.tensor) -> tl.tuple:
    """The first voxel along one axis, and how many there are."""
    first = tl.maximum(tl.load(cell) - reach, 0)
    return first, tl.maximum(tl.minimum(tl.load(cell) + reach + 1, size) - first, 0).to(tl.int32)


@cuda_kernel
def _scan(
    queries: tl.tensor,
    points: tl.tensor,
    cells: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    clouds: tl.int32,
    size_x: tl.int32,
    size_y: tl.int32,
    size_z: tl.int32,
    reach_x: tl.int32,
    reach_y: tl.int32,
    reach_z: tl.int32,
    count: tl.int32,
    limit: tl.float64,
    BLOCK: tl.constexpr,
) -> None:
    q = tl.program_id(0).to(tl.int64)
    query, cell = load_point(queries, q, q >= 0), cells + 4 * q
    cloud, present = _window(cell, 0, clouds)
    x, span_x = _window(cell + 1, reach_x, size_x)
    y, span_y = _window(cell + 2, reach_y, size_y)
    z, span_z = _window(cell + 3, reach_z, size_z)
    volume, done, found = present * span_x * span_y * span_z, tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    while (done < volume) & (found < count):
        step = done + tl.arange(0, BLOCK)
        line = (cloud * size_x + x + step // span_z // span_y) * size_y + y + step // span_z % span_y
        row = tl.load(table + line * size_z + z + step % span_z, step < volume, -1)
        distance = distance_to(load_point(points, row, row >= 0), query, L2)
        hits = (distance <= tl.full((), limit, points.dtype.element_ty)).to(tl.int32)
        place = found + tl.cumsum(hits, 0) - 1
        tl.store(rows + q * count + place, row, (hits > 0) & (place < count))
        done, found = done + BLOCK, found + tl.sum(hits)
