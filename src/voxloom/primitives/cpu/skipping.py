"""The register tile for features that are largely zero, as they are after a ReLU: one row times a wide panel.

It walks a mask of the row's nonzero entries. With no other row to share them, every product loads its own
weights, so a panel is cut into slabs that fit the first cache level. A product costs about half as much
again as in `tile`, so with AVX2 the two break even where three entries in ten are zero. With AVX-512 the loads
cost all that is saved, and the tile is not used.
"""

import numpy as np

from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.runtime.tracing import VECTOR_BYTES, Memory, Value, Variable, set_bits, traced, when

SLAB = 64
"""The most rows of a panel that one mask covers: 24 KiB of the widest."""

_WIDTHS = (96, 64) if VECTOR_BYTES == 32 else ()  # twelve vectors or eight: fewer sums would wait on one another
_LEAST_ROWS = 256
_MOST_NONZERO = 0.65


def skipping_width(x: np.ndarray, table: np.ndarray, channels: int, groups: int) -> int:
    """The columns in a panel if leaving out the zeros of `x` would pay, going by a sample of the rows read; else 0."""
    rows = table.shape[1]
    if rows < _LEAST_ROWS or len(x) > 4 * rows or x.shape[1] < 64:  # the masks cover every row of x, read or not
        return 0
    width = next((width for width in _WIDTHS if channels % width == 0), 0)
    if not width or groups > 1 or x.dtype != np.float32:
        return 0
    picked = table[:, :: rows // 32].ravel()
    sample = x[picked[picked >= 0][:256]]
    return width if np.count_nonzero(sample != 0) < _MOST_NONZERO * sample.size else 0


@cpu_inline
def slab_channels(c_in: int) -> int:
    """The input channels in each of the fewest equal slabs."""
    slabs = (c_in + SLAB - 1) // SLAB
    return (c_in + slabs - 1) // slabs


@cpu_inline
def low_bits(count: int) -> np.uint64:
    """A mask of 1 to 64 ones."""
    return ~np.uint64(0) >> np.uint64(64 - count)


def mark_nonzero(x: np.ndarray) -> np.ndarray:
    """A mask for each slab of each row, with a bit per entry that is not zero. A NaN is not."""
    masks = np.empty((len(x), -(-x.shape[1] // SLAB)), np.uint64)
    parallel(_mark, len(x), x, masks, grain=1 + 400_000 // x.shape[1])
    return masks


@traced
def nonzero_bits(array: Memory, at: Value) -> Value:
    """A bit for each of the 64 entries from a flat index on."""
    return (~array.run(at, 64).equals(0)).mask()


@cpu_kernel
def _mark(start: int, stop: int, x: np.ndarray, masks: np.ndarray) -> None:
    c_in, slab = x.shape[1], slab_channels(x.shape[1])
    for j in range(start, stop):
        for s in range(masks.shape[1]):
            first = min(s * slab, c_in - 64)  # never past the end of the row
            masks[j, s] = np.uint64(nonzero_bits(x, j * c_in + first)) >> np.uint64(s * slab - first) & low_bits(slab)


@traced
def multiply_nonzero(
    a: Memory, source: Value, mask: Value, panels: Memory, panel: Value, width: Value, out: Memory, target: Value
) -> None:
    """out[target + n] += Σ a[source + k] · panel[k, n] over the bits k of `mask`. All indices are flat."""
    out, lanes = out + target, out.lanes
    for columns in _WIDTHS:
        with when(width.equals(columns)):
            for n in range(0, columns, 16):
                out.prefetch(n)
            sums = {n: Variable(out.constant(0, lanes)) for n in range(0, columns, lanes)}
            with set_bits(mask) as k:
                value, weights = a[source + k].spread(lanes), panels + (panel + k * columns)
                for n, total in sums.items():
                    total.value += value * weights.run(n, lanes)
            for n, total in sums.items():
                out[n] = out.run(n, lanes) + total.value
