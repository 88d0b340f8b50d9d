"""The blocks of the U-Net. They take bare features and a plan, which their network has checked and made."""

from typing import Any, NamedTuple

import torch
from torch import nn

from voxloom.nn._batch_norm import batch_norm_act, fixed_statistics, unobserved
from voxloom.nn._convolution import SubMConv, _Convolution
from voxloom.primitives import Taps, conv
from voxloom.sparse import Sites, SparseTensor


class Step(NamedTuple):
    """A plan, with the sites on either side of it."""

    source: Sites
    target: Sites
    taps: Taps

    def reversed(self) -> "Step":
        return Step(self.target, self.source, self.taps.reversed())


class Unit(nn.Module):
    """Convolution, batch norm, an optional residual and ReLU: one kernel, when no gradient is needed.

    A convolution or norm that has hooks, or that has been replaced by another kind, is called as a module.
    """

    def __init__(self, convolution: _Convolution, *, relu: bool = True) -> None:
        super().__init__()
        self.conv, self.norm, self.relu = convolution, nn.BatchNorm1d(convolution.out_channels), relu
        self._kind, self._window, self._shape = type(convolution), convolution._window, tuple(convolution.weight.shape)

    def forward(self, x: torch.Tensor, step: Step, residual: torch.Tensor | None = None) -> torch.Tensor:
        children: Any = self._modules  # as attributes they take a microsecond each, and a GPU waits for hundreds
        layer, norm = children["conv"], children["norm"]
        weight = self._planned_weight(layer, x)
        if weight is None:
            y = _call(layer, x, step)
        else:
            channels = self._shape[-1]
            fusing = not torch.is_grad_enabled() and (residual is None or residual.shape[1] == channels)
            fixed = fixed_statistics(norm, channels, x.device) if fusing else None
            if fixed is not None:
                return conv(x, weight, step.taps, norm=fixed, residual=residual, relu=self.relu)
            y = conv(x, weight, step.taps)
        if isinstance(norm, nn.modules.batchnorm._BatchNorm) and (norm.training or norm.running_mean is None):
            plain, padded = type(norm) is nn.BatchNorm1d, step.target._padded
            if padded and not plain:
                raise ValueError(f"SparseUNet: {norm} would count padding rows. Use it on sites that are not padded.")
            if plain and (padded or y.shape[0] < 2):
                y = _masked_batch_norm(y, step.target.batch >= 0, norm)
                y = y if residual is None else y + residual
                return y.relu() if self.relu else y
        return batch_norm_act(y, norm, residual, self.relu)

    def _planned_weight(self, layer: Any, x: torch.Tensor) -> torch.Tensor | None:
        """The layer's weight as (K, Cin, Cout), if applying that to the network's plan is all that a call would do."""
        if type(layer) is not self._kind or layer._window != self._window or not unobserved(layer):
            return None
        parameters = layer._parameters
        weight, bias = parameters.get("weight"), parameters.get("bias")
        if weight is None or bias is not None or weight.shape != self._shape:
            return None
        if x.shape[1] != self._shape[-2] or weight.device != x.device:
            return None
        return (weight if weight.dtype is x.dtype else weight.to(x.dtype)).flatten(0, -3)  # they differ under autocast


class Residual(nn.Module):
    """Two submanifold units, and a shortcut around them that is projected if the width changes."""

    def __init__(self, in_channels: int, out_channels: int, ndim: int) -> None:
        super().__init__()
        self.first = Unit(SubMConv(in_channels, out_channels, 3, bias=False, ndim=ndim))
        self.second = Unit(SubMConv(out_channels, out_channels, 3, bias=False, ndim=ndim))
        self.shortcut = None
        if in_channels != out_channels:
            self.shortcut = Unit(SubMConv(in_channels, out_channels, 1, bias=False, ndim=ndim), relu=False)

    def forward(self, x: torch.Tensor, near: Step, same: Step) -> torch.Tensor:
        """`near` and `same` are the submanifold plans of size 3 and 1."""
        units: Any = self._modules
        shortcut = units["shortcut"](x, same) if "shortcut" in units else x
        return units["second"](units["first"](x, near), near, shortcut)


def _call(layer: nn.Module, features: torch.Tensor, step: Step) -> torch.Tensor:
    x = SparseTensor(features, step.source)
    y = layer(x) if step.target is step.source else layer(x, step.target)
    if getattr(y, "sites", None) is not step.target:
        raise ValueError(
            f"SparseUNet: a convolution has been replaced by {layer}, which does not return a SparseTensor on the "
            "sites of its level. Keep its stride, or build your own network from the layers of vl.nn."
        )
    return y.features


def _masked_batch_norm(y: torch.Tensor, real: torch.Tensor, norm: Any) -> torch.Tensor:
    """Batch norm by the statistics of the `real` rows. Fewer than two leave the running statistics alone."""
    wide, count = y.to(torch.promote_types(y.dtype, torch.float32)), real.sum()
    mean = torch.where(real[:, None], wide, 0).sum(0) / count.clamp(min=1)
    centered = torch.where(real[:, None], wide - mean, 0)
    squares = centered.square().sum(0)
    if norm.track_running_stats and norm.running_mean is not None:
        with torch.no_grad():
            norm.num_batches_tracked += count > 1
            rate = (count > 1) * (1 / norm.num_batches_tracked.clamp(min=1) if norm.momentum is None else norm.momentum)
            norm.running_mean += rate * (mean - norm.running_mean)
            norm.running_var += rate * (squares / (count - 1).clamp(min=1) - norm.running_var)
    scale = (squares / count.clamp(min=1) + norm.eps).rsqrt()
    normalised = centered * (scale if norm.weight is None else scale * norm.weight)
    return (normalised if norm.bias is None else normalised + norm.bias).to(y.dtype)
