"""The register tile under both convolution kernels: a few gathered rows times a packed panel.

A panel is a strip of the right-hand matrix, two vectors wide. Six rows of it take twelve accumulators, which with
the panel's row and one broadcast fill the sixteen registers of AVX2, and keep both FMA ports busy
on wider CPUs too.
"""

import numpy as np

from voxloom.runtime.jit import cpu_inline
from voxloom.runtime.tracing import VECTOR_BYTES, Memory, Value, Variable, lanes, loop, prefetch, traced, when, where

SPARE_ROWS = 6
"""The lists of rows given to `multiply` need this many entries past their end, aimed at scratch."""


def panel_width(array: np.ndarray) -> int:
    """The columns in a panel of this array's type."""
    return 2 * VECTOR_BYTES // array.itemsize


@cpu_inline
def aligned(array: np.ndarray) -> int:
    """The first index of a flat array that starts a cache line. Allocate 16 more elements to allow for it."""
    return -np.intp(array.ctypes.data) % 64 // array.itemsize  # type: ignore[return-value]


@cpu_inline
def prefetch_span(array: np.ndarray, at: int, count: int) -> None:
    """Start to fetch `count` elements from a flat index on."""
    for n in range(0, count, 64 * lanes(array) // VECTOR_BYTES):
        prefetch(array, at + n)


@traced
def multiply(
    a: Memory,
    sources: Memory,
    offset: Value,
    step: Value,
    panels: Memory,
    panel: Value,
    depth: Value,
    out: Memory,
    targets: Memory,
    column: Value,
    first: Value,
    left: Value,
) -> Value:
    """For a tile of r from `first`: out[targets[r] + column + n] += Σ a[sources[r] + offset + k·step] · panel[k, n].

    Returns how many rows it took of the `left` that remain. All indices are flat. Each sum runs over the `depth`
    values of k in order, from zero, wherever its row falls in a tile.
    """
    width, sources, targets = 2 * out.lanes, sources + first, targets + first
    for r in range(SPARE_ROWS):
        out.prefetch(targets[r] + column)
    six = (left > 8) | left.equals(5) | left.equals(6)  # two tiles of four beat a six and a remainder
    for height, chosen in (6, six), (4, ~six):
        with when(chosen):
            rows = [a + (sources[r] + offset) for r in range(height)]
            sums = [Variable(out.constant(0, width)) for _ in rows]
            with loop(0, depth) as k:
                weights = panels.run(panel + k * width, width)
                for row, total in zip(rows, sums):
                    total.value += row[k * step] * weights
            for r, total in enumerate(sums):
                at = targets[r] + column
                out[at] = out.run(at, width) + total.value
    return where(six, first.constant(6), 4)
