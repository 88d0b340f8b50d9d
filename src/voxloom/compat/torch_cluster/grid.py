"""Numbering the cells of a grid."""

import torch
from torch import Tensor


def grid_cluster(pos: Tensor, size: Tensor, start: Tensor | None = None, end: Tensor | None = None) -> Tensor:
    """(N,) int64: each point's cell in the grid from `start` to `end`, with the first axis running fastest."""
    pos = pos.detach()[:, None] if pos.dim() == 1 else pos.detach().flatten(1)
    if size.numel() != pos.size(1):
        raise ValueError(f"grid_cluster: size is {size.tolist()}, for {pos.size(1)} axes. Pass a size for each.")
    if not len(pos):
        return pos.new_empty(0, dtype=torch.int64)
    start, end = pos.amin(0) if start is None else start, pos.amax(0) if end is None else end
    cells = ((end - start) / size.flatten()).long() + 1
    strides = torch.nn.functional.pad(cells[:-1], (1, 0), value=1).cumprod(0)
    return (((pos - start) / size.flatten()).long() * strides).sum(1)
