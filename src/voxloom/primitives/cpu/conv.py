"""Convolution: a gather-GEMM into a cache-resident block of output rows."""

import numpy as np

from voxloom.primitives.cpu.skipping import SLAB, mark_nonzero, multiply_nonzero, skipping_width, slab_channels
from voxloom.primitives.cpu.taps import compact
from voxloom.primitives.cpu.tile import SPARE_ROWS, aligned, multiply, panel_width, prefetch_span
from voxloom.runtime.buffers import empty_rows
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import get_num_threads, parallel
from voxloom.runtime.tracing import lanes, prefetch

_BLOCK = 1024  # output rows summed together; enough for a rare tap to repay fetching its weights
_CHUNK = 96  # links whose input rows stay in cache while every panel passes over them
_AHEAD = 2 * SPARE_ROWS  # links between a row's prefetch and its use


def conv(
    x: np.ndarray,
    weight: np.ndarray,
    table: np.ndarray,
    schedule: None,
    bias: np.ndarray | None = None,
    mean: np.ndarray | None = None,
    variance: np.ndarray | None = None,
    scale: np.ndarray | None = None,
    shift: np.ndarray | None = None,
    residual: np.ndarray | None = None,
    *,
    groups: int,
    mirror: bool,
    eps: float = 0.0,
    relu: bool = False,
) -> tuple[np.ndarray]:
    (taps, c_in, c_out), rows = weight.shape, table.shape[1]
    affine = np.zeros((2, c_out), x.dtype)  # y = sum * affine[0] + affine[1]
    affine[0] = 1
    if bias is not None:
        affine[1] = bias
    if mean is not None and variance is not None:
        affine[0] = scale / np.sqrt(variance.astype(np.float64) + eps)
        affine[1] = (affine[1] - mean) * affine[0] + shift
    y = empty_rows(rows, c_out, x.dtype)
    epilogue = affine, y[:0] if residual is None else residual, relu, y
    grain = 32 + 4_000_000 // (taps * (c_in + 8) * (c_out + 8))
    if c_in == 1 and c_out == groups:
        parallel(_depthwise, rows, x, weight[:: -1 if mirror else 1, 0].copy(), table, *epilogue, grain=grain)
        return (y,)
    width, masks = skipping_width(x, table, c_out, groups), None
    if width and np.isfinite(weight).all():  # or 0 · inf would be lost
        masks = mark_nonzero(x)
    else:
        width = panel_width(x)
    panels = -(-c_out // (groups * width))
    packed = np.empty(taps * groups * panels * c_in * width + 16, x.dtype)
    parallel(_pack, taps, weight, groups, panels, width, mirror, packed, grain=1 + 100_000 // (c_in * c_out))
    shares = get_num_threads() * max(2, rows // (get_num_threads() * _BLOCK // 2))  # as many for each thread
    grain = max(grain, rows // shares)
    parallel(_gather_multiply, rows, x, masks, packed, table, groups, panels, width, *epilogue, grain=grain)
    return (y,)


@cpu_kernel
def _pack(
    start: int, stop: int, weight: np.ndarray, groups: int, panels: int, width: int, mirror: bool, packed: np.ndarray
) -> None:
    # Lays weights out as (tap, group, panel, input, panel's columns), padded with zeros, from a cache line on.
    taps, c_in, c_out = weight.shape
    per_group = c_out // groups
    at = np.uintp(aligned(packed) + start * groups * panels * c_in * width)
    for tap in range(start, stop):
        source = np.uintp(taps - 1 - tap if mirror else tap)
        for group in range(groups):
            for first in range(0, per_group, width):
                column, count = np.uintp(group * per_group + first), np.uintp(min(width, per_group - first))
                for k in range(np.uintp(c_in)):
                    for n in range(count, np.uintp(width)):
                        packed[at + k * np.uintp(width) + n] = 0
                if weight.strides[1] < weight.strides[2]:  # transposed, as for the gradient in x
                    for n in range(count):
                        for k in range(np.uintp(c_in)):
                            packed[at + k * np.uintp(width) + n] = weight[source, k, column + n]
                else:
                    for k in range(np.uintp(c_in)):
                        for n in range(count):
                            packed[at + k * np.uintp(width) + n] = weight[source, k, column + n]
                at += np.uintp(c_in * width)


@cpu_inline
def _epilogue(
    sums: np.ndarray,
    at: int,
    affine: np.ndarray,
    residual: np.ndarray,
    relu: bool,
    y: np.ndarray,
    row: int,
    first: int,
    count: int,
) -> None:
    """Write `count` channels of a row from its sums, and leave those sums zero."""
    i, base, start, nothing = np.uintp(row), np.uintp(at), np.uintp(first), y.dtype.type(0)
    for n in range(np.uintp(count)):
        c = start + n
        value = sums[base + n] * affine[0, c] + affine[1, c]
        if len(residual):
            value += residual[i, c]
        y[i, c] = nothing if relu and value < 0 else value
        sums[base + n] = 0


@cpu_inline
def _all_products(
    x: np.ndarray,
    sources: np.ndarray,
    packed: np.ndarray,
    tap: int,
    groups: int,
    panels: int,
    sums: np.ndarray,
    targets: np.ndarray,
    count: int,
) -> None:
    """Add a tap's links to the sums."""
    inputs, c_in, width = x.shape[1], x.shape[1] // groups, 2 * lanes(x)
    for r in range(min(count, _AHEAD)):
        prefetch_span(x, sources[r], inputs)
    for first in range(0, count, _CHUNK):
        last = min(first + _CHUNK, count)
        for p in range(groups * panels):
            panel, offset, r = aligned(packed) + (tap * groups * panels + p) * c_in * width, p // panels * c_in, first
            while r < last:
                if p == 0:
                    for ahead in range(r + _AHEAD, min(r + _AHEAD + SPARE_ROWS, count)):
                        prefetch_span(x, sources[np.uintp(ahead)], inputs)
                r += multiply(x, sources, offset, 1, packed, panel, c_in, sums, targets, p * width, r, last - r)


@cpu_inline
def _nonzero_products(
    x: np.ndarray,
    masks: np.ndarray,
    sources: np.ndarray,
    packed: np.ndarray,
    tap: int,
    panels: int,
    width: int,
    sums: np.ndarray,
    targets: np.ndarray,
    count: int,
) -> None:
    """The same, leaving out the zeros of x. Its rows are taken a slab of channels at a time."""
    c_in, slabs, slab = x.shape[1], masks.shape[1], slab_channels(x.shape[1])
    for first in range(0, count, _CHUNK):
        start, stop = np.uintp(first), np.uintp(min(first + _CHUNK, count))
        for r in range(start, stop):
            prefetch(masks, sources[r] * slabs)
        for s in range(slabs):
            for p in range(panels):
                panel = aligned(packed) + ((tap * panels + p) * c_in + s * slab) * width
                for r in range(start, stop):
                    prefetch_span(x, sources[r + np.uintp(2)] * c_in + s * slab, SLAB)
                    source, mask = sources[r] * c_in + s * slab, masks[np.uintp(sources[r]), np.uintp(s)]
                    multiply_nonzero(x, source, 1, mask, packed, panel, width, sums, targets[r] + p * width)


@cpu_kernel
def _gather_multiply(
    start: int,
    stop: int,
    x: np.ndarray,
    masks: np.ndarray | None,
    packed: np.ndarray,
    table: np.ndarray,
    groups: int,
    panels: int,
    width: int,
    affine: np.ndarray,
    residual: np.ndarray,
    relu: bool,
    y: np.ndarray,
) -> None:
    # sums[i] = Σ over taps t of x[table[t, i]] @ weight[t], for a block of rows i, in order of tap.
    # Its rows hold whole panels, and one row past the block takes what tiles compute beyond their list.
    per_group, blocks = y.shape[1] // groups, max(1, (stop - start + _BLOCK // 2) // _BLOCK)
    block, pitch = (stop - start) // blocks + 1, groups * panels * width
    if pitch % 64 == 0:
        pitch += 16  # or a column of sums would crowd a few cache sets
    sums = np.zeros((block + 1) * pitch + 16, x.dtype)
    sources, targets = np.empty(block + SPARE_ROWS, np.intp), np.empty(block + SPARE_ROWS, np.intp)
    origin, step = aligned(sums), x.shape[1] if masks is None else 1
    for low in range(start, stop, block):
        high = min(low + block, stop)
        for tap in range(len(table)):
            count = compact(table, tap, low, high, sources, targets)
            for r in range(count):
                sources[r], targets[r] = sources[r] * step, origin + targets[r] * pitch
            for r in range(count, count + SPARE_ROWS):
                sources[r], targets[r] = sources[0], origin + block * pitch
            if masks is None:
                _all_products(x, sources, packed, tap, groups, panels, sums, targets, count)
            else:
                _nonzero_products(x, masks, sources, packed, tap, panels, width, sums, targets, count)
        for i in range(low, high):
            for group in range(groups):
                at = origin + (i - low) * pitch + group * panels * width
                _epilogue(sums, at, affine, residual, relu, y, i, group * per_group, per_group)


@cpu_kernel
def _depthwise(
    start: int,
    stop: int,
    x: np.ndarray,
    weight: np.ndarray,
    table: np.ndarray,
    affine: np.ndarray,
    residual: np.ndarray,
    relu: bool,
    y: np.ndarray,
) -> None:
    # y[i, c] = Σ over taps t of x[table[t, i], c] · weight[t, c]
    c_out, block = y.shape[1], 128
    sums = np.zeros(block * c_out, x.dtype)
    sources, targets = np.empty(block, np.intp), np.empty(block, np.intp)
    for low in range(start, stop, block):
        high = min(low + block, stop)
        for tap in range(np.uintp(len(table))):
            for r in range(compact(table, np.intp(tap), low, high, sources, targets)):
                j, at = np.uintp(sources[r]), np.uintp(targets[r] * c_out)
                for c in range(np.uintp(c_out)):
                    sums[at + c] += x[j, c] * weight[tap, c]
        for i in range(low, high):
            _epilogue(sums, (i - low) * c_out, affine, residual, relu, y, i, 0, c_out)
