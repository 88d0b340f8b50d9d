"""Reading the arguments that OpenPCDet passes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def after_sizes(count: int, operator: Callable[..., None]) -> Callable[..., None]:
    """The operator, taking so many sizes before its own arguments."""

    def call(*arguments: Any) -> None:
        operator(*arguments[count:])

    return call


def stack_labels(counts: Tensor, rows: Tensor) -> Tensor:
    """The item of each row, where items of these sizes lie end to end."""
    sizes = counts.tolist()
    if sum(sizes) != len(rows) or min(sizes, default=0) < 0:
        raise ValueError(f"pointnet2_stack: the counts are {sizes}, for {len(rows)} rows. Pass counts that add up.")
    return torch.repeat_interleave(counts.long(), output_size=len(rows))


def ranks(ascending: Tensor) -> Tensor:
    """How many equal values come before each."""
    return torch.arange(len(ascending), device=ascending.device) - torch.searchsorted(ascending, ascending)
