"""Convolution: a gather-GEMM into a cache-resident block of output rows."""

import numpy as np

from voxloom.primitives.cpu.packing import aligned, pack_weights
from voxloom.primitives.cpu.skipping import mark_nonzero, multiply_nonzero, skipping_width, slab_channels
from voxloom.primitives.cpu.taps import compact
from voxloom.primitives.cpu.tile import multiply, panel_width, prefetch_span
from voxloom.runtime.buffers import empty_rows
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import get_num_threads, parallel
from voxloom.runtime.tracing import Memory, Value, Variable, prefetch, spans, traced, when, where

_BLOCK = 1024  # output rows summed together; enough for a rare tap to repay fetching its weights
_CHUNK = 96  # links whose input rows stay in cache while every panel passes over them
_AHEAD = 12  # links between a row's prefetch and its use
_SPARE = _AHEAD + 8  # entries past the end of a list of links, for tiles and prefetches to run into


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
        width = panel_width(x, c_out // groups)
    panels = -(-c_out // (groups * width))
    packed = pack_weights(weight, groups, panels, width, mirror)
    ample = max(8 * grain, _BLOCK // 3)  # rows that repay setting up a share and reading all the weights
    grain = max(grain, min(ample, rows // get_num_threads()))
    parallel(_gather_multiply, rows, x, masks, packed, table, groups, panels, width, *epilogue, grain=grain)
    return (y,)


@traced
def _epilogue(
    sums: Memory,
    at: Value,
    affine: Memory,
    residual: Memory,
    relu: Value,
    y: Memory,
    row: Value,
    first: Value,
    count: Value,
) -> None:
    """Write `count` channels of a row from its sums, and leave those sums zero."""
    channels = affine.size >> 1
    sums, gains, shifts, to = sums + at, affine + first, affine + (channels + first), row * channels + first
    for n, lanes in spans(count, y.lanes):
        total = Variable(sums.run(n, lanes) * gains.run(n, lanes) + shifts.run(n, lanes))
        with when(residual.size > 0):
            total.value += residual.run(to + n, lanes)
        y[to + n] = where((total.value < 0) & relu, 0, total.value)
        sums.fill(n, lanes, 0)


@traced
def _multiply(
    x: Memory,
    sources: Memory,
    offset: Value,
    first: Value,
    left: Value,
    packed: Memory,
    panel: Value,
    c_in: Value,
    width: Value,
    sums: Memory,
    targets: Memory,
    column: Value,
    upcoming: Value,
) -> Value:
    """Add a tile of the links from `first` on to the sums. Returns how many it took of the `left` that remain.

    It fetches the rows of a later tile, and 8 · `c_in` weights from `upcoming` on.
    """
    x, sources, sums, targets = x + offset, sources + first, sums + column, targets + first

    def fetch(k: Value) -> None:
        x.prefetch((sources + _AHEAD)[k >> 1 & 7] + k)
        (packed + upcoming).prefetch(8 * k, level=2)

    return multiply(lambda r: x + sources[r], left, packed + panel, c_in, width, lambda r: sums + targets[r], fetch)


@cpu_inline
def _all_products(
    x: np.ndarray,
    sources: np.ndarray,
    packed: np.ndarray,
    tap: int,
    groups: int,
    panels: int,
    width: int,
    sums: np.ndarray,
    targets: np.ndarray,
    count: int,
) -> None:
    """Add a tap's links to the sums, and meanwhile fetch the next tap's weights."""
    c_in = x.shape[1] // groups
    size = groups * panels * c_in * width
    weights = tap * size
    upcoming = weights + size
    for r in range(min(count, _AHEAD)):
        prefetch_span(x, sources[r], x.shape[1])
    for first in range(0, count, _CHUNK):
        last = min(first + _CHUNK, count)
        for p in range(groups * panels):
            panel, offset, r = weights + p * c_in * width, p // panels * c_in, first
            while r < last:
                r += _multiply(
                    x, sources, offset, r, last - r, packed, panel, c_in, width, sums, targets, p * width, upcoming
                )
                upcoming = min(upcoming + 8 * c_in, weights + 2 * size)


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
                panel = ((tap * panels + p) * c_in + s * slab) * width
                for r in range(start, stop):
                    prefetch_span(x, sources[r + np.uintp(2)] * c_in + s * slab, slab)
                    source, mask = sources[r] * c_in + s * slab, masks[np.uintp(sources[r]), np.uintp(s)]
                    multiply_nonzero(x, source, mask, packed, panel, width, sums, targets[r] + p * width)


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
    packed, sums = aligned(packed), aligned(np.zeros((block + 1) * pitch + 16, x.dtype))
    sources, targets = np.empty(block + _SPARE, np.intp), np.empty(block + _SPARE, np.intp)
    step = x.shape[1] if masks is None else 1
    for low in range(start, stop, block):
        high = min(low + block, stop)
        for tap in range(len(table)):
            count = compact(table, tap, low, high, sources, targets)
            if count == 0:
                continue
            for r in range(count):
                sources[r], targets[r] = sources[r] * step, targets[r] * pitch
            for r in range(count, count + _SPARE):
                sources[r], targets[r] = sources[0], block * pitch
            if masks is None:
                _all_products(x, sources, packed, tap, groups, panels, width, sums, targets, count)
            else:
                _nonzero_products(x, masks, sources, packed, tap, panels, width, sums, targets, count)
        for i in range(low, high):
            for group in range(groups):
                at = (i - low) * pitch + group * panels * width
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
