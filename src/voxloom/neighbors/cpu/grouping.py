"""Gathering rows of features into a channels-first result."""

import numpy as np

from voxloom.primitives.cpu.adjacency import NO_INDICES
from voxloom.runtime.buffers import empty_rows
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel

_TILE = 64  # points and channels, whose rows of both arrays stay in the cache


def item_rows(indices: np.ndarray, *, size: int) -> tuple[np.ndarray, np.ndarray]:
    outside = indices.size and (indices.min() < 0 or indices.max() >= size)
    firsts = np.arange(len(indices), dtype=np.int32)[:, None, None] * size
    return indices.astype(np.int32, copy=False) + firsts, np.array([outside], np.int32)


def gather_transposed(x: np.ndarray, weights: np.ndarray | None, columns: np.ndarray | None) -> tuple[np.ndarray]:
    (items, size, k), channels = (*x.shape[:2], 1) if columns is None else columns.shape, x.shape[-1]
    y = empty_rows(items * channels, size, x.dtype)
    flat = x.ravel(), x.ravel()[:0] if weights is None else weights, NO_INDICES if columns is None else columns.ravel()
    tiles = items * -(-size // _TILE) * -(-channels // _TILE)
    parallel(_gather, tiles, *flat, k, channels, y, grain=1 + 1000 // (k * min(channels, _TILE) + 1))
    return (y.reshape(items, channels, size),)


@cpu_kernel
def _gather(
    start: int, stop: int, x: np.ndarray, weights: np.ndarray, columns: np.ndarray, k: int, channels: int, y: np.ndarray
) -> None:
    size, sums = y.shape[1], np.empty((_TILE, _TILE + 8), x.dtype)
    for tile in range(start, stop):
        rest, block = divmod(tile, (channels + _TILE - 1) // _TILE)
        item, run = divmod(rest, (size + _TILE - 1) // _TILE)
        points, lanes = min(size - run * _TILE, _TILE), np.uintp(min(channels - block * _TILE, _TILE))
        for n in range(points):
            first = (item * size + run * _TILE + n) * k
            for edge in range(first, first + k):
                at = np.uintp((columns[edge] if len(columns) else edge) * channels + block * _TILE)
                weight = weights[edge] if len(weights) else x.dtype.type(1)
                for c in range(lanes):
                    sums[n, c] = weight * x[at + c] + (sums[n, c] if edge > first else x.dtype.type(-0.0))
        for c in range(lanes):
            row, column = np.uintp(item * channels + block * _TILE) + c, np.uintp(run * _TILE)
            for point in range(np.uintp(points)):
                y[row, column + point] = sums[point, c]
