"""A convolution's whole step in training as one operator: the cast of its weight, `conv`, and perhaps `batch_norm`.

A GPU waits for the host at every node of autograd's graph, and those steps would make up to five. The kernels and the
gradient rules are theirs. It serves eager reverse mode alone: a compiler or a transform is given the separate steps.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxloom.frameworks import Call, Op, Spec
from voxloom.frameworks.op import OPS
from voxloom.frameworks.torch import FRAMEWORK
from voxloom.nn._normalization import TrainedNorm
from voxloom.primitives import Taps
from voxloom.primitives.batch_norm import statistics_spec
from voxloom.primitives.convolution import Layouts, input_gradient, weight_gradient

_conv: Any = OPS["conv"]
_batch_norm: Any = OPS["batch_norm"]
_NO_NORM = TrainedNorm(None, None, None, None, None, 0.0, 0.0)


def conv_norm_act(
    x: Tensor,
    weight: Tensor,
    taps: Taps,
    groups: int,
    bias: Tensor | None,
    norm: TrainedNorm = _NO_NORM,
    batch: Tensor | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """`conv` with a bias; and then, given a `norm`, `batch_norm` with the last three arguments.

    The weight is rounded to the type of `x`, and its gradient is not.
    """
    scale, shift, *running, eps, momentum = norm
    layouts = Layouts.of(taps, pairs=weight.requires_grad, backward=x.requires_grad)
    arrays = x, weight, bias, scale, shift, residual, batch, *running, weight.detach().to(x.dtype), *layouts[:5]
    op = _add_relu if relu and residual is not None else _op
    return FRAMEWORK.apply(op, arrays, {"groups": groups, "eps": eps, "momentum": momentum, "relu": relu})[0]


def _forward(x: Tensor, _: Tensor, bias: Tensor | None, *rest: Any, groups: int, **options: Any) -> tuple[Tensor, ...]:
    """Returns y; and the norm's statistics and input, or else two empty tensors."""
    *norm, rounded, table, schedule = rest
    (z,) = _conv.forward(x, rounded, table, schedule, bias, groups=groups, mirror=False)
    return (z, z.new_empty(0), z.new_empty(0)) if norm[0] is None else (*_batch_norm.forward(z, *norm, **options), z)


def _vjp(call: Call, g: Tensor, needed: Sequence[bool]) -> tuple[Tensor | None, ...]:
    (x, weight, bias, *norm), (rounded, *arrays), (y, statistics, z) = call.inputs[:7], call.inputs[10:], call.outputs
    layouts, options = Layouts(*arrays), {"groups": call.options["groups"], "mirror": False}
    if torch.is_grad_enabled():  # for a second derivative, record the steps that the forward pass did not
        rounded = weight.to(x.dtype)
        (z,), weight = _conv(x, rounded, *layouts, **options), rounded.detach()
        z = z if bias is None else z + bias.to(x.dtype)
    norm_gradients: Sequence[Tensor | None] = None, None, None
    if norm[0] is not None:
        g, *norm_gradients = _batch_norm.vjp(Call((z, *norm), (y, statistics), call.options), g, needed[2:])
        g = g if g.dtype is x.dtype else g.to(x.dtype)
    dx = input_gradient(g, rounded, layouts, options) if needed[0] else None
    dw = weight_gradient(x, g, weight, layouts, options) if needed[1] else None
    return dx, dw, g.sum(0, dtype=bias.dtype) if needed[2] else None, *norm_gradients


def _shapes(
    x: Spec,
    weight: Spec,
    bias: Spec | None,
    scale: Spec | None,
    shift: Spec | None,
    residual: Spec | None,
    batch: Spec | None,
    running_mean: Spec | None,
    running_var: Spec | None,
    batches: Spec | None,
    rounded: Spec,
    table: Spec,
    schedule: Spec | None,
    pairs: Spec | None = None,
    reversed_table: Spec | None = None,
    reversed_schedule: Spec | None = None,
    *,
    groups: int,
    eps: float,
    momentum: float,
    relu: bool,
) -> tuple[Spec, Spec, Spec]:
    y, nothing = Spec((table.shape[1], weight.shape[2]), x.dtype), Spec((0,), x.dtype)
    return (y, nothing, nothing) if scale is None else (y, statistics_spec(y), y)


# As in `batch_norm`, y is kept only where the ReLU follows a residual.
_op, _add_relu = (
    Op(name, _forward, _shapes, wrt=(0, 1, 2, 3, 4, 5), vjp=_vjp, keeps=kept, arity=13, strided=(1, 10))
    for name, kept in (("conv_norm_act", (1, 2)), ("conv_norm_add_relu", (0, 1, 2)))
)
