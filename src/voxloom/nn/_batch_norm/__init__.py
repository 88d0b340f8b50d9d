"""Batch norm with a residual and a ReLU, fused into one step when training."""

from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.modules.module import _has_any_global_hook

from voxloom.nn._batch_norm.fused import FusedBatchNorm
from voxloom.primitives import Norm
from voxloom.runtime import dispatch

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_apply = super(torch.autograd.Function, FusedBatchNorm).apply  # type: ignore[attr-defined]  # straight to C++


def batch_norm_act(
    features: torch.Tensor, norm: torch.nn.Module, residual: torch.Tensor | None = None, relu: bool = False
) -> torch.Tensor:
    """Return `norm(features) + residual`, through a ReLU if asked. `norm` may be any module."""
    if not torch.compiler.is_compiling() and (arrays := _fusable(features, norm, residual)):
        residual = residual if residual is None else residual.contiguous()
        return _apply(features.contiguous(), arrays.scale, arrays.shift, residual, norm, relu)
    y = norm(features)
    if residual is not None:
        y = y + residual.to(y.dtype)
    return y.relu() if relu else y  # not in place: a hook may have kept the norm's output


def fixed_statistics(norm: torch.nn.Module, channels: int, device: torch.device) -> Norm | None:
    """A batch norm as the last step of a convolution, if it can be one."""
    return None if norm.training else _plain_arrays(norm, channels, device)


def unobserved(module: torch.nn.Module) -> bool:
    """Whether calling a module runs the `forward` of its class, and nothing else."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return not hooks and "forward" not in module.__dict__ and not _has_any_global_hook()


def _plain_arrays(norm: torch.nn.Module, channels: int, device: torch.device) -> Norm | None:
    """The arrays of a batch norm that has all four, and that a kernel may stand in for."""
    if type(norm) is not torch.nn.BatchNorm1d or not unobserved(norm):
        return None
    buffers, parameters = norm._buffers, norm._parameters  # as attributes they take a microsecond each
    arrays = buffers.get("running_mean"), buffers.get("running_var"), parameters.get("weight"), parameters.get("bias")
    for array in arrays:
        if array is None or array.numel() != channels or array.device != device:
            return None
    return Norm(*arrays, norm.eps)


def _fusable(x: torch.Tensor, norm: Any, residual: torch.Tensor | None) -> Norm | None:
    """The norm's arrays, if the kernels do all that calling it would. If not, it is called, and raises its errors."""
    if not norm.training or x.ndim != 2 or x.shape[0] < 2 or x.shape[1] < 1 or x.dtype not in _FLOATS:
        return None
    if not (x.is_cuda or dispatch.interpreting or (x.is_cpu and x.itemsize > 2)):
        return None
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return None
    if residual is not None and (residual.shape, residual.dtype, residual.device) != (x.shape, x.dtype, x.device):
        return None
    arrays = _plain_arrays(norm, x.shape[1], x.device)
    if arrays is None or not norm.track_running_stats or norm.momentum is None:
        return None
    steps, dtype = norm._buffers.get("num_batches_tracked"), arrays.scale.dtype
    if steps is None or steps.dtype is not torch.int64 or steps.numel() != 1 or steps.device != x.device:
        return None
    if not all(array.is_contiguous() and array.ndim == 1 and array.dtype is dtype for array in arrays[:4]):
        return None
    return arrays if dtype is x.dtype or (dtype.itemsize, x.itemsize) == (4, 2) else None
