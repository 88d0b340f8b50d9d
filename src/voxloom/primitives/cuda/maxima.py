"""Per-channel extremes over lists, and the routing of their gradients."""

import torch

from voxloom.primitives.cuda.reduce import LOWEST_ROW, MAX, MIN, SUM, reduce_lists


def segment_max(
    x: torch.Tensor, splits: torch.Tensor | None, columns: torch.Tensor, *, smallest: bool, winners: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    y = reduce_lists(MIN if smallest else MAX, x, splits, columns)
    return y, reduce_lists(LOWEST_ROW, x, splits, columns, b=y) if winners else columns.new_empty((len(y), 0))


def segment_max_backward(
    v: torch.Tensor, a: torch.Tensor | None, b: torch.Tensor | None, splits: torch.Tensor | None, columns: torch.Tensor
) -> tuple[torch.Tensor]:
    return (reduce_lists(SUM, v, splits, columns, a=a, b=b),)
