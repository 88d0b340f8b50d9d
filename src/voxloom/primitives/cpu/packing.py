"""Copying matrices into the layouts that the register tiles read. All indices are flat."""

from collections.abc import Callable

import numpy as np

from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.tracing import VECTOR_BYTES, Memory, Value, loop, spans, traced, when, where

Pair = tuple[Value, Value]


@cpu_kernel
def aligned_empty(size: int, like: np.ndarray) -> np.ndarray:
    """A vector of the type of `like` that starts a cache line, for Python and kernels alike."""
    room = np.empty(size + 16, like.dtype)
    first = -np.intp(room.ctypes.data) % 64 // room.itemsize
    return room[first : first + size]


@cpu_inline
def clear(vector: np.ndarray) -> None:
    """`fill(0)`, but quicker to compile."""
    for n in range(len(vector)):
        vector[n] = 0


def _copy(row: Callable[[Value], Memory], rows: Value, columns: Value, out: Memory, pitch: Value) -> None:
    """out[r·pitch + c] = row(r)[c]"""
    with loop(0, rows) as r:
        source, target = row(r), out + r * pitch
        for c, lanes in spans(columns, out.lanes):
            target[c] = source.run(c, lanes)


def _transpose(row: Callable[[Value], Memory], rows: Value, columns: Value, out: Memory, pitch: Value) -> None:
    """out[c·pitch + r] = row(r)[c]

    Loads put 16 bytes of each row in place, so that only shuffles within 16 bytes are left, which every CPU has.
    """
    lanes, side = out.lanes, out.lanes * 16 // VECTOR_BYTES
    zips = [
        [lane // side * side + half + lane % side // 2 + lane % 2 * lanes for lane in range(lanes)]
        for half in (0, side // 2)
    ]
    whole_rows, whole_columns = rows & -lanes, columns & -side
    with loop(0, whole_rows, lanes) as r:
        sources = [row(r + lane) for lane in range(lanes)]
        with loop(0, whole_columns, side) as c:
            vectors = [source.run(c, side) for source in sources]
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
def copy_matrix(source: Memory, at: Value, steps: Pair, shape: Pair, out: Memory, to: Value, out_steps: Pair) -> None:
    """out[to + r·out_steps[0] + c·out_steps[1]] = source[at + r·steps[0] + c·steps[1]]"""
    source, out, (rows, columns) = source + at, out + to, shape
    down, across, out_down, out_across = (to.constant(0) + step for step in (*steps, *out_steps))
    straight = across.equals(1) & out_across.equals(1)
    by_rows, by_columns = across.equals(1) & out_down.equals(1), down.equals(1) & out_across.equals(1)
    with when(straight):
        _copy(lambda r: source + r * down, rows, columns, out, out_down)
    with when(~straight & (by_rows | by_columns)):
        step, pitch = where(by_rows, down, across), where(by_rows, out_across, out_down)
        _transpose(
            lambda r: source + r * step, where(by_rows, rows, columns), where(by_rows, columns, rows), out, pitch
        )
    with when(~(straight | by_rows | by_columns)), loop(0, rows) as r, loop(0, columns) as c:
        out[r * out_down + c * out_across] = source[r * down + c * across]


@traced
def gather_rows(
    source: Memory, starts: Memory, first: Value, at: Value, shape: Pair, out: Memory, pitch: Value
) -> None:
    """out[r·pitch + c] = source[starts[first + r] + at + c]"""
    _copy(lambda r: source + (starts[first + r] + at), *shape, out, pitch)


@traced
def gather_columns(source: Memory, starts: Memory, first: Value, shape: Pair, out: Memory, pitch: Value) -> None:
    """out[c·pitch + r] = source[starts[first + r] + c]"""
    _transpose(lambda r: source + starts[first + r], *shape, out, pitch)
