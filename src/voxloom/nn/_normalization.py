"""Running a `BatchNorm1d` on voxloom's kernels, wherever they do all that calling it would."""

from typing import Any, NamedTuple

import torch
from torch import nn

from voxloom.primitives import Norm
from voxloom.primitives.batch_norm import COUNT, MEAN, VARIANCE, batch_norm
from voxloom.runtime.torch_internals import BatchNormBase, children, is_transforming, own_tensors

_RUNNING = "running_mean", "running_var", "num_batches_tracked"


class TrainedNorm(NamedTuple):
    """A batch norm in training, as a kernel takes it."""

    weight: Any
    bias: Any
    running_mean: Any
    running_var: Any
    batches: Any
    eps: float
    momentum: float


def fixed_statistics(norm: nn.Module, x: torch.Tensor, channels: int) -> Norm | None:
    """A batch norm as the last step of a convolution of `x`, if it can be one."""
    if norm.training:
        return None
    parameters, buffers = own_tensors(norm)
    arrays = buffers.get("running_mean"), buffers.get("running_var"), parameters.get("weight"), parameters.get("bias")
    return Norm(*arrays, norm.eps) if _fit(arrays, x.device, channels) else None  # type: ignore[arg-type]


def moving_statistics(norm: Any, x: torch.Tensor, channels: int) -> TrainedNorm | None:
    """A batch norm in training, if its kernel can also update the running statistics.

    For that it must be handed their own memory, with nothing tracing the call.
    """
    if not norm.training or not norm.track_running_stats or norm.momentum is None or is_transforming():
        return None
    (parameters, buffers), device = own_tensors(norm), x.device
    running: Any = map(buffers.get, _RUNNING)
    mean, variance, batches = running
    arrays: Any = parameters.get("weight"), parameters.get("bias"), mean, variance
    if not _fit(arrays, device, channels) or batches is None or batches.device != device or mean.is_inference():
        return None
    direct = x.is_cuda or (x.is_cpu and mean.itemsize > 2 and variance.itemsize > 2)
    whole = direct and mean.is_contiguous() and variance.is_contiguous()
    return TrainedNorm._make((*arrays, batches, norm.eps, norm.momentum)) if whole else None


def normalize(
    x: torch.Tensor, norm: Any, batch: torch.Tensor | None, residual: torch.Tensor | None, relu: bool
) -> torch.Tensor:
    """Return `norm(x) + residual`, through a ReLU if asked. Rows with batch -1 are left out of the statistics."""
    options: Any = {"eps": norm.eps, "batch": batch, "residual": residual, "relu": relu}
    if trained := moving_statistics(norm, x, x.shape[1]):
        return batch_norm(x, *trained[:2], running=trained[2:5], momentum=trained.momentum, **options)[0]
    parameters, buffers = own_tensors(norm)
    running = buffers.get("running_mean"), buffers.get("running_var")
    if norm.training or running[0] is None:
        weight, bias = parameters.get("weight"), parameters.get("bias")
        if not norm.affine:
            weight, bias = x.new_ones(x.shape[1]), x.new_zeros(x.shape[1])
        tracked = running[0] is not None and norm.track_running_stats
        if _fit((weight, bias, *running[: 2 * tracked]), x.device, x.shape[1]):
            y, statistics = batch_norm(x, weight, bias, **options)
            if tracked:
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


def _update(norm: Any, statistics: torch.Tensor) -> None:
    """Move the running statistics towards those of a batch, unless it had fewer than two rows."""
    due, rate, batches = statistics[COUNT, 0] > 1, norm.momentum or 0.0, norm.num_batches_tracked
    if batches is not None:
        batches += due.to(batches.device)
        rate = 1 / batches.clamp(min=1) if norm.momentum is None else rate
    for running, row in (norm.running_mean, MEAN), (norm.running_var, VARIANCE):
        running += torch.where(due, rate * (statistics[row] - running), 0)
