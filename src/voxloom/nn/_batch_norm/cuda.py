"""Batch norm over a batch's own statistics, with its residual and ReLU, in two passes each way.

The first pass leaves a partial sum per segment of rows, a small kernel adds those up in order, and the second pass
writes the result. `statistics` is (4, C): mean, 1 / deviation, gain and shift; y = (x - mean) · gain + shift.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from voxloom.primitives.cuda.conv import aligned
from voxloom.runtime.launch import Launcher, cdiv, cuda_kernel, next_power_of_2

_TILE = 2048
_SEGMENTS = tl.constexpr(512)
_COLUMNS = tl.constexpr(8)  # channels whose partial sums one program adds up


def forward(
    x: torch.Tensor, residual: torch.Tensor | None, norm: torch.nn.BatchNorm1d, relu: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return y and the statistics, and update the layer's running ones."""
    (rows, channels), dtype = x.shape, torch.promote_types(x.dtype, torch.float32)
    kernels, tiles, length, segments = _partition(rows, channels)
    partial, statistics = x.new_empty((segments[0], 2, channels), dtype=dtype), x.new_empty((4, channels), dtype=dtype)
    kernels.moments(segments, x, partial, rows, channels, length)
    state = norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.num_batches_tracked
    grid = cdiv(channels, _COLUMNS.value)
    _merge_moments(grid, partial, statistics, *state, rows, channels, length, norm.eps, norm.momentum)
    y = torch.empty_like(x)
    kernels.normalise(tiles, x, residual, statistics, y, rows, channels, int(relu))
    return y, statistics


