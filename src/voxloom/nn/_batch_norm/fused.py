"""The kernels of training batch norm as one differentiable step."""

from functools import cache
from importlib import import_module
from typing import Any

import torch

from voxloom.runtime import dispatch


@cache
def _kernels(triton: bool) -> Any:
    return import_module(f"voxloom.nn._batch_norm.{'cuda' if triton else 'cpu'}")


class FusedBatchNorm(torch.autograd.Function):
    """`apply(x, weight, bias, residual, norm, relu)`, where the weight and bias are those of `norm`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor,
        residual: torch.Tensor | None,
        norm: torch.nn.BatchNorm1d,
        relu: bool,
    ) -> torch.Tensor:
        ctx.kernels = _kernels(x.is_cuda or dispatch.interpreting)
        y, statistics = ctx.kernels.forward(x, residual, norm, relu)
        ctx.save_for_backward(x, weight, statistics, y if relu and residual is not None else None)
        ctx.relu, ctx.eps, ctx.has_residual = relu, norm.eps, residual is not None
        return y

    @staticmethod
    def backward(ctx: Any, g: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, statistics, y = ctx.saved_tensors
        if torch.is_grad_enabled():
            dx, dr, dw, db = _differentiable_backward(g, x, y, weight, statistics, ctx.relu, ctx.eps)
        else:
            dx, dr, dw, db = ctx.kernels.backward(g.contiguous(), x, y, statistics, ctx.relu)
        return dx, dw, db, dr if ctx.has_residual else None, None, None


def _differentiable_backward(
    g: torch.Tensor,
    x: torch.Tensor,
    y: torch.Tensor | None,
    weight: torch.Tensor,
    statistics: torch.Tensor,
    relu: bool,
    eps: float,
) -> tuple[torch.Tensor, ...]:
    """The kernels' backward pass in PyTorch's own operations, for gradients of gradients."""
    x, g = x.to(statistics.dtype), g.to(statistics.dtype)
    if relu:
        mean, _, gain, shift = statistics
        g = g.masked_fill(((x - mean) * gain + shift if y is None else y) <= 0, 0)
    variance, mean = torch.var_mean(x, 0, correction=0)
    inverse = (variance + eps).rsqrt()
    normalised = (x - mean) * inverse
    dw, db = (g * normalised).sum(0), g.sum(0)
    return weight * inverse * (g - (db + dw * normalised) / len(x)), g, dw, db
