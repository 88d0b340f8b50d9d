"""Copying matrices into the layouts that the register tiles read. All indices are flat."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.runtime.tracing import VECTOR_BYTES, Memory, Value, loop, spans, traced, when, where

Pair = tuple[Value, Value]


@lru_cache(maxsize=256)
def storage_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """An array's axes from the slowest in memory, and each axis's step in a dense block that is stored so."""
    axes = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    steps = [math.prod(shape[faster] for faster in axes[axes.index(axis) + 1 :]) for axis in range(len(shape))]
    return tuple(axes), tuple(steps)


def pack_weights(weight: np.ndarray, groups: int, panels: int, width: int, mirror: bool) -> np.ndarray:
    """The weights as (tap, group, panel, input, panel's columns), padded with zeros. Read them `aligned`."""
    (taps, c_in, c_out), (axes, steps) = weight.shape, storage_order(weight.shape, weight.strides)
    stored = np.ascontiguousarray(weight.transpose(axes))  # a copy only if it has gaps
    packed = np.empty(taps * groups * panels * c_in * width + 16, weight.dtype)
    arguments = stored, weight.shape, steps, groups, panels, width, mirror, packed
    parallel(_pack_taps, taps, *arguments, grain=1 + 100_000 // (c_in * c_out))
    return packed


@cpu_kernel
def _pack_taps(
    start: int,
    stop: int,
    weight: np.ndarray,
    shape: tuple[int, int, int],
    steps: tuple[int, int, int],
    groups: int,
    panels: int,
    width: int,
    mirror: bool,
    packed: np.ndarray,
) -> None:
    (taps, c_in, c_out), (per_tap, down, across), packed = shape, steps, aligned(packed)
    per_group, to = c_out // groups, start * groups * panels * c_in * width
    for tap in range(start, stop):
        for group in range(groups):
            for first in range(0, per_group, width):
                if per_group - first < width:
                    for n in range(np.uintp(to), np.uintp(to + c_in * width)):
                        packed[n] = 0
                at = (taps - 1 - tap if mirror else tap) * per_tap + (group * per_group + first) * across
                _pack(weight, at, (down, across), (c_in, min(width, per_group - first)), packed, to, width)
                to += c_in * width


@cpu_kernel
def aligned(vector: np.ndarray) -> np.ndarray:
    """A vector from its first whole cache line on. Allocate 16 more elements to allow for it."""
    return vector[-np.intp(vector.ctypes.data) % 64 // vector.itemsize :]


def _copy(source: Memory, step: Value, rows: Value, columns: Value, out: Memory, pitch: Value) -> None:
    """out[r·pitch + c] = source[r·step + c]"""
    with loop(0, rows) as r:
        for c, lanes in spans(columns, out.lanes):
            (out + r * pitch)[c] = (source + r * step).run(c, lanes)


def _transpose(
    row: Callable[[Value], Memory], rows: Value, columns: Value, out: Memory, pitch: Value, *, by_rows: bool = True
) -> None:
    """out[c·pitch + r] = row(r)[c], going through the source row by row, or else through `out`.

    Loads put 16 bytes of each row in place, so that only shuffles within 16 bytes are left, which every CPU has.
    """
    lanes, side = out.lanes, out.lanes * 16 // VECTOR_BYTES
    zips = [
        [lane // side * side + half + lane % side // 2 + lane % 2 * lanes for lane in range(lanes)]
        for half in (0, side // 2)
    ]
    whole_rows, whole_columns = rows & -lanes, columns & -side
    down, across = loop(0, whole_rows, lanes), loop(0, whole_columns, side)
    with down if by_rows else across as outer, across if by_rows else down as inner:
        r, c = (outer, inner) if by_rows else (inner, outer)
        vectors = [row(r + lane).run(c, side) for lane in range(lanes)]
        while len(vectors) > side:
            pairs = [(vectors[i], vectors[i + side]) for i in range(len(vectors)) if not i & side]
            vectors = [a.shuffled(range(2 * a.lanes), b) for a, b in pairs]
        for _ in range(side.bit_length() - 1):
            vectors = [a.shuffled(picks, b) for a, b in zip(vectors, vectors[side // 2 :]) for picks in zips]
        for n, column in enumerate(vectors):
            out[(c + n) * pitch + r] = column
    with loop(where(whole_columns < columns, 0, whole_rows), rows) as r:
        source = row(r)
        with loop(where(r < whole_rows, whole_columns, 0), columns) as c:
            out[c * pitch + r] = source[c]


@traced
def _pack(matrix: Memory, at: Value, steps: Pair, shape: Pair, packed: Memory, to: Value, pitch: Value) -> None:
    """packed[to + r·pitch + c] = matrix[at + r·steps[0] + c·steps[1]]"""
    matrix, packed, (down, across), (rows, columns) = matrix + at, packed + to, steps, shape
    with when(across.equals(1)):
        _copy(matrix, down, rows, columns, packed, pitch)
    with when(~across.equals(1) & down.equals(1)):
        _transpose(lambda c: matrix + c * across, columns, rows, packed, pitch)
    with when(~across.equals(1) & ~down.equals(1)), loop(0, rows) as r, loop(0, columns) as c:
        packed[r * pitch + c] = matrix[r * down + c * across]


@traced
def unpack(matrix: Memory, at: Value, steps: Pair, shape: Pair, packed: Memory, to: Value, pitch: Value) -> None:
    """matrix[at + r·steps[0] + c·steps[1]] = packed[to + r·pitch + c]"""
    matrix, packed, (down, across), (rows, columns) = matrix + at, packed + to, steps, shape
    with when(across.equals(1)):
        _copy(packed, pitch, rows, columns, matrix, down)
    with when(~across.equals(1) & down.equals(1)):
        _transpose(lambda r: packed + r * pitch, rows, columns, matrix, across, by_rows=False)
    with when(~across.equals(1) & ~down.equals(1)), loop(0, rows) as r, loop(0, columns) as c:
        matrix[r * down + c * across] = packed[r * pitch + c]


@traced
def gather_rows(
    source: Memory, starts: Memory, first: Value, at: Value, shape: Pair, out: Memory, pitch: Value
) -> None:
    """out[r·pitch + c] = source[starts[first + r] + at + c]. The rows are short, so they are the inner loop."""
    for c, lanes in spans(shape[1], out.lanes):
        with loop(0, shape[0]) as r:
            (out + c)[r * pitch] = (source + (at + c)).run((starts + first)[r], lanes)


@traced
def gather_columns(source: Memory, starts: Memory, first: Value, shape: Pair, out: Memory, pitch: Value) -> None:
    """out[c·pitch + r] = source[starts[first + r] + c]"""
    _transpose(lambda r: source + starts[first + r], *shape, out, pitch)
