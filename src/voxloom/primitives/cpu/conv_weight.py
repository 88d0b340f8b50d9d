"""The gradient of a convolution in its weight: a GEMM per tap, over that tap's links."""

import numpy as np

from voxloom.primitives.cpu.packing import aligned, gather_columns, gather_rows, storage_order, unpack
from voxloom.primitives.cpu.skipping import SLAB, low_bits, multiply_nonzero, nonzero_bits, skipping_width
from voxloom.primitives.cpu.taps import compact
from voxloom.primitives.cpu.tile import HEIGHT, multiply, panel_width, per_line, prefetch_span
from voxloom.runtime.buffers import empty_lines
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.runtime.tracing import Memory, Value, minimum, traced

_SEGMENT = 4096  # the fewest output rows that get a partial sum of their own
_BLOCK = 4096  # output rows whose links are listed at once
_CHUNK = SLAB  # links packed at once: the depth of a panel, which then fits the first cache level
_STEP = _CHUNK + 16  # between the packed channels of x; an odd count of cache lines
_PARTIAL_BYTES = 8 << 20


def conv_weight(
    x: np.ndarray,
    g: np.ndarray,
    table: np.ndarray,
    pairs: None,
    weight: np.ndarray | None = None,
    *,
    groups: int,
    mirror: bool,
) -> tuple[np.ndarray]:
    # Rows are cut into segments by size alone, never by thread count. Each (segment, tap) has its own partial sum.
    (taps, rows), c_in, c_out = table.shape, x.shape[1] // groups, g.shape[1]
    total = empty_lines((taps * c_in * c_out,), x.dtype)
    steps = (c_in * c_out, c_out, 1) if weight is None else storage_order(weight.shape, weight.strides)[1]
    dw = np.ndarray((taps, c_in, c_out), x.dtype, total, strides=[step * x.itemsize for step in steps])
    segments = max(1, min(rows // _SEGMENT, 64, _PARTIAL_BYTES // (dw.nbytes + 1)))
    partial = total[None] if segments == 1 else empty_lines((segments, dw.size), x.dtype)
    arguments = x, g, table, mirror, steps, partial
    grain = 1 + 4_000_000 * segments // ((rows + 1) * (c_in + 8) * (c_out + 8))
    if c_in == 1 and c_out == groups:
        parallel(_depthwise, segments * taps, *arguments, grain=grain)
    else:
        skipping = skipping_width(x, table, c_out, groups)
        width = skipping or panel_width(x, c_out // groups)
        parallel(_pack_multiply, segments * taps, *arguments, groups, width, skipping or None, grain=grain)
    if segments > 1:
        parallel(lambda i, j: partial[:, i:j].sum(0, out=total[i:j]), dw.size, grain=400_000 // segments)
    return (dw,)


@traced
def _multiply(
    left: Memory,
    channel: Value,
    remaining: Value,
    right: Memory,
    links: Value,
    width: Value,
    sums: Memory,
    target: Value,
    pitch: Value,
    upcoming: tuple[tuple[Memory, Memory, Value], ...],
    first: Value,
    tile: Value,
    pace: Value,
) -> Value:
    """Add the products of a tile of channels to the sums. Returns how many channels it took.

    `upcoming` has an (array, starts of rows, length of a row) for x and for g. Of each row of the next chunk, which
    is listed from `first` on, a cache line is fetched in the course of 2 ** `pace` tiles.
    """
    first += (tile * _CHUNK >> pace) & _CHUNK - 1
    lines = [(array + minimum((tile >> pace) * per_line(array), size - 1), starts) for array, starts, size in upcoming]

    def fetch(k: Value) -> None:
        for line, starts in lines:
            line.prefetch((starts + first)[k >> pace], level=2)

    left, sums = left + channel * _STEP, sums + target
    return multiply(lambda r: left + r * _STEP, remaining, right, links, width, lambda r: sums + r * pitch, fetch)


@cpu_inline
def _all_products(
    x: np.ndarray,
    g: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    count: int,
    groups: int,
    width: int,
    left: np.ndarray,
    right: np.ndarray,
    sums: np.ndarray,
    pitch: int,
) -> None:
    """Add the listed links to the sums, a chunk at a time. The tile's rows are input channels; its depth is links."""
    inputs, c_out = x.shape[1], g.shape[1]
    c_in, per_group, upcoming = inputs // groups, c_out // groups, ((x, sources, inputs), (g, targets, c_out))
    panels, lines, pace = -(-per_group // width), max(inputs, c_out) * x.itemsize // 64 + 1, 1
    while pace < 5 and 2 * lines << pace <= groups * panels * -(-c_in // HEIGHT):
        pace += 1
    for first in range(0, count, _CHUNK):
        links, tile = min(_CHUNK, count - first), 0
        gather_columns(x, sources, first, (links, inputs), left, _STEP)
        for p in range(groups * panels):
            group, column, c = p // panels, p % panels * width, 0
            shape = links, min(width, per_group - column)
            gather_rows(g, targets, first, group * per_group + column, shape, right, width)
            while c < c_in:
                channel, at, later = group * c_in + c, c * pitch + p * width, first + _CHUNK
                c += _multiply(
                    left, channel, c_in - c, right, links, width, sums, at, pitch, upcoming, later, tile, pace
                )
                tile += 1


@cpu_inline
def _nonzero_products(
    x: np.ndarray,
    g: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    count: int,
    width: int,
    left: np.ndarray,
    right: np.ndarray,
    sums: np.ndarray,
    pitch: int,
) -> None:
    """The same, leaving out the zeros of x. A spare row of sums takes Σ 0 · g, so that no inf or NaN is lost."""
    c_in, c_out = x.shape[1], g.shape[1]
    for first in range(0, count, _CHUNK):
        links = min(_CHUNK, count - first)
        gather_columns(x, sources, first, (links, c_in), left, _STEP)
        for n in range(0, c_out, width):
            gather_rows(g, targets, first, n, (links, width), right, width)
            for c in range(c_in + 1):
                if n == 0 and c < _CHUNK:
                    prefetch_span(x, sources[np.uintp(first + _CHUNK + c)], c_in)
                if c < _CHUNK:
                    prefetch_span(g, targets[np.uintp(first + _CHUNK + c)] + n, width)
                mask = low_bits(links) & np.uint64(nonzero_bits(left, c * _STEP) if c < c_in else -1)
                multiply_nonzero(left, c * _STEP, mask, right, 0, width, sums, c * pitch + n)


@cpu_kernel
def _pack_multiply(
    start: int,
    stop: int,
    x: np.ndarray,
    g: np.ndarray,
    table: np.ndarray,
    mirror: bool,
    steps: tuple[int, int, int],
    partial: np.ndarray,
    groups: int,
    width: int,
    skipping: int | None,
) -> None:
    # sums[c, n] = Σ over the links (j, i) of one tap and segment of x[j, c] · g[i, n]. Its rows hold whole panels.
    # `left` takes a chunk's rows of x, transposed, and `right` a panel of its rows of g.
    (taps, rows), segments, c_in, c_out = table.shape, len(partial), x.shape[1] // groups, g.shape[1]
    per_group = c_out // groups
    padded = -(-per_group // width) * width
    pitch = groups * padded + 16
    sums = aligned(np.empty((c_in + HEIGHT) * pitch + 16, x.dtype))
    left = aligned(np.zeros((x.shape[1] + HEIGHT) * _STEP + 16, x.dtype))
    right = aligned(np.zeros(_CHUNK * width + 16, x.dtype))
    sources, targets = np.empty(_BLOCK + 2 * _CHUNK, np.intp), np.empty(_BLOCK + 2 * _CHUNK, np.intp)
    for item in range(start, stop):
        segment, tap = divmod(item, taps)
        for n in range(len(sums)):
            sums[n] = 0
        end = rows * (segment + 1) // segments
        for low in range(rows * segment // segments, end, _BLOCK):
            count = compact(table, tap, low, min(low + _BLOCK, end), sources, targets)
            for k in range(count):
                sources[k], targets[k] = sources[k] * x.shape[1], (low + targets[k]) * c_out
            for k in range(np.uintp(count), np.uintp(count + 2 * _CHUNK)):  # only prefetched
                sources[k] = targets[k] = 0
            if skipping is None:
                _all_products(x, g, sources, targets, count, groups, width, left, right, sums, pitch)
            else:
                _nonzero_products(x, g, sources, targets, count, width, left, right, sums, pitch)
        if skipping is not None:
            for c in range(c_in):
                for n in range(c_out):
                    sums[np.uintp(c * pitch + n)] += sums[np.uintp(c_in * pitch + n)]
        to = segment * partial.shape[1] + (taps - 1 - tap if mirror else tap) * steps[0]
        for group in range(groups):
            first = to + group * per_group * steps[2]
            unpack(partial, first, (steps[1], steps[2]), (c_in, per_group), sums, group * padded, pitch)


@cpu_kernel
def _depthwise(
    start: int,
    stop: int,
    x: np.ndarray,
    g: np.ndarray,
    table: np.ndarray,
    mirror: bool,
    steps: tuple[int, int, int],
    partial: np.ndarray,
) -> None:
    (taps, rows), segments, c_out = table.shape, len(partial), g.shape[1]
    sums = np.empty(c_out, x.dtype)
    link_inputs, link_outputs = np.empty(_BLOCK, np.intp), np.empty(_BLOCK, np.intp)
    for item in range(start, stop):
        segment, tap = divmod(item, taps)
        for n in range(len(sums)):
            sums[n] = 0
        end = rows * (segment + 1) // segments
        for low in range(rows * segment // segments, end, _BLOCK):
            for r in range(compact(table, tap, low, min(low + _BLOCK, end), link_inputs, link_outputs)):
                j, i = np.uintp(link_inputs[r]), np.uintp(low + link_outputs[r])
                for c in range(c_out):
                    sums[c] += x[j, c] * g[i, c]
        for c in range(c_out):
            partial[segment, (taps - 1 - tap if mirror else tap) * steps[0] + c * steps[2]] = sums[c]
