"""What the host reads of the points: sums over matched pairs, a few side by side, and even samples.

Each cost and weight has a kernel of its own.
"""

from collections.abc import Callable
from functools import cache
from operator import methodcaller
from typing import Any

import numpy as np

from voxloom.registration.costs import COLORED, GICP, POINT_TO_POINT, SLOTS, SYMMETRIC, compiled, plus, rotated
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.runtime.tracing import FLOAT64, INT64, Memory, Value, maximum, minimum, traced, vector, where

# These two fix the order of summation.
_LANES = 4
_BLOCK = 4096  # rows per partial sum

_FUNCTIONS = {name: methodcaller("call", name) for name in ("sqrt", "exp", "log")}
_pair_sums = compiled(lambda function: function, max=maximum, **_FUNCTIONS)["pair_sums"]


def sum_pairs(
    source: np.ndarray,
    target: np.ndarray,
    matches: np.ndarray,
    *surfaces: np.ndarray | None,
    method: int,
    kind: int,
    pose: tuple[float, ...],
    pivot: tuple[float, ...],
    settings: tuple[float, ...],
    stride: int,
) -> tuple[np.ndarray]:
    rows = len(source)
    partial, values = np.zeros((-(-rows // _BLOCK), SLOTS + 2, _LANES)), np.full(SLOTS + 2 * -(-rows // stride), -1.0)
    if len(target):
        arrays = [np.ascontiguousarray(source if a is None else a) for a in (source, target, matches, *surfaces)]
        options = pose, pivot, settings, rows, stride
        parallel(_kernel(method, kind), len(partial), tuple(arrays), *options, partial, values, grain=2)
    partial[:, :SLOTS].sum((0, 2), out=values[:SLOTS])
    return (values,)


def _columns(array: Memory, rows: list[Value], width: int = 3) -> list[Value]:
    return [vector([(array + row * width)[column] for row in rows]).to(FLOAT64) for column in range(width)]


@traced
def _add_pairs(
    method: int,
    kind: int,
    arrays: tuple[Memory, ...],
    pose: tuple[Value, ...],
    pivot: tuple[Value, ...],
    settings: tuple[Value, ...],
    first: Value,
    rows: Value,
    partial: Memory,
    block: Value,
) -> None:
    # partial (blocks, SLOTS + 2, _LANES) gathers the sums, and then holds the two errors of the latest pairs.
    source, target, matches, source_normals, target_normals, source_colors, target_colors = arrays
    i = [minimum(first + lane, rows - 1) for lane in range(_LANES)]
    j = [matches[row].to(INT64) for row in i]
    live, j = (vector(j) >= 0) & (first.counting(_LANES) < rows), [maximum(row, 0) for row in j]
    rotation = pose[:3], pose[4:7], pose[8:11]
    p = plus(rotated(rotation, _columns(source, i)), 1.0, pose[3::4])
    n = None if method == POINT_TO_POINT else _columns(target_normals, j)
    m = rotated(rotation, _columns(source_normals, i)) if method in (SYMMETRIC, GICP) else None
    h = _columns(target_colors, j, 4) if method == COLORED else None
    contrast = h and h[3] - _columns(source_colors, i, 4)[3]
    a, d = plus(p, -1.0, pivot), plus(p, -1.0, _columns(target, j))
    sums, *errors = _pair_sums(method, kind, settings, a, d, n or (0.0, 0.0, 0.0), m, h, contrast)
    partial += block * ((SLOTS + 2) * _LANES)
    for slot, share in enumerate(sums):
        if share != 0:
            partial[slot * _LANES] = partial.run(slot * _LANES, _LANES) + where(live, share, 0.0)
    for slot, error in enumerate(errors, SLOTS):
        partial[slot * _LANES] = where(live, error, -1.0)


@cache
def _kernel(method: int, kind: int) -> Callable[..., None]:
    def _sum_pairs(
        start: int,
        stop: int,
        arrays: tuple[np.ndarray, ...],
        pose: Any,
        pivot: Any,
        settings: Any,
        rows: int,
        stride: int,
        partial: np.ndarray,
        values: np.ndarray,
    ) -> None:
        sample, end = (start * _BLOCK + stride - 1) // stride, stop * _BLOCK if stop * _BLOCK < rows else rows
        for first in range(start * _BLOCK, end, _LANES):
            block = first // _BLOCK
            _add_pairs(method, kind, arrays, pose, pivot, settings, first, rows, partial, block)
            while sample * stride < first + _LANES and sample * stride < rows:
                values[SLOTS + 2 * sample] = partial[block, SLOTS, sample * stride - first]
                values[SLOTS + 2 * sample + 1] = partial[block, SLOTS + 1, sample * stride - first]
                sample += 1

    return cpu_kernel(_sum_pairs)


def survey_points(points: np.ndarray, *, stride: int) -> tuple[np.ndarray]:
    bits = points.ravel().view(f"i{points.itemsize}")
    largest = np.array([_largest_size(bits, bits.dtype.type(2 ** (8 * bits.itemsize - 1) - 1))], bits.dtype)
    return (np.concatenate([points[::stride].ravel(), largest.view(points.dtype)], dtype=np.float64),)


@cpu_kernel
def _largest_size(bits: np.ndarray, unsigned: int) -> int:
    # Without their signs, floats order as their bits do, and NaN comes last.
    integer = bits.dtype.type
    largest = integer(0)
    for i in range(len(bits)):
        size = integer(bits[i] & unsigned)
        largest = size if size > largest else largest
    return largest


def sample_pairs(matches: np.ndarray, *surfaces: np.ndarray | None, stride: int) -> tuple[np.ndarray]:
    paired = matches[::stride]
    parts = [paired[None]]
    for ours, theirs in zip(surfaces[::2], surfaces[1::2]):
        if ours is not None and theirs is not None:
            parts += ours[::stride].T, theirs.take(paired, 0).T
    return (np.concatenate(parts, dtype=np.float64),)
