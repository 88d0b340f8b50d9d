"""A voxloom back end with one kernel. voxloom finds each kernel by its name."""

import math
from typing import Any

import torch

MAX_K = 64  # as a vendor's library might have
_PAIRS = 2**22  # distances in memory at a time


def nearest(
    queries: torch.Tensor,
    points: torch.Tensor,
    query_batch: torch.Tensor | None,
    batch: torch.Tensor | None,
    *tree: Any,
    k: int,
    limit: float,
) -> Any:
    """Return the squared distances and rows of each query's k nearest points, padded with (inf, -1).

    `queries` is (..., Q, 3) and `points` is (..., N, 3). Ties go to the lowest row. A point counts only
    if its squared distance is at most `limit` and, where there are labels, if its label is the query's.
    """
    if k > MAX_K:
        return NotImplemented  # voxloom then runs this one call on the host
    squared = queries.new_full((*queries.shape[:-1], k), math.inf)
    step, found = max(_PAIRS // max(points.shape[:-1].numel(), 1), 1), min(k, points.shape[-2])
    indices = torch.zeros_like(squared, dtype=torch.int64)
    for start in range(0, queries.shape[-2], step):
        rows = slice(start, start + step)
        pairs = (queries[..., rows, None, :] - points[..., None, :, :]).square().sum(-1)
        allowed = pairs <= limit  # false for a point that is not finite
        if batch is not None and query_batch is not None:
            allowed &= query_batch[rows, None] == batch
        values, order = torch.where(allowed, pairs, math.inf).sort(stable=True)
        squared[..., rows, :found], indices[..., rows, :found] = values[..., :found], order[..., :found]
    return squared, torch.where(squared < math.inf, indices, -1)
