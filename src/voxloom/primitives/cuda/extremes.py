"""Per-channel extremes over lists, and the routing of their gradients."""

import torch

from voxloom.primitives.cuda.lists import LOWEST_ROW, MAX, MIN, SUM, reduce_lists


def maximum(
    x: torch.Tensor, splits: torch.Tensor | None, columns: torch.Tensor, *, smallest: bool, winners: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    y = reduce_lists(MIN if smallest else MAX, x, splits, columns)
    return y, reduce_lists(LOWEST_ROW, x, splits, columns, b=y) if winners else columns.new_empty((len(y), 0))


def route(
    v: torch.Tensor, a: torch.Tensor | None, b: torch.Tensor | None, splits: torch.Tensor | None, columns: torch.Tensor
) -> tuple[torch.Tensor]:
    return (reduce_lists(SUM, v, splits, columns, a=a, b=b),)
