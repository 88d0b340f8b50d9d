"""BEVFusion's sum of camera features in each cell of a grid.

Rows come in runs that share a cell, which `cells`, (N, 4), gives as its place along H, W, D and B.
"""

import math

from torch import Tensor

from voxloom.segments import segment_reduce


def _flat(cells: Tensor, b: int, d: int, h: int, w: int) -> Tensor:
    if ((cells < 0) | (cells >= cells.new_tensor([h, w, d, b]))).any():
        raise ValueError(
            f"bev_pool: the coords run from {cells.amin(0).tolist()} to {cells.amax(0).tolist()}, but the grid is "
            f"{[h, w, d, b]}. Drop the points outside it."
        )
    row, column, level, item = cells.long().T
    return ((item * d + level) * h + row) * w + column


def bev_pool_forward(x: Tensor, cells: Tensor, lengths: Tensor, starts: Tensor, *grid: int) -> Tensor:
    """(B, D, H, W, C) from (N, C), where `grid` is B, D, H and W."""
    sizes = [int(size) for size in grid]
    return segment_reduce(x, _flat(cells, *sizes), math.prod(sizes)).unflatten(0, sizes)


def bev_pool_backward(grad_out: Tensor, cells: Tensor, lengths: Tensor, starts: Tensor, *grid: int) -> Tensor:
    return grad_out.flatten(0, 3)[_flat(cells, *grad_out.shape[:4])]