def backward(
    g: torch.Tensor, x: torch.Tensor, y: torch.Tensor | None, statistics: torch.Tensor, relu: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the gradients of x, residual, weight and bias. `y` is needed if there was a residual and a ReLU."""
    rows, channels = x.shape
    kernels, tiles, length, segments = _partition(rows, channels)
    partial = statistics.new_empty((segments[0], 2, channels))
    dw, db = statistics.new_empty(channels), statistics.new_empty(channels)
    passed, gate = (None, int(relu)) if y is None else (torch.empty_like(g), 0)
    kernels.gradient_sums(segments, g, x, y, statistics, passed, partial, rows, channels, length, gate)
    _merge_sums(cdiv(channels, _COLUMNS.value), partial, dw, db, segments[0], channels)
    g, dx = g if passed is None else passed, torch.empty_like(x)
    kernels.input_gradient(tiles, g, x, statistics, dw, db, dx, rows, channels, gate)
    return dx, g, dw, db


class _Kernels(NamedTuple):
    """The variants for one channel count, whose tiles are `height` rows tall and `panels` to a row."""

    height: int
    panels: int
    moments: Launcher
    normalise: Launcher
    gradient_sums: Launcher
    input_gradient: Launcher


def _partition(rows: int, channels: int) -> tuple[_Kernels, tuple[int, int], int, tuple[int, int]]:
    """The kernels, a grid of tiles, the length of a segment, and a grid of segments."""
    kernels = _kernels(channels)
    height, panels = kernels[:2]
    length = cdiv(rows, _SEGMENTS.value * height) * height
    return kernels, (cdiv(rows, height), panels), length, (cdiv(rows, length), panels)


@cache
def _kernels(channels: int) -> _Kernels:
    width = min(max(next_power_of_2(channels), 32), 128)
    constants = {"M": _TILE // width, "N": width, "ALIGN": math.gcd(channels, 8)}
    variants = (kernel.variant(**constants) for kernel in (_moments, _normalise, _gradient_sums, _input_gradient))
    return _Kernels(_TILE // width, cdiv(channels, width), *variants)


@triton.jit
def _tile(
    first: tl.tensor, rows: tl.tensor, channels: tl.tensor, c: tl.tensor, M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    # The offsets and the mask of M rows from `first` on.
    i = first + tl.arange(0, M)
    return i[:, None] * channels + c[None, :], (i < rows)[:, None] & (c < channels)[None, :]


@triton.jit
def _row(statistics: tl.tensor, row: tl.constexpr, channels: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.load(statistics + channels * row + c, c < channels, 0.0)[None, :]


@cuda_kernel
def _moments(
    x: tl.tensor,
    partial: tl.tensor,
    rows: tl.int64,
    channels: tl.int64,
    length: tl.int64,
    M: tl.constexpr,
    N: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    # A segment's mean and sum of squared deviations. Sums are taken about its first tile's mean, lest they cancel.
    SUM: tl.constexpr = partial.dtype.element_ty
    channels, c = aligned(channels, ALIGN), tl.program_id(1) * N + tl.arange(0, N)
    start = tl.program_id(0) * length
    count = tl.minimum(length, rows - start)
    at, mask = _tile(start, rows, channels, c, M)
    pivot = tl.sum(tl.load(x + at, mask, 0.0).to(SUM), 0) / tl.minimum(count, M).to(SUM)
    sums, squares = tl.zeros((M, N), SUM), tl.zeros((M, N), SUM)
    for first in tl.range(start, start + count, M, num_stages=3):
        at, mask = _tile(first, rows, channels, c, M)
        deviation = tl.where(mask, tl.load(x + at, mask, 0.0).to(SUM) - pivot[None, :], 0.0)
        sums += deviation
        squares += deviation * deviation
    total, out = tl.sum(sums, 0), partial + tl.program_id(0) * 2 * channels + c
    tl.store(out, pivot + total / count.to(SUM), c < channels)
    tl.store(out + channels, tl.sum(squares, 0) - total * total / count.to(SUM), c < channels)


@cuda_kernel
def _merge_moments(
    partial: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batches: tl.tensor,
    rows: tl.int64,
    channels: tl.int64,
    length: tl.int64,
    eps: tl.float64,
    momentum: tl.float64,
) -> None:
    SUM: tl.constexpr = partial.dtype.element_ty
    c, segment = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS), tl.arange(0, _SEGMENTS)[:, None]
    counts, inside, n = tl.minimum(tl.maximum(rows - segment * length, 0), length).to(SUM), c < channels, rows.to(SUM)
    at, mask = partial + segment * 2 * channels + c[None, :], (counts > 0) & inside[None, :]
    means = tl.load(at, mask, 0.0)
    mean = tl.sum(means * counts, 0) / n
    apart = means - mean[None, :]
    squares = tl.sum(tl.load(at + channels, mask, 0.0) + counts * apart * apart, 0)
    inverse = 1 / tl.sqrt(squares / n + tl.full((), eps, SUM))
    gain = inverse * tl.load(weight + c, inside, 0.0).to(SUM)
    tl.store(statistics + c, mean, inside)
    tl.store(statistics + channels + c, inverse, inside)
    tl.store(statistics + 2 * channels + c, gain, inside)
    tl.store(statistics + 3 * channels + c, tl.load(bias + c, inside, 0.0).to(SUM), inside)
    rate = tl.full((), momentum, SUM)
    tl.store(running_mean + c, (1 - rate) * tl.load(running_mean + c, inside).to(SUM) + rate * mean, inside)
    tl.store(running_var + c, (1 - rate) * tl.load(running_var + c, inside).to(SUM) + rate * squares / (n - 1), inside)
    if tl.program_id(0) == 0:
        tl.atomic_add(batches, 1, sem="relaxed")


@cuda_kernel
def _normalise(
    x: tl.tensor,
    residual: tl.tensor,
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
    at, mask = _tile(tl.program_id(0) * M, rows, channels, c, M)
    centred = tl.load(x + at, mask, 0.0).to(SUM) - _row(statistics, 0, channels, c)
    values = centred * _row(statistics, 2, channels, c) + _row(statistics, 3, channels, c)
    if residual is not None:
        values += tl.load(residual + at, mask, 0.0).to(SUM)
    tl.store(y + at, tl.where((values < 0) & (relu != 0), 0.0, values), mask)


@cuda_kernel
def _gradient_sums(
    g: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    statistics: tl.tensor,
    passed: tl.tensor,
    partial: tl.tensor,
    rows: tl.int64,
    channels: tl.int64,
    length: tl.int64,
    gate: tl.int32,
    M: tl.constexpr,
    N: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    # A segment's Σ g · (x - mean) / deviation and Σ g, over what the ReLU let through. Given y, that is read from it
    # and the gated g is kept in `passed`; with `gate`, it is worked out again from x, which saves a read.
    SUM: tl.constexpr = statistics.dtype.element_ty
    channels, c = aligned(channels, ALIGN), tl.program_id(1) * N + tl.arange(0, N)
    mean, gain = _row(statistics, 0, channels, c), _row(statistics, 2, channels, c)
    shift, start = _row(statistics, 3, channels, c), tl.program_id(0) * length
    products, sums = tl.zeros((M, N), SUM), tl.zeros((M, N), SUM)
    for first in tl.range(start, tl.minimum(start + length, rows), M, num_stages=2):
        at, mask = _tile(first, rows, channels, c, M)
        centred, values = tl.load(x + at, mask, 0.0).to(SUM) - mean, tl.load(g + at, mask, 0.0).to(SUM)
        if y is not None:
            values = tl.where(tl.load(y + at, mask, 0.0) <= 0, 0.0, values)
            tl.store(passed + at, values, mask)
        else:
            values = tl.where((centred * gain + shift <= 0) & (gate != 0), 0.0, values)
        products += values * centred
        sums += values
    out = partial + tl.program_id(0) * 2 * channels + c
    tl.store(out, tl.sum(products, 0) * tl.load(statistics + channels + c, c < channels), c < channels)
    tl.store(out + channels, tl.sum(sums, 0), c < channels)


@cuda_kernel
def _merge_sums(partial: tl.tensor, dw: tl.tensor, db: tl.tensor, segments: tl.int32, channels: tl.int64) -> None:
    c, segment = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS), tl.arange(0, _SEGMENTS)[:, None]
    at, mask = partial + segment * 2 * channels + c[None, :], (segment < segments) & (c < channels)[None, :]
    tl.store(dw + c, tl.sum(tl.load(at, mask, 0.0), 0), c < channels)
    tl.store(db + c, tl.sum(tl.load(at + channels, mask, 0.0), 0), c < channels)


@cuda_kernel
def _input_gradient(
    g: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    dw: tl.tensor,
    db: tl.tensor,
    dx: tl.tensor,
    rows: tl.int64,
    channels: tl.int64,
    gate: tl.int32,
    M: tl.constexpr,
    N: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    # dx = gain · (g - (db + dw · (x - mean) / deviation) / rows)
    SUM: tl.constexpr = statistics.dtype.element_ty
    channels, c = aligned(channels, ALIGN), tl.program_id(1) * N + tl.arange(0, N)
    at, mask = _tile(tl.program_id(0) * M, rows, channels, c, M)
    centred, gain = (
        tl.load(x + at, mask, 0.0).to(SUM) - _row(statistics, 0, channels, c),
        _row(statistics, 2, channels, c),
    )
    stopped = (centred * gain + _row(statistics, 3, channels, c) <= 0) & (gate != 0)
    share = 1 / rows.to(SUM)
    slope, level = _row(dw, 0, channels, c) * _row(statistics, 1, channels, c) * share, _row(db, 0, channels, c) * share
    tl.store(
        dx + at, gain * (tl.where(stopped, 0.0, tl.load(g + at, mask, 0.0).to(SUM)) - level - slope * centred), mask
    )
