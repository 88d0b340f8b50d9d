"""Batch norm with a residual and a ReLU, fused into one step when training."""

import torch
from torch.autograd import forward_ad

from voxloom.nn._batch_norm.fused import FusedBatchNorm
from voxloom.primitives import Norm
from voxloom.runtime import dispatch

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_apply = super(torch.autograd.Function, FusedBatchNorm).apply  # type: ignore[attr-defined]  # straight to C++


def batch_norm_act(
    features: torch.Tensor, norm: torch.nn.Module, residual: torch.Tensor | None = None, relu: bool = False
) -> torch.Tensor:
    """Return `norm(features) + residual`, through a ReLU if asked. `norm` may be any module."""
    if not torch.compiler.is_compiling() and _fusable(features, norm, residual):
        residual = residual if residual is None else residual.contiguous()
        return _apply(features.contiguous(), norm.weight, norm.bias, residual, norm, relu)
    y = norm(features)
    if residual is not None:
        y = y + residual.to(y.dtype)
    return y.relu() if relu else y  # not in place: a hook may have kept the norm's output


def fixed_statistics(norm: torch.nn.Module, channels: int, device: torch.device) -> Norm | None:
    """A batch norm as the last step of a convolution, if it can be one."""
    if type(norm) is not torch.nn.BatchNorm1d or norm.training:
        return None
    buffers, parameters = norm._buffers, norm._parameters  # as attributes they take a microsecond each
    arrays = buffers.get("running_mean"), buffers.get("running_var"), parameters.get("weight"), parameters.get("bias")
    for array in arrays:
        if array is None or array.numel() != channels or array.device != device:
            return None
    return Norm(*arrays, norm.eps)


def _fusable(x: torch.Tensor, norm: torch.nn.Module, residual: torch.Tensor | None) -> bool:
    """Whether the kernels do all that calling the module would. If not, it is called, and raises its own errors."""
    if type(norm) is not torch.nn.BatchNorm1d or not norm.training:
        return False
    if not (x.is_cuda or dispatch.interpreting or (x.is_cpu and x.itemsize > 2)):
        return False
    if norm._forward_hooks or norm._forward_pre_hooks or norm._backward_hooks or norm._backward_pre_hooks:
        return False
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return False
    weight = norm.weight
    if weight is None or norm.bias is None or not norm.track_running_stats or norm.momentum is None:
        return False
    if residual is not None and (residual.shape, residual.dtype, residual.device) != (x.shape, x.dtype, x.device):
        return False
    fits = x.shape[1:] == weight.shape and x.shape[0] > 1 and x.device == weight.device
    return fits and x.dtype in _FLOATS and (weight.dtype is x.dtype or (weight.itemsize, x.itemsize) == (4, 2))
