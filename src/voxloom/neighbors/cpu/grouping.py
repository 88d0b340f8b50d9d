"""Gathering points from channels-first features, and its gradient.

A task takes four channels of an item. It lays them side by side, so that an edge touches one cache line.
"""

from typing import Any

import numpy as np

from voxloom.runtime.buffers import empty_rows
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import parallel

_LANES = 4


def gather_points(x: np.ndarray, indices: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray]:
    return (_by_channels(_gather, x, indices, weights, indices.shape[1]),)


def scatter_points(
    g: np.ndarray, indices: np.ndarray, weights: np.ndarray | None, source: np.ndarray
) -> tuple[np.ndarray]:
    return (_by_channels(_scatter, g, indices, weights, source.shape[2]),)


def _by_channels(kernel: Any, x: np.ndarray, indices: np.ndarray, weights: np.ndarray | None, size: int) -> np.ndarray:
    (items, channels, _), edges = x.shape, indices.shape[1] * indices.shape[2]
    y = empty_rows(items * channels, size, x.dtype).reshape(items, channels, size)
    weights = np.empty((0, 0, 0), x.dtype) if weights is None else weights.reshape(indices.shape)
    parallel(kernel, items * -(-channels // _LANES), x, indices, weights, y, grain=1 + 10_000 // (edges + 1))
    return y


@cpu_inline
def _task(task: int, channels: int) -> tuple[int, ...]:
    """An item and four of its channels. Past the last channel, that one comes again."""
    item, block = divmod(task, (channels + _LANES - 1) // _LANES)
    first, last = block * _LANES, channels - 1
    return item, first, min(first + 1, last), min(first + 2, last), min(first + 3, last)


@cpu_inline
def _edge(indices: np.ndarray, weights: np.ndarray, b: int, n: int, j: int) -> tuple[np.uintp, float]:
    return np.uintp(indices[b, n, j]), weights[b, n, j] if len(weights) else weights.dtype.type(1)


@cpu_kernel
def _gather(start: int, stop: int, x: np.ndarray, indices: np.ndarray, weights: np.ndarray, y: np.ndarray) -> None:
    for task in range(start, stop):
        (b, c0, c1, c2, c3), rows = _task(task, x.shape[1]), np.empty((x.shape[2], _LANES), x.dtype)
        for m in range(x.shape[2]):
            rows[m, 0], rows[m, 1], rows[m, 2], rows[m, 3] = x[b, c0, m], x[b, c1, m], x[b, c2, m], x[b, c3, m]
        for n in range(indices.shape[1]):
            at, w = _edge(indices, weights, b, n, 0)
            s0, s1, s2, s3 = w * rows[at, 0], w * rows[at, 1], w * rows[at, 2], w * rows[at, 3]
            for j in range(1, indices.shape[2]):
                at, w = _edge(indices, weights, b, n, j)
                s0, s1, s2, s3 = s0 + w * rows[at, 0], s1 + w * rows[at, 1], s2 + w * rows[at, 2], s3 + w * rows[at, 3]
            y[b, c0, n], y[b, c1, n], y[b, c2, n], y[b, c3, n] = s0, s1, s2, s3


@cpu_kernel
def _scatter(start: int, stop: int, g: np.ndarray, indices: np.ndarray, weights: np.ndarray, dx: np.ndarray) -> None:
    for task in range(start, stop):
        b, c0, c1, c2, c3 = _task(task, g.shape[1])
        sums = np.zeros((dx.shape[2], _LANES), g.dtype)
        for n in range(indices.shape[1]):
            values = g[b, c0, n], g[b, c1, n], g[b, c2, n], g[b, c3, n]
            for j in range(indices.shape[2]):
                at, w = _edge(indices, weights, b, n, j)
                for lane in range(_LANES):
                    sums[at, lane] += w * values[lane]
        for m in range(dx.shape[2]):
            dx[b, c0, m], dx[b, c1, m], dx[b, c2, m], dx[b, c3, m] = sums[m, 0], sums[m, 1], sums[m, 2], sums[m, 3]
