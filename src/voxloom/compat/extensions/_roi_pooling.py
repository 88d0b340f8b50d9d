"""Pooling in regions of interest, in the form that OpenPCDet and mmcv share: the caller passes in the results.

Boxes are voxloom's. `margin` widens each by so much on all four sides, without moving its cells.
"""

import torch
from torch import Tensor

from voxloom.boxes import box_points, sample_box_points
from voxloom.boxes.arguments import points_and_boxes
from voxloom.boxes.pooling import group_in_cells
from voxloom.frameworks.checks import check_same_rows
from voxloom.primitives import CSR, Adjacency, gather, spmm
from voxloom.primitives.maxima import segment_argmax
from voxloom.segments import segment_reduce

MAX_POOL = 0
"""The `pool_method` that is not the mean."""


def with_margin(boxes: Tensor, margin: float) -> Tensor:
    return torch.cat([boxes[..., :3], boxes[..., 3:5] + 2 * margin, boxes[..., 5:]], -1)


def _places(counts: Tensor) -> tuple[Tensor, Tensor]:
    """The cell of each listed point, and its column in the table of cells, whose first column is `counts`."""
    cells = torch.repeat_interleave(counts.long())
    return cells, torch.arange(1, len(cells) + 1, device=cells.device) - torch.searchsorted(cells, cells)


@torch.no_grad()
def roiaware_forward(
    rois: Tensor,
    points: Tensor,
    features: Tensor,
    argmax: Tensor,
    table: Tensor,
    pooled: Tensor,
    pool_method: int,
    *,
    margin: float = 0.0,
) -> None:
    """Fill `pooled` and `argmax`, (M, X, Y, Z, C), and `table`, (M, X, Y, Z, K): a count and up to K - 1 rows."""
    points, rois, *_ = points_and_boxes("RoIAwarePool3d", points, rois, None, None)
    check_same_rows("RoIAwarePool3d", "pts_feature", features, "pts", points)
    held, (_, *grid, width) = box_points(points, with_margin(rois, margin)), table.shape
    splits, rows = group_in_cells(points, rois, held.indices, held.splits, grid=tuple(grid), max_points=width - 1)
    cells, counts, table = Adjacency(CSR(splits, rows), features), splits.diff(), table.view(-1, width)
    table[:, 0], table[_places(counts)] = counts, rows
    if pool_method == MAX_POOL:
        values, winners = segment_argmax(features, cells)
        argmax.copy_(winners.view_as(argmax))
    else:
        values = spmm(features, None, cells, counts=counts)
    pooled.copy_(values.view_as(pooled))


@torch.no_grad()
def roiaware_backward(table: Tensor, argmax: Tensor, grad_out: Tensor, grad_in: Tensor, pool_method: int) -> None:
    table = table.flatten(0, 3)
    cells, columns = _places(table[:, 0])
    rows, shares = table[cells, columns], grad_out.flatten(0, 3)[cells]
    if pool_method == MAX_POOL:
        shares = shares.where(argmax.flatten(0, 3)[cells] == rows[:, None], 0)
    else:
        shares = shares / table[cells, :1]
    grad_in.copy_(segment_reduce(shares, rows, len(grad_in)))


@torch.no_grad()
def roipoint_forward(
    points: Tensor, boxes: Tensor, features: Tensor, pooled: Tensor, empty: Tensor, *, margin: float = 0.0
) -> None:
    """Fill `pooled`, (B, M, S, 3 + C), with the position and features of S points in each box, and flag empty ones."""
    sources = torch.cat([points, features], 2)
    for item, (cloud, rois) in enumerate(zip(points, with_margin(boxes, margin), strict=True)):
        rows = sample_box_points(cloud, rois, pooled.shape[2])
        pooled[item] = gather(sources[item], rows.flatten().int()).unflatten(0, rows.shape)
        empty[item] = (rows < 0).all(1)
