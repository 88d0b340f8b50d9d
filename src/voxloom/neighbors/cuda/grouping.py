"""Gathering points from channels-first features, and its gradient. Both work on a copy with a row for each point."""

from functools import cache

import torch
import triton.language as tl

from voxloom.primitives.cuda.adjacency import transpose_csr
from voxloom.primitives.cuda.conv import aligned
from voxloom.primitives.cuda.reduce import SUM, reduce_lists
from voxloom.primitives.cuda.tiles import sum_type
from voxloom.runtime.launch import Launcher, cdiv, cuda_kernel, next_power_of_2

_TILE = 4096  # values that a program moves
_BLOCK = tl.constexpr(1024)


def gather_points(x: torch.Tensor, indices: torch.Tensor, weights: torch.Tensor | None) -> tuple[torch.Tensor]:
    return (_transposed(_transposed(x), indices, weights),)


def scatter_points(
    g: torch.Tensor, indices: torch.Tensor, weights: torch.Tensor | None, source: torch.Tensor
) -> tuple[torch.Tensor]:
    # Sorting the edges by their source, where atomics would be quicker, gives the same bits on every run.
    (items, points, k), channels, size = indices.shape, g.shape[1], source.shape[2]
    rows, columns = _transposed(g).view(items * points, channels), indices.new_empty(items * points, k)
    _flatten(cdiv(items * points * k, _BLOCK.value), indices, columns, items * points * k, points * k, size)
    splits, targets, edge_ids = transpose_csr(columns, None, g.new_empty(items * size, 0))
    dx = reduce_lists(SUM, rows, splits, targets, weights=weights, edge_ids=edge_ids)
    return (dx.view(items, size, channels).mT,)


def _transposed(
    x: torch.Tensor, indices: torch.Tensor | None = None, weights: torch.Tensor | None = None
) -> torch.Tensor:
    """(B, C, N) from (B, M, C): the rows themselves, or the weighted sums of those at (B, N, k) indices."""
    items, rows, channels = x.shape
    size, k = (rows, 1) if indices is None else indices.shape[1:]
    lanes = min(next_power_of_2(channels), 64)
    if indices is None:  # the rows are then the features' channels, which may be few
        lanes = 256 if size < 32 else 64
    y, points = x.new_empty(items, channels, size), min(_TILE // lanes, 256)
    launch = _variant(points, lanes, x.dtype, 1 if channels % 4 else 4, 1 if size % 4 else 4)
    launch(items * cdiv(size, points) * cdiv(channels, lanes), x, weights, indices, y, rows, size, channels, k)
    return y


@cache
def _variant(points: int, lanes: int, dtype: torch.dtype, read: int, write: int) -> Launcher:
    return _gather.variant(POINTS=points, LANES=lanes, TOTAL=sum_type(dtype), READ=read, WRITE=write)


@cuda_kernel
def _flatten(indices: tl.tensor, rows: tl.tensor, total: tl.int32, each: tl.int32, size: tl.int32) -> None:
    at = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    tl.store(rows + at, tl.load(indices + at, at < total) + at // each * size, at < total)


@cuda_kernel
def _gather(
    x: tl.tensor,
    weights: tl.tensor,
    indices: tl.tensor,
    y: tl.tensor,
    rows: tl.int32,
    size: tl.int32,
    channels: tl.int32,
    k: tl.int32,
    POINTS: tl.constexpr,
    LANES: tl.constexpr,
    TOTAL: tl.constexpr,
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
    if indices is None:
        total = tl.load(x + (item * size + n) * channels + c, live)
    else:
        total = tl.zeros((POINTS, LANES), TOTAL)
        for j in range(k):
            edge = (item * size + n) * k + j
            value = tl.load(x + (item * rows + tl.load(indices + edge, n < size, 0)) * channels + c, live, 0).to(TOTAL)
            total += value if weights is None else value * tl.load(weights + edge, n < size, 0)
    tl.store(y + (item * channels + c) * size + n, total, live)
