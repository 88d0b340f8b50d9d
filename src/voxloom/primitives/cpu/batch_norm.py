"""Batch norm: partial sums over fixed blocks of rows, added up in order in float64."""

import numpy as np

from voxloom.primitives.batch_norm import COUNT, GAIN, INVERSE, MEAN, SHIFT
from voxloom.primitives.cpu.adjacency import NO_INDICES
from voxloom.primitives.cpu.tile import prefetch_span
from voxloom.runtime.buffers import empty_rows
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import parallel

_BLOCK = 256


def batch_norm(
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    residual: np.ndarray | None,
    batch: np.ndarray | None,
    running_mean: np.ndarray | None,
    running_var: np.ndarray | None,
    batches: np.ndarray | None,
    *,
    eps: float,
    momentum: float,
    relu: bool,
) -> tuple[np.ndarray, np.ndarray]:
    (rows, channels), batch = x.shape, NO_INDICES if batch is None else batch
    partial, grain = np.zeros((-(-rows // _BLOCK), 2, channels), x.dtype), 1 + 256 // channels
    counts = np.zeros((len(partial), 1))
    parallel(_moments, len(partial), x, batch, partial, counts, grain=grain)
    count = counts.sum()
    mean = (counts * partial[:, 0]).sum(0) / max(count, 1)
    squares = (partial[:, 1] + counts * (partial[:, 0] - mean) ** 2).sum(0)
    inverse, variance = (squares / max(count, 1) + eps) ** -0.5, squares / max(count - 1, 1)
    statistics = np.array([mean, inverse, inverse * weight, bias, variance, np.full(channels, count)], x.dtype)
    if running_mean is not None and running_var is not None and batches is not None and count > 1:
        running_mean += momentum * (mean - running_mean)
        running_var += momentum * (variance - running_var)
        batches += 1
    y, added = empty_rows(rows, channels, x.dtype), x[:0] if residual is None else residual
    parallel(_normalize, rows, x, added, batch, statistics, relu, y, grain=grain * _BLOCK)
    return y, statistics


def batch_norm_backward(
    g: np.ndarray, x: np.ndarray, y: np.ndarray | None, statistics: np.ndarray, batch: np.ndarray | None, *, relu: bool
) -> tuple[np.ndarray, ...]:
    (rows, channels), batch = x.shape, NO_INDICES if batch is None else batch
    partial, grain = np.zeros((-(-rows // _BLOCK), 2, channels), x.dtype), 1 + 256 // channels
    passed, results = (g, x[:0]) if y is None else (empty_rows(rows, channels, x.dtype), y)
    masking = relu and y is None
    parallel(_gradient_sums, len(partial), g, x, results, batch, statistics, masking, passed, partial, grain=grain)
    (dw, db) = sums = partial.sum(0, np.float64).astype(x.dtype)
    dx, means = empty_rows(rows, channels, x.dtype), sums / np.maximum(statistics[COUNT], 1)
    parallel(_input_gradient, rows, passed, x, batch, statistics, masking, means, dx, grain=grain * _BLOCK)
    return dx, dw, db, db if y is None else passed


@cpu_inline
def _is_real(batch: np.ndarray, i: int) -> bool:
    return len(batch) == 0 or batch[i] >= 0


@cpu_kernel
def _moments(start: int, stop: int, x: np.ndarray, batch: np.ndarray, partial: np.ndarray, counts: np.ndarray) -> None:
    # A block's mean, and its sum of squared deviations from that. The first sum is about a row, lest it cancel.
    for block in range(np.uintp(start), np.uintp(stop)):
        first, last = np.uintp(block * _BLOCK), np.uintp(min(int(block + 1) * _BLOCK, len(x)))
        while first < last and not _is_real(batch, first):
            first += np.uintp(1)
        if first == last:
            continue
        for i in range(first, last):
            if _is_real(batch, i):
                counts[block, 0] += 1
                for c in range(x.shape[1]):
                    partial[block, 0, c] += x[i, c] - x[first, c]
        for c in range(x.shape[1]):
            partial[block, 0, c] = partial[block, 0, c] / counts[block, 0] + x[first, c]
        for i in range(first, last):
            prefetch_span(x, (np.intp(i) + _BLOCK) * x.shape[1], x.shape[1])  # or memory would idle in this pass
            if _is_real(batch, i):
                for c in range(x.shape[1]):
                    deviation = x[i, c] - partial[block, 0, c]
                    partial[block, 1, c] += deviation * deviation


@cpu_kernel
def _normalize(
    start: int,
    stop: int,
    x: np.ndarray,
    residual: np.ndarray,
    batch: np.ndarray,
    statistics: np.ndarray,
    relu: bool,
    y: np.ndarray,
) -> None:
    zero = x.dtype.type(0)
    for i in range(np.uintp(start), np.uintp(stop)):
        real = _is_real(batch, i)
        for c in range(x.shape[1]):
            value = (x[i, c] - statistics[MEAN, c]) * statistics[GAIN, c] + statistics[SHIFT, c]
            value = value if real else zero
            if len(residual):
                value += residual[i, c]
            y[i, c] = zero if relu & (value < 0) else value


@cpu_inline
def _passed(gradient: float, centered: float, statistics: np.ndarray, c: int, masking: bool) -> float:
    """With `masking`, what a ReLU right after the norm lets through."""
    stopped = masking & (centered * statistics[GAIN, c] + statistics[SHIFT, c] <= 0)
    return statistics.dtype.type(0) if stopped else gradient


@cpu_kernel
def _gradient_sums(
    start: int,
    stop: int,
    g: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    batch: np.ndarray,
    statistics: np.ndarray,
    masking: bool,
    passed: np.ndarray,
    partial: np.ndarray,
) -> None:
    # Given `y`, fills `passed` with what its ReLU lets through. Otherwise that is `g` itself, and is only read.
    zero = x.dtype.type(0)
    for block in range(np.uintp(start), np.uintp(stop)):
        for i in range(np.uintp(block * _BLOCK), np.uintp(min(int(block + 1) * _BLOCK, len(x)))):
            if len(y):
                for c in range(x.shape[1]):
                    gradient = g[i, c]
                    passed[i, c] = zero if y[i, c] <= 0 else gradient
            if _is_real(batch, i):
                for c in range(x.shape[1]):
                    centered = x[i, c] - statistics[MEAN, c]
                    gradient = _passed(passed[i, c], centered, statistics, c, masking)
                    partial[block, 0, c] += gradient * centered * statistics[INVERSE, c]
                    partial[block, 1, c] += gradient


@cpu_kernel
def _input_gradient(
    start: int,
    stop: int,
    g: np.ndarray,
    x: np.ndarray,
    batch: np.ndarray,
    statistics: np.ndarray,
    masking: bool,
    means: np.ndarray,
    dx: np.ndarray,
) -> None:
    zero = x.dtype.type(0)
    for i in range(np.uintp(start), np.uintp(stop)):
        real = _is_real(batch, i)
        for c in range(x.shape[1]):
            centered = x[i, c] - statistics[MEAN, c]
            gradient = _passed(g[i, c], centered, statistics, c, masking)
            value = statistics[GAIN, c] * (gradient - means[1, c] - means[0, c] * centered * statistics[INVERSE, c])
            dx[i, c] = value if real else zero
