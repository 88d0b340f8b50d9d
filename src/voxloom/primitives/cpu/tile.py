"""The register tile under both convolution kernels: a few gathered rows times a packed panel.

A panel is `depth` rows of two vectors each. Six rows of it take twelve accumulators, which with
the panel's row and one broadcast fill the sixteen registers of AVX2, and keep both FMA ports busy
on wider CPUs too.
"""

from typing import Any

import numpy as np

from voxloom.runtime.jit import cpu_inline
from voxloom.runtime.simd import VECTOR_BYTES, fma, lanes, load, load_splat, prefetch, store, zero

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


@cpu_inline
def _add(out: np.ndarray, at: int, low: Any, high: Any) -> None:
    store(out, at, load(out, at) + low)
    store(out, at + lanes(out), load(out, at + lanes(out)) + high)


@cpu_inline
def multiply(
    a: np.ndarray,
    sources: np.ndarray,
    offset: int,
    step: int,
    panels: np.ndarray,
    panel: int,
    depth: int,
    out: np.ndarray,
    targets: np.ndarray,
    column: int,
    first: int,
    left: int,
) -> int:
    """For a tile of r from `first`: out[targets[r] + column + n] += Σ a[sources[r] + offset + k·step] · panel[k, n].

    Returns how many rows it took of the `left` that remain. All indices are flat. Each sum runs over k
    in order, from zero, wherever its row falls in a tile.
    """
    width, r = lanes(out), np.uintp(first)
    one, two, three, four, five = np.uintp(1), np.uintp(2), np.uintp(3), np.uintp(4), np.uintp(5)
    s0, s1 = sources[r] + offset, sources[r + one] + offset
    s2, s3 = sources[r + two] + offset, sources[r + three] + offset
    l0 = h0 = l1 = h1 = l2 = h2 = l3 = h3 = l4 = h4 = l5 = h5 = zero(out)
    six = left > 8 or left == 5 or left == 6  # two tiles of four beat a six and a remainder
    for row in range(r, r + np.uintp(6)):
        prefetch(out, targets[row] + column)
    if six:
        s4, s5 = sources[r + four] + offset, sources[r + five] + offset
        for k in range(depth):
            low, high = load(panels, panel + 2 * k * width), load(panels, panel + (2 * k + 1) * width)
            v = load_splat(a, s0 + k * step)
            l0, h0 = fma(v, low, l0), fma(v, high, h0)
            v = load_splat(a, s1 + k * step)
            l1, h1 = fma(v, low, l1), fma(v, high, h1)
            v = load_splat(a, s2 + k * step)
            l2, h2 = fma(v, low, l2), fma(v, high, h2)
            v = load_splat(a, s3 + k * step)
            l3, h3 = fma(v, low, l3), fma(v, high, h3)
            v = load_splat(a, s4 + k * step)
            l4, h4 = fma(v, low, l4), fma(v, high, h4)
            v = load_splat(a, s5 + k * step)
            l5, h5 = fma(v, low, l5), fma(v, high, h5)
        _add(out, targets[r + four] + column, l4, h4)
        _add(out, targets[r + five] + column, l5, h5)
    else:
        for k in range(depth):
            low, high = load(panels, panel + 2 * k * width), load(panels, panel + (2 * k + 1) * width)
            v = load_splat(a, s0 + k * step)
            l0, h0 = fma(v, low, l0), fma(v, high, h0)
            v = load_splat(a, s1 + k * step)
            l1, h1 = fma(v, low, l1), fma(v, high, h1)
            v = load_splat(a, s2 + k * step)
            l2, h2 = fma(v, low, l2), fma(v, high, h2)
            v = load_splat(a, s3 + k * step)
            l3, h3 = fma(v, low, l3), fma(v, high, h3)
    _add(out, targets[r] + column, l0, h0)
    _add(out, targets[r + one] + column, l1, h1)
    _add(out, targets[r + two] + column, l2, h2)
    _add(out, targets[r + three] + column, l3, h3)
    return 6 if six else 4
