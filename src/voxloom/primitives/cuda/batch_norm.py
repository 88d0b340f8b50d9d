"""Batch norm over a batch's own statistics, with its residual and ReLU, in two passes each way.

The first pass leaves a partial sum per segment of rows, a small kernel adds those up in order, and the second pass
writes the result.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from voxloom.primitives.batch_norm import COUNT, GAIN, INVERSE, MEAN, SHIFT, VARIANCE
from voxloom.primitives.cuda.conv import aligned
from voxloom.runtime.launch import Launcher, cdiv, cuda_kernel, next_power_of_2

_MEAN, _INVERSE, _GAIN, _SHIFT, _VARIANCE, _COUNT = map(tl.constexpr, (MEAN, INVERSE, GAIN, SHIFT, VARIANCE, COUNT))
_TILE = 2048
_SEGMENTS = tl.constexpr(512)
_COLUMNS = tl.constexpr(8)  # channels whose partial sums one program adds up


def batch_norm(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    residual: torch.Tensor | None,
    batch: torch.Tensor | None,
    *running: torch.Tensor | None,
    eps: float,
    momentum: float,
    relu: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    (rows, channels), dtype = x.shape, torch.float64 if x.dtype is torch.float64 else torch.float32
    kernels, tiles, length, segments = _partition(rows, channels)
    partial, statistics = x.new_empty(segments[0], 3, channels, dtype=dtype), x.new_empty(6, channels, dtype=dtype)
    kernels.moments(segments, x, batch, partial, rows, channels, length)
    grid = cdiv(channels, _COLUMNS.value)
    kernels.merge_moments(grid, statistics, partial, weight, bias, *running, segments[0], channels, eps, momentum)
    y = torch.empty_like(x)
    kernels.normalize(tiles, x, residual, batch, statistics, y, rows, channels, int(relu))
    return y, statistics


def batch_norm_backward(
    g: torch.Tensor,
    x: torch.Tensor,
    y: torch.Tensor | None,
    statistics: torch.Tensor,
    batch: torch.Tensor | None,
    *,
    relu: bool,
) -> tuple[torch.Tensor, ...]:
    rows, channels = x.shape
    kernels, tiles, length, segments = _partition(rows, channels)
    partial = statistics.new_empty(segments[0], 2, channels)
    dw, db = statistics.new_empty(channels), statistics.new_empty(channels)
    passed, masking = (None, int(relu)) if y is None else (torch.empty_like(g), 0)
    kernels.gradient_sums(segments, g, x, y, batch, statistics, passed, partial, rows, channels, length, masking)
    kernels.merge_sums(cdiv(channels, _COLUMNS.value), dw, db, partial, segments[0], channels)
    g, dx = g if passed is None else passed, torch.empty_like(x)
    kernels.input_gradient(tiles, g, x, batch, statistics, dw, db, dx, rows, channels, masking)
    return dx, dw, db, db if passed is None else passed


class _Kernels(NamedTuple):
    """The variants for one channel count, whose tiles are `height` rows tall and `panels` to a row."""

    height: int
    panels: int
    moments: Launcher
    normalize: Launcher
    gradient_sums: Launcher
    input_gradient: Launcher
    merge_moments: Launcher
    merge_sums: Launcher


def _partition(rows: int, channels: int) -> tuple[_Kernels, tuple[int, int], int, tuple[int, int]]:
    """The kernels, a grid of tiles, the length of a segment, and a grid of segments."""
    kernels = _kernels(channels)
    height, panels = kernels[:2]
    length = cdiv(rows or 1, _SEGMENTS.value * height) * height
    return kernels, (cdiv(rows, height), panels), length, (cdiv(rows, length), panels)


@cache
def _kernels(channels: int) -> _Kernels:
    width = min(max(next_power_of_2(channels), 32), 128)
    constants = {"M": _TILE // width, "N": width, "ALIGN": math.gcd(channels, 8)}
    variants = [kernel.variant(**constants) for kernel in (_moments, _normalize, _gradient_sums, _input_gradient)]
    variants += _merge_moments.variant(), _merge_sums.variant()
    return _Kernels(_TILE // width, cdiv(channels, width), *variants)


@triton.jit
def _tile(
    first: tl.tensor, rows: tl.tensor, batch: tl.tensor, channels: tl.tensor, c: tl.tensor, M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    # The offsets and the mask of M rows from `first` on, and a column that tells which of them are not padding.
    i = first + tl.arange(0, M)[:, None]
    real = i < rows if batch is None else tl.load(batch + i, i < rows, -1) >= 0
    return i * channels + c[None, :], (i < rows) & (c < channels)[None, :], real


@triton.jit
def _row(statistics: tl.tensor, row: tl.constexpr, channels: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.load(statistics + channels * row + c, c < channels, 0.0)[None, :]


@cuda_kernel
def _moments(
    x: tl.tensor,
    batch: tl.tensor,
    partial: tl.tensor,
    rows: tl.int64,
    channels: tl.int64,
    length: tl.int64,
    M: tl.constexpr,
    N: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    # A segment's mean, sum of squared deviations and count. Sums are taken about a mean of some rows, lest they cancel.
    SUM: tl.constexpr = partial.dtype.element_ty
    channels, c = aligned(channels, ALIGN), tl.program_id(1) * N + tl.arange(0, N)
    start = tl.program_id(0) * length
    stop = tl.minimum(start + length, rows)
    at, mask, real = _tile(start, rows, batch, channels, c, M)
    pivot = tl.sum(tl.where(real, tl.load(x + at, mask, 0.0).to(SUM), 0.0), 0) / tl.maximum(tl.sum(real.to(SUM)), 1.0)
    sums, squares, counts = tl.zeros((M, N), SUM), tl.zeros((M, N), SUM), tl.zeros((M, 1), SUM)
    for first in tl.range(start, stop, M, num_stages=3):
        at, mask, real = _tile(first, rows, batch, channels, c, M)
        deviation = tl.where(real, tl.load(x + at, mask, 0.0).to(SUM) - pivot[None, :], 0.0)
        sums += deviation
        squares += deviation * deviation
        counts += real.to(SUM)
    total, count, out = tl.sum(sums, 0), tl.sum(counts), partial + tl.program_id(0) * 3 * channels + c
    offset = total / tl.maximum(count, 1.0)
    tl.store(out, pivot + offset, c < channels)
    tl.store(out + channels, tl.maximum(tl.sum(squares, 0) - total * offset, 0.0, tl.PropagateNan.ALL), c < channels)
    tl.store(out + 2 * channels, count, c < channels)


@cuda_kernel
def _merge_moments(
    statistics: tl.tensor,
    partial: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batches: tl.tensor,
    segments: tl.int32,
    channels: tl.int64,
    eps: tl.float64,
    momentum: tl.float64,
) -> None:
    SUM: tl.constexpr = partial.dtype.element_ty
    c, segment = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS), tl.arange(0, _SEGMENTS)[:, None]
    inside = c < channels
    at, mask = partial + segment * 3 * channels + c[None, :], (segment < segments) & inside[None, :]
    means, counts = tl.load(at, mask, 0.0), tl.load(at + 2 * channels, mask, 0.0)
    count = tl.sum(counts, 0)
    mean = tl.sum(means * counts, 0) / tl.maximum(count, 1.0)
    apart = means - mean[None, :]
    squares = tl.sum(tl.load(at + channels, mask, 0.0) + counts * apart * apart, 0)
    inverse = 1 / tl.sqrt(squares / tl.maximum(count, 1.0) + tl.full((), eps, SUM))
    variance, out = squares / tl.maximum(count - 1, 1.0), statistics + c
    tl.store(out + _MEAN * channels, mean, inside)
    tl.store(out + _INVERSE * channels, inverse, inside)
    tl.store(out + _GAIN * channels, inverse * tl.load(weight + c, inside, 0.0).to(SUM), inside)
    tl.store(out + _SHIFT * channels, tl.load(bias + c, inside, 0.0).to(SUM), inside)
    tl.store(out + _VARIANCE * channels, variance, inside)
    tl.store(out + _COUNT * channels, count, inside)
    if running_mean is not None:
        rate, due = tl.full((), momentum, SUM), count > 1
        tl.store(running_mean + c, (1 - rate) * tl.load(running_mean + c, due).to(SUM) + rate * mean, due)
        tl.store(running_var + c, (1 - rate) * tl.load(running_var + c, due).to(SUM) + rate * variance, due)
        tl.atomic_add(batches + c * 0, 1, due & (c == 0), sem="relaxed")


@cuda_kernel
def _normalize(
    x: tl.tensor,
    residual: tl.tensor,
    batch: tl.tensor,
    statistics: tl.tensor,
    y: tl.tensor,
    rows: tl.int64,
    channels: tl.int64,
    relu: tl.int32,
    M: tl.constexpr,
    N: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    SUM: tl.constexpr = statistics.dtype.element_ty
    channels, c = aligned(channels, ALIGN), tl.program_id(1) * N + tl.arange(0, N)
    at, mask, real = _tile(tl.program_id(0) * M, rows, batch, channels, c, M)
    centered = tl.load(x + at, mask, 0.0).to(SUM) - _row(statistics, _MEAN, channels, c)
    values = tl.where(
        real, centered * _row(statistics, _GAIN, channels, c) + _row(statistics, _SHIFT, channels, c), 0.0
    )
    if residual is not None:
        values += tl.load(residual + at, mask, 0.0).to(SUM)
    tl.store(y + at, tl.where((values < 0) & (relu != 0), 0.0, values), mask)


@cuda_kernel
def _gradient_sums(
    g: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    batch: tl.tensor,
    statistics: tl.tensor,
    passed: tl.tensor,
    partial: tl.tensor,
    rows: tl.int64,
    channels: tl.int64,
    length: tl.int64,
    masking: tl.int32,
    M: tl.constexpr,
    N: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    # A segment's Σ g · (x - mean) / deviation and Σ g, over what the ReLU let through. Given y, that is read from it
    # and kept in `passed`; with `masking`, it is worked out again from x, which saves a read.
    SUM: tl.constexpr = statistics.dtype.element_ty
    channels, c = aligned(channels, ALIGN), tl.program_id(1) * N + tl.arange(0, N)
    mean, gain = _row(statistics, _MEAN, channels, c), _row(statistics, _GAIN, channels, c)
    shift, start = _row(statistics, _SHIFT, channels, c), tl.program_id(0) * length
    products, sums = tl.zeros((M, N), SUM), tl.zeros((M, N), SUM)
    for first in tl.range(start, tl.minimum(start + length, rows), M, num_stages=2):
        at, mask, real = _tile(first, rows, batch, channels, c, M)
        centered, values = tl.load(x + at, mask, 0.0).to(SUM) - mean, tl.load(g + at, mask, 0.0).to(SUM)
        if y is not None:
            values = tl.where(tl.load(y + at, mask, 0.0) <= 0, 0.0, values)
            tl.store(passed + at, values, mask)
        else:
            values = tl.where((centered * gain + shift <= 0) & (masking != 0), 0.0, values)
        products += tl.where(real, values * centered, 0.0)
        sums += tl.where(real, values, 0.0)
    out = partial + tl.program_id(0) * 2 * channels + c
    tl.store(out, tl.sum(products, 0) * tl.load(statistics + _INVERSE * channels + c, c < channels), c < channels)
    tl.store(out + channels, tl.sum(sums, 0), c < channels)


@cuda_kernel
def _merge_sums(dw: tl.tensor, db: tl.tensor, partial: tl.tensor, segments: tl.int32, channels: tl.int64) -> None:
    c, segment = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS), tl.arange(0, _SEGMENTS)[:, None]
    at, mask = partial + segment * 2 * channels + c[None, :], (segment < segments) & (c < channels)[None, :]
    tl.store(dw + c, tl.sum(tl.load(at, mask, 0.0), 0), c < channels)
    tl.store(db + c, tl.sum(tl.load(at + channels, mask, 0.0), 0), c < channels)


@cuda_kernel
def _input_gradient(
    g: tl.tensor,
    x: tl.tensor,
    batch: tl.tensor,
    statistics: tl.tensor,
    dw: tl.tensor,
    db: tl.tensor,
    dx: tl.tensor,
    rows: tl.int64,
    channels: tl.int64,
    masking: tl.int32,
    M: tl.constexpr,
    N: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    # dx = gain · (g - (db + dw · (x - mean) / deviation) / count)
    SUM: tl.constexpr = statistics.dtype.element_ty
    channels, c = aligned(channels, ALIGN), tl.program_id(1) * N + tl.arange(0, N)
    at, mask, real = _tile(tl.program_id(0) * M, rows, batch, channels, c, M)
    centered = tl.load(x + at, mask, 0.0).to(SUM) - _row(statistics, _MEAN, channels, c)
    gain, share = _row(statistics, _GAIN, channels, c), 1 / tl.maximum(_row(statistics, _COUNT, channels, c), 1.0)
    stopped = (centered * gain + _row(statistics, _SHIFT, channels, c) <= 0) & (masking != 0)
    slope = _row(dw, 0, channels, c) * _row(statistics, _INVERSE, channels, c) * share
    passed = tl.where(stopped, 0.0, tl.load(g + at, mask, 0.0).to(SUM))
    tl.store(dx + at, tl.where(real, gain * (passed - _row(db, 0, channels, c) * share - slope * centered), 0.0), mask)
