"""The register tile under both convolution kernels: six rows times a packed panel.

A panel is a strip of the right-hand matrix. Where there are 16 registers, as with AVX2, it is two vectors wide: twelve
sums, the panel's row and one broadcast fill them. With 32 it is up to four wide, which takes fewer loads per product.
"""

from collections.abc import Callable

import numpy as np

from voxloom.runtime.tracing import REGISTERS, VECTOR_BYTES, Memory, Value, Variable, loop, traced, when, where

HEIGHT = 6
"""The rows of a tile. The last may run past the matrix, though by fewer than these."""

_MOST_VECTORS = REGISTERS // 8


def panel_width(array: np.ndarray, columns: int) -> int:
    """The width of the fewest equal panels that hold so many columns of this array's type."""
    lanes = VECTOR_BYTES // array.itemsize
    vectors = max(1, -(-columns // lanes))
    panels = -(-vectors // _MOST_VECTORS)
    return -(-vectors // panels) * lanes


def per_line(array: Memory) -> int:
    """The elements in a cache line."""
    return 64 * array.lanes // VECTOR_BYTES


@traced
def prefetch_span(array: Memory, at: Value, count: Value) -> None:
    """Start to fetch `count` elements from a flat index on."""
    with loop(0, count, per_line(array)) as n:
        array.prefetch(at + n)


def multiply(
    row: Callable[[int], Memory],
    left: Value,
    panel: Memory,
    depth: Value,
    width: Value,
    out: Callable[[int], Memory],
    fetch: Callable[[Value], None],
) -> Value:
    """Trace out(r)[n] += Σ row(r)[k] · panel[k, n], for a tile of the `left` rows that remain. Returns its height.

    Each sum runs over the `depth` values of k in order, from zero, wherever its row falls in a tile. `fetch(k)` is
    called at every even k, to prefetch a line or two: in bursts between the tiles, they would stall the products.
    """
    six = (left > 8) | left.equals(5) | left.equals(6)  # two tiles of four beat a six and a remainder
    for vectors in range(1, _MOST_VECTORS + 1):
        for height, chosen in (HEIGHT, six), (4, ~six):
            with when(chosen & width.equals(vectors * panel.lanes)):
                _tile([*map(row, range(height))], panel, depth, vectors, [*map(out, range(height))], fetch)
    return where(six, left.constant(HEIGHT), 4)


def _tile(
    rows: list[Memory], panel: Memory, depth: Value, vectors: int, out: list[Memory], fetch: Callable[[Value], None]
) -> None:
    lanes, width = panel.lanes, vectors * panel.lanes
    sums = [{n: Variable(panel.constant(0, lanes)) for n in range(0, width, lanes)} for _ in rows]
    for target in out:
        for n in range(0, width, per_line(panel)):
            target.prefetch(n)

    def step(k: Value) -> None:
        weights = {n: (panel + k * width).run(n, lanes) for n in sums[0]}
        for row, totals in zip(rows, sums):
            value = row[k].spread(lanes)
            for n, total in totals.items():
                total.value += value * weights[n]

    with loop(0, depth - 1, 2) as k:
        fetch(k)
        step(k)
        step(k + 1)
    with when((depth & 1) > 0):
        step(depth - 1)
    for target, totals in zip(out, sums):
        for n, total in totals.items():
            target[n] = target.run(n, lanes) + total.value
