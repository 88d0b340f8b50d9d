"""The register tile for features that are largely zero, as they are after a ReLU: one row times a wide panel.

It walks a mask of the row's nonzero entries. With no other row to share them, every product loads its own
weights, so a panel is cut into slabs that fit the first cache level. A product costs about half as much
again as in `tile`, so with AVX2 the two break even where three entries in ten are zero. With AVX-512 the loads
cost all that is saved, and the tile is not used.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from voxloom.primitives.cpu.tile import prefetch_span
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.simd import VECTOR_BYTES, fma, lanes, load, load_splat, store, zero
from voxloom.runtime.threads import parallel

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
def slab_depth(depth: int) -> int:
    """The depth of the fewest equal slabs."""
    slabs = (depth + SLAB - 1) // SLAB
    return (depth + slabs - 1) // slabs


@cpu_inline
def low_bits(count: int) -> np.uint64:
    """A mask of 1 to 64 ones."""
    return ~np.uint64(0) >> np.uint64(64 - count)


def mark_nonzero(x: np.ndarray) -> np.ndarray:
    """A mask for each slab of each row, with a bit per entry that is not zero. A NaN is not."""
    masks = np.empty((len(x), -(-x.shape[1] // SLAB)), np.uint64)
    parallel(_mark, len(x), x, masks, grain=1 + 400_000 // x.shape[1])
    return masks


@intrinsic
def _nonzero(_: Any, array: Any, index: Any) -> Any:
    """A bit for each of the 64 entries from a flat index on."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.VectorType(context.get_value_type(array.dtype), 64)
        address = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        entries = builder.load(builder.bitcast(address, kind.as_pointer()), align=4)
        return builder.bitcast(builder.fcmp_unordered("!=", entries, ir.Constant(kind, None)), ir.IntType(64))

    return types.uint64(array, types.intp), codegen


@cpu_kernel
def _mark(start: int, stop: int, x: np.ndarray, masks: np.ndarray) -> None:
    depth, slab = x.shape[1], slab_depth(x.shape[1])
    for j in range(start, stop):
        for s in range(masks.shape[1]):
            first = min(s * slab, depth - 64)  # never past the end of the row
            masks[j, s] = _nonzero(x, j * depth + first) >> np.uint64(s * slab - first) & low_bits(slab)


@intrinsic
def _push(_: Any, bits: Any, values: Any) -> Any:
    """In each lane, the bits moved up by one, and below them whether the value is not zero."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        nonzero = builder.fcmp_unordered("!=", args[1], ir.Constant(args[1].type, None))
        return builder.sub(builder.add(args[0], args[0]), builder.sext(nonzero, args[0].type))

    return bits(bits, values), codegen


@cpu_inline
def mark_columns(a: np.ndarray, first: int, step: int, rows: int, columns: int, masks: np.ndarray) -> None:
    """Mark the nonzero entries down each column of up to 64 rows, `step` apart. `masks` is (2, step) uint32."""
    for half in range(2):
        for c in range(0, columns, lanes(a)):
            bits = zero(masks)
            for k in range(min(rows, 32 * half + 32) - 1, 32 * half - 1, -1):
                bits = _push(bits, load(a, first + k * step + c))
            store(masks, half * step + c, bits)


@cpu_inline
def column_mask(masks: np.ndarray, column: int) -> np.uint64:
    """One of the masks that `mark_columns` made."""
    return np.uint64(masks[0, np.uintp(column)]) | np.uint64(masks[1, np.uintp(column)]) << np.uint64(32)


@cpu_inline
def _fma_four(v: Any, panels: np.ndarray, at: int, sums: Any) -> Any:
    step = lanes(panels)
    first, second = fma(v, load(panels, at), sums[0]), fma(v, load(panels, at + step), sums[1])
    return first, second, fma(v, load(panels, at + 2 * step), sums[2]), fma(v, load(panels, at + 3 * step), sums[3])


@cpu_inline
def _add_four(out: np.ndarray, at: int, sums: Any) -> None:
    for n in range(4):
        store(out, at + n * lanes(out), load(out, at + n * lanes(out)) + sums[n])


@cpu_inline
def multiply_nonzero(
    a: np.ndarray,
    source: int,
    step: int,
    mask: np.uint64,
    panels: np.ndarray,
    panel: int,
    width: int,
    out: np.ndarray,
    target: int,
) -> None:
    """out[target + n] += Σ a[source + k·step] · panel[k, n] over the bits k of `mask`. All indices are flat."""
    four, nothing = 4 * lanes(out), zero(out)
    low = middle = high = nothing, nothing, nothing, nothing
    prefetch_span(out, target, 2 * four)
    if width == 3 * four:
        prefetch_span(out, target + 2 * four, four)
        while mask:
            k = int(np.intp(trailing_zeros(mask)))
            v, at = load_splat(a, source + k * step), panel + k * 3 * four
            low, middle = _fma_four(v, panels, at, low), _fma_four(v, panels, at + four, middle)
            high = _fma_four(v, panels, at + 2 * four, high)
            mask &= mask - np.uint64(1)
        _add_four(out, target + 2 * four, high)
    else:
        while mask:
            k = int(np.intp(trailing_zeros(mask)))
            v, at = load_splat(a, source + k * step), panel + k * 2 * four
            low, middle = _fma_four(v, panels, at, low), _fma_four(v, panels, at + four, middle)
            mask &= mask - np.uint64(1)
    _add_four(out, target, low)
    _add_four(out, target + four, middle)
