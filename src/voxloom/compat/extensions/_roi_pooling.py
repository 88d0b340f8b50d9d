"""Pooling in regions of interest, in the form that OpenPCDet and mmcv share: the caller passes in the results.

Boxes are voxloom's. `margin` widens each by so much on all four sides, without moving its cells.
"""

import torch
from torch import Tensor

from voxloom.boxes import box_points, sample_box_points
from voxloom.boxes.arguments import points_and_boxes
from voxloom.boxes.pooling import group_in_cells
from voxloom.compat._stacks import ranks
from voxloom.frameworks import common_framework
from voxloom.frameworks.base import FLOAT_TYPES
from voxloom.frameworks.checks import check_array, check_same_rows
from voxloom.primitives import CSR, Adjacency, gather, spmm
from voxloom.primitives.maxima import segment_argmax
from voxloom.segments import segment_reduce

MAX_POOL = 0
"""The `pool_method` that is not the mean."""


def with_margin(boxes: Tensor, margin: float) -> Tensor:
    return torch.cat([boxes[..., :3], boxes[..., 3:5] + 2 * margin, boxes[..., 5:]], -1)


def flat_items(caller: str, points: Tensor, boxes: Tensor) -> dict[str, Tensor]:
    """The arguments of a native operator, from `points` (B, N, 3) and `boxes` (B, M, 7)."""
    framework = common_framework(caller, points=points, boxes=boxes)
    check_array(caller, "points", framework, points, ("B", "N", 3), FLOAT_TYPES)
    check_array(caller, "boxes", framework, boxes, (len(points), "M", 7), FLOAT_TYPES)
    items = torch.arange(len(points), device=points.device)
    batch, box_batch = items.repeat_interleave(points.shape[1]), items.repeat_interleave(boxes.shape[1])
    return {"points": points.flatten(0, 1), "boxes": boxes.flatten(0, 1), "batch": batch, "box_batch": box_batch}


def _places(counts: Tensor) -> tuple[Tensor, Tensor]:
    """The cell of each listed point, and its column in the table of cells, whose first column is `counts`."""
    cells = torch.repeat_interleave(counts.long())
    return cells, ranks(cells) + 1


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
    rows = sample_box_points(**flat_items("RoIPointPool3d", points, with_margin(boxes, margin)), count=pooled.shape[2])
    pooled.copy_(gather(torch.cat([points, features], 2).flatten(0, 1), rows.flatten().int()).view_as(pooled))
    empty.copy_((rows < 0).all(1).view_as(empty))
