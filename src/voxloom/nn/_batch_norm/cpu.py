"""The CPU twin of `cuda`: partial sums over fixed blocks of rows, added up in order in float64."""

import numpy as np
import torch

from voxloom.runtime.buffers import empty_rows
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import parallel

_BLOCK = 256


def forward(
    x: torch.Tensor, residual: torch.Tensor | None, norm: torch.nn.BatchNorm1d, relu: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return y and the statistics, and update the layer's running ones."""
    values, (rows, channels) = x.numpy(force=True), x.shape
    partial, grain = np.empty((-(-rows // _BLOCK), 2, channels), values.dtype), 1 + 1024 // channels
    parallel(_moments, len(partial), values, partial, grain=grain)
    counts = np.minimum(rows - np.arange(0.0, rows, _BLOCK), _BLOCK)[:, None]
    mean = (counts * partial[:, 0]).sum(0) / rows
    squares = (partial[:, 1] + counts * (partial[:, 0] - mean) ** 2).sum(0)
    inverse = (squares / rows + norm.eps) ** -0.5
    statistics = np.array([mean, inverse, inverse * _view(norm.weight), _view(norm.bias)], values.dtype)
    for running, value in ((norm.running_mean, mean), (norm.running_var, squares / (rows - 1))):
        _view(running)[:] += norm.momentum * (value - _view(running))
    _view(norm.num_batches_tracked)[...] += 1
    y, added = empty_rows(rows, channels, values.dtype), values[:0] if residual is None else _view(residual)
    parallel(_normalise, rows, values, added, statistics, relu, y, grain=grain * _BLOCK)
    return torch.from_numpy(y), torch.from_numpy(statistics)


def backward(
    g: torch.Tensor, x: torch.Tensor, y: torch.Tensor | None, statistics: torch.Tensor, relu: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the gradients of x, residual, weight and bias. `y` is needed if there was a residual and a ReLU."""
    values, table, (rows, channels) = _view(x), _view(statistics), x.shape
    partial, grain = np.empty((-(-rows // _BLOCK), 2, channels), values.dtype), 1 + 1024 // channels
    passed, results = _view(g), values[:0]
    if y is not None:
        passed, results = empty_rows(rows, channels, values.dtype), _view(y)
    masking = relu and y is None
    parallel(_gradient_sums, len(partial), _view(g), values, results, table, masking, passed, partial, grain=grain)
    sums, dx = partial.sum(0, np.float64).astype(values.dtype), empty_rows(rows, channels, values.dtype)
    parallel(_input_gradient, rows, passed, values, table, masking, sums / rows, dx, grain=grain * _BLOCK)
    return torch.from_numpy(dx), torch.from_numpy(passed), torch.from_numpy(sums[0]), torch.from_numpy(sums[1])


def _view(tensor: torch.Tensor | None) -> np.ndarray:
    assert tensor is not None
    return tensor.detach().numpy()


@cpu_kernel
def _moments(start: int, stop: int, x: np.ndarray, partial: np.ndarray) -> None:
    # A block's mean, and its sum of squared deviations from that.
    for block in range(np.uintp(start), np.uintp(stop)):
        first, last = np.uintp(block * _BLOCK), np.uintp(min(int(block + 1) * _BLOCK, len(x)))
        for c in range(x.shape[1]):
            partial[block, 0, c] = partial[block, 1, c] = 0
        for i in range(first, last):
            for c in range(x.shape[1]):
                partial[block, 0, c] += x[i, c] - x[first, c]
        for c in range(x.shape[1]):
            partial[block, 0, c] = partial[block, 0, c] / (last - first) + x[first, c]
        for i in range(first, last):
            for c in range(x.shape[1]):
                deviation = x[i, c] - partial[block, 0, c]
                partial[block, 1, c] += deviation * deviation


@cpu_kernel
def _normalise(
    start: int, stop: int, x: np.ndarray, residual: np.ndarray, statistics: np.ndarray, relu: bool, y: np.ndarray
) -> None:
    nothing = x.dtype.type(0)
    for i in range(np.uintp(start), np.uintp(stop)):
        for c in range(x.shape[1]):
            value = (x[i, c] - statistics[0, c]) * statistics[2, c] + statistics[3, c]
            if len(residual):
                value += residual[i, c]
            y[i, c] = nothing if relu & (value < 0) else value


@cpu_inline
def _passed(gradient: float, centered: float, statistics: np.ndarray, c: int, masking: bool) -> float:
    """With `masking`, what a ReLU right after the norm lets through."""
    stopped = masking & (centered * statistics[2, c] + statistics[3, c] <= 0)
    return statistics.dtype.type(0) if stopped else gradient


@cpu_kernel
def _gradient_sums(
    start: int,
    stop: int,
    g: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    statistics: np.ndarray,
    masking: bool,
    passed: np.ndarray,
    partial: np.ndarray,
) -> None:
    # Given `y`, fills `passed` with what its ReLU lets through. Otherwise that is `g` itself, and is only read.
    nothing = x.dtype.type(0)
    for block in range(np.uintp(start), np.uintp(stop)):
        for c in range(x.shape[1]):
            partial[block, 0, c] = partial[block, 1, c] = 0
        for i in range(np.uintp(block * _BLOCK), np.uintp(min(int(block + 1) * _BLOCK, len(x)))):
            if len(y):
                for c in range(x.shape[1]):
                    gradient = g[i, c]
                    passed[i, c] = nothing if y[i, c] <= 0 else gradient
            for c in range(x.shape[1]):
                centered = x[i, c] - statistics[0, c]
                gradient = _passed(passed[i, c], centered, statistics, c, masking)
                partial[block, 0, c] += gradient * centered * statistics[1, c]
                partial[block, 1, c] += gradient


@cpu_kernel
def _input_gradient(
    start: int,
    stop: int,
    g: np.ndarray,
    x: np.ndarray,
    statistics: np.ndarray,
    masking: bool,
    means: np.ndarray,
    dx: np.ndarray,
) -> None:
    for i in range(np.uintp(start), np.uintp(stop)):
        for c in range(x.shape[1]):
            centered = x[i, c] - statistics[0, c]
            gradient = _passed(g[i, c], centered, statistics, c, masking)
            dx[i, c] = statistics[2, c] * (gradient - means[1, c] - means[0, c] * centered * statistics[1, c])
