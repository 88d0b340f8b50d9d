"""The blocks of the U-Net. They take bare features and a plan, which their network has checked and made."""

from typing import Any

import torch
from torch import nn

from voxloom.nn._batch_norm import batch_norm_act, fixed_statistics
from voxloom.nn._convolution import SubMConv, _Convolution
from voxloom.primitives import Taps, conv
from voxloom.sparse import Sites


class Unit(nn.Module):
    """Convolution, batch norm, an optional residual and ReLU: one kernel, when no gradient is needed."""

    def __init__(self, convolution: _Convolution, *, relu: bool = True) -> None:
        super().__init__()
        self.conv, self.norm, self.relu = convolution, nn.BatchNorm1d(convolution.out_channels), relu
        self._shape = tuple(convolution.weight.flatten(0, -3).shape)

    def forward(self, x: torch.Tensor, sites: Sites, taps: Taps, residual: torch.Tensor | None = None) -> torch.Tensor:
        """`sites` are those of the output."""
        children: Any = self._modules
        layer, norm = children["conv"], children["norm"]
        for hook in layer._forward_pre_hooks.values():  # pruning and weight norm set the weight in one
            hook(layer, (x,))
        weight = _parameter(layer, "weight").flatten(0, -3)
        if weight.shape != self._shape or layer.bias is not None:
            raise ValueError(
                f"SparseUNet: a convolution has been replaced by {layer}, which does not fit the network's kernel "
                "maps. Keep its sizes and leave out the bias, or build your own network from the layers of vl.nn."
            )
        if weight.dtype != x.dtype:  # under autocast
            weight = weight.to(x.dtype)
        fixed = None if torch.is_grad_enabled() else fixed_statistics(norm, self._shape[2], x.device)
        if fixed is not None:
            return conv(x, weight, taps, norm=fixed, residual=residual, relu=self.relu)
        y = conv(x, weight, taps)
        plain = type(norm) is nn.BatchNorm1d
        if norm.training and sites._padded and isinstance(norm, nn.SyncBatchNorm):
            raise ValueError(f"SparseUNet: {norm} would count padding rows. Train it on sites that are not padded.")
        if plain and norm.training and (sites._padded or y.shape[0] < 2):
            y = _masked_batch_norm(y, sites.batch >= 0, norm)
            y = y if residual is None else y + residual
            return y.relu() if self.relu else y
        return batch_norm_act(y, norm, residual, self.relu)


class Residual(nn.Module):
    """Two submanifold units, and a shortcut around them that is projected if the width changes."""

    def __init__(self, in_channels: int, out_channels: int, ndim: int) -> None:
        super().__init__()
        self.first = Unit(SubMConv(in_channels, out_channels, 3, bias=False, ndim=ndim))
        self.second = Unit(SubMConv(out_channels, out_channels, 3, bias=False, ndim=ndim))
        self.shortcut = None
        if in_channels != out_channels:
            self.shortcut = Unit(SubMConv(in_channels, out_channels, 1, bias=False, ndim=ndim), relu=False)

    def forward(self, x: torch.Tensor, sites: Sites, near: Taps, same: Taps) -> torch.Tensor:
        """`near` and `same` are the submanifold plans of size 3 and 1."""
        units: Any = self._modules
        shortcut = units["shortcut"](x, sites, same) if "shortcut" in units else x
        return units["second"](units["first"](x, sites, near), sites, near, shortcut)


def _parameter(module: nn.Module, name: str) -> Any:
    """`getattr`, less the microsecond that a module's own takes. A GPU waits for hundreds of those in each pass."""
    found = module._parameters.get(name)
    return getattr(module, name) if found is None else found


def _masked_batch_norm(y: torch.Tensor, real: torch.Tensor, norm: nn.BatchNorm1d) -> torch.Tensor:
    """A training step of batch norm over the `real` rows. Fewer than two leave the running statistics alone."""
    wide, count = y.to(torch.promote_types(y.dtype, torch.float32)), real.sum()
    mean = torch.where(real[:, None], wide, 0).sum(0) / count.clamp(min=1)
    centered = torch.where(real[:, None], wide - mean, 0)
    squares = centered.square().sum(0)
    with torch.no_grad():
        assert norm.running_mean is not None and norm.running_var is not None and norm.num_batches_tracked is not None
        norm.num_batches_tracked += count > 1
        rate = (count > 1) * (1 / norm.num_batches_tracked.clamp(min=1) if norm.momentum is None else norm.momentum)
        norm.running_mean += rate * (mean - norm.running_mean)
        norm.running_var += rate * (squares / (count - 1).clamp(min=1) - norm.running_var)
    scale = norm.weight * (squares / count.clamp(min=1) + norm.eps).rsqrt()
    return (centered * scale + norm.bias).to(y.dtype)
