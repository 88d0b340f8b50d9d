"""Backward operators from forward ones."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def fill_gradients(
    results: Sequence[Tensor], function: Callable[..., Tensor], inputs: Sequence[Tensor], gradient: Tensor
) -> None:
    """Fill `results` with the gradients of `inputs`, given that of `function(*inputs)`, which is run again."""
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        found = torch.autograd.grad(function(*leaves), leaves, gradient)
    for result, value in zip(results, found):
        result.copy_(value)
