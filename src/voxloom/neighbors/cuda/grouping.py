"""Gathering rows of features into a channels-first result."""

from functools import cache

import torch
import triton.language as tl

from voxloom.primitives.cuda.conv import aligned
from voxloom.primitives.cuda.tiles import sum_type
from voxloom.runtime.launch import Launcher, cdiv, cuda_kernel, next_power_of_2

_TILE = 4096  # values that a program moves


def item_rows(indices: torch.Tensor, *, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    rows, (items, points, k) = torch.empty_like(indices, dtype=torch.int32), indices.shape
    outside = rows.new_zeros(1)
    _offset(cdiv(items * points * k, 1024), indices, rows, outside, items * points * k, points * k, size, BLOCK=1024)
    return rows, outside


def gather_transposed(
    x: torch.Tensor, weights: torch.Tensor | None, columns: torch.Tensor | None
) -> tuple[torch.Tensor]:
    (items, size, k), channels = (*x.shape[:2], 1) if columns is None else columns.shape, x.shape[-1]
    lanes = min(next_power_of_2(channels), 64)
    if columns is None:  # the points are then a gradient's channels, which may be few
        lanes = 256 if size < 32 else 64
    y, points = x.new_empty(items, channels, size), min(_TILE // lanes, 256)
    launch = _variant(points, lanes, x.dtype, 1 if channels % 4 else 4, 1 if size % 4 else 4)
    launch(items * cdiv(size, points) * cdiv(channels, lanes), x, weights, columns, y, size, channels, k)
    return (y,)


@cache
def _variant(points: int, lanes: int, dtype: torch.dtype, read: int, write: int) -> Launcher:
    return _gather.variant(POINTS=points, LANES=lanes, SUM=sum_type(dtype), READ=read, WRITE=write)


@cuda_kernel
def _offset(
    indices: tl.tensor,
    rows: tl.tensor,
    outside: tl.tensor,
    total: tl.int32,
    each: tl.int32,
    size: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(indices + at, at < total, 0)
    tl.store(outside + at * 0, 1, (at < total) & ((index < 0) | (index >= size)))
    tl.store(rows + at, index + at // each * size, at < total)


@cuda_kernel
def _gather(
    x: tl.tensor,
    weights: tl.tensor,
    columns: tl.tensor,
    y: tl.tensor,
    size: tl.int32,
    channels: tl.int32,
    k: tl.int32,
    POINTS: tl.constexpr,
    LANES: tl.constexpr,
    SUM: tl.constexpr,
    READ: tl.constexpr,
    WRITE: tl.constexpr,
) -> None:
    # A program owns a tile of points by channels of one item. It reads along the channels, and writes along the points.
    # READ and WRITE are how many values may move as one vector.
    size, channels = aligned(size, WRITE), aligned(channels, READ)
    blocks, runs = tl.cdiv(channels, LANES), tl.cdiv(size, POINTS)
    c = tl.program_id(0) % blocks * LANES + tl.arange(0, LANES)[None, :]
    n = tl.program_id(0) // blocks % runs * POINTS + tl.arange(0, POINTS)[:, None]
    item, live = (tl.program_id(0) // blocks // runs).to(tl.int64), (n < size) & (c < channels)
    if columns is None:
        total = tl.load(x + (item * size + n) * channels + c, live)
    else:
        total = tl.zeros((POINTS, LANES), SUM)
        for j in range(k):
            edge = (item * size + n) * k + j
            value = tl.load(x + tl.load(columns + edge, n < size, 0).to(tl.int64) * channels + c, live, 0).to(SUM)
            total += value if weights is None else value * tl.load(weights + edge, n < size, 0)
    tl.store(y + (item * channels + c) * size + n, total, live)
