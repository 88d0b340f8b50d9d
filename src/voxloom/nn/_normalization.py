"""Running a `BatchNorm1d` on voxloom's kernels, wherever they do all that calling it would."""

from typing import Any

import torch
from torch import nn

from voxloom.primitives import Norm
from voxloom.primitives.batch_norm import COUNT, MEAN, VARIANCE, batch_norm
from voxloom.runtime.torch_internals import BatchNormBase, children, is_transforming, own_tensors


def fixed_statistics(norm: nn.Module, x: torch.Tensor, channels: int) -> Norm | None:
    """A batch norm as the last step of a convolution of `x`, if it can be one."""
    if norm.training:
        return None
    parameters, buffers = own_tensors(norm)
    arrays = buffers.get("running_mean"), buffers.get("running_var"), parameters.get("weight"), parameters.get("bias")
    return Norm(*arrays, norm.eps) if _fit(arrays, x.device, channels) else None  # type: ignore[arg-type]


def normalize(
    x: torch.Tensor, norm: Any, batch: torch.Tensor | None, residual: torch.Tensor | None, relu: bool
) -> torch.Tensor:
    """Return `norm(x) + residual`, through a ReLU if asked. Rows with batch -1 are left out of the statistics."""
    parameters, buffers = own_tensors(norm)
    running = buffers.get("running_mean"), buffers.get("running_var"), buffers.get("num_batches_tracked")
    if norm.training or running[0] is None:
        weight, bias = parameters.get("weight"), parameters.get("bias")
        if not norm.affine:
            weight, bias = x.new_ones(x.shape[1]), x.new_zeros(x.shape[1])
        tracked = running[0] is not None and norm.track_running_stats
        if _fit((weight, bias, *running[: 2 * tracked]), x.device, x.shape[1]):
            in_kernel = tracked and _kernel_can_update(x, norm, *running)
            update = {"running": running, "momentum": norm.momentum} if in_kernel else {}
            y, statistics = batch_norm(
                x, weight, bias, eps=norm.eps, batch=batch, residual=residual, relu=relu, **update
            )
            if tracked and not in_kernel:
                _update(norm, statistics.detach())
            return y
    y = on_real_rows(norm, x, batch, nn.BatchNorm1d.forward)
    return add_and_rectify(y, residual, relu)


def add_and_rectify(y: torch.Tensor, residual: torch.Tensor | None, relu: bool) -> torch.Tensor:
    y = y if residual is None else y + residual
    return y.relu() if relu else y


def uses_batch_statistics(layer: Any) -> bool:
    return isinstance(layer, BatchNormBase) and (layer.training or layer.running_mean is None)


def on_real_rows(layer: nn.Module, x: torch.Tensor, batch: torch.Tensor | None, call: Any = nn.Module.__call__) -> Any:
    """Call a layer of PyTorch's on features. If it is or holds a batch norm, that sees no padding."""
    counts_rows = any(map(uses_batch_statistics, layer.modules())) if children(layer) else uses_batch_statistics(layer)
    if not counts_rows or batch is None or (real := batch >= 0).all():
        return call(layer, x)
    y = call(layer, x[real])
    return y.new_zeros(len(x), *y.shape[1:]).index_put((real,), y)


def _fit(arrays: tuple[Any, ...], device: torch.device, channels: int) -> bool:
    for array in arrays:  # noqa: SIM110 (a generator would double the time)
        if array is None or array.numel() != channels or array.device != device:
            return False
    return True


def _kernel_can_update(x: torch.Tensor, norm: Any, mean: Any, variance: Any, batches: Any) -> bool:
    """Whether the kernel will be handed the running statistics' own memory, with nothing tracing the call."""
    if norm.momentum is None or batches is None or batches.device != x.device or is_transforming():
        return False
    direct = x.is_cuda or (x.is_cpu and mean.itemsize > 2 and variance.itemsize > 2)
    return direct and mean.is_contiguous() and variance.is_contiguous() and not mean.is_inference()


def _update(norm: Any, statistics: torch.Tensor) -> None:
    """Move the running statistics towards those of a batch, unless it had fewer than two rows."""
    due, rate, batches = statistics[COUNT, 0] > 1, norm.momentum or 0.0, norm.num_batches_tracked
    if batches is not None:
        batches += due.to(batches.device)
        rate = 1 / batches.clamp(min=1) if norm.momentum is None else rate
    for running, row in (norm.running_mean, MEAN), (norm.running_var, VARIANCE):
        running += torch.where(due, rate * (statistics[row] - running), 0)
