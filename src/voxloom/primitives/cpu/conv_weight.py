"""The gradient of a convolution in its weight: a GEMM per tap, over that tap's links."""

import numpy as np

from voxloom.primitives.cpu.skipping import SLAB, column_mask, low_bits, mark_columns, multiply_nonzero, skipping_width
from voxloom.primitives.cpu.taps import compact
from voxloom.primitives.cpu.tile import SPARE_ROWS, aligned, multiply, panel_width, prefetch_span
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.runtime.tracing import Memory, Value, lanes, traced

_SEGMENT = 2048  # the fewest output rows that get a partial sum of their own
_BLOCK = 4096  # output rows whose links are listed at once
_CHUNK = 128  # links packed at once: the depth of a panel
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
    per_group, width, skipping = c_out // groups, panel_width(x), skipping_width(x, table, c_out, groups)
    depthwise = c_in == per_group == 1
    padded = 1 if depthwise else -(-per_group // width) * width
    segments = max(1, min(rows // _SEGMENT, 64, _PARTIAL_BYTES // (taps * c_in * groups * padded * x.itemsize + 1)))
    partial = np.empty((segments, taps, c_in, groups, padded), x.dtype)
    grain = 1 + 4_000_000 * segments // ((rows + 1) * (c_in + 8) * (c_out + 8))
    if depthwise:
        parallel(_depthwise, segments * taps, x, g, table, partial, grain=grain)
    else:
        parallel(_pack_multiply, segments * taps, x, g, table, skipping or None, partial, grain=grain)
    dw = (partial[0] if segments == 1 else partial.sum(0))[:: -1 if mirror else 1, :, :, :per_group]
    return (np.require(dw, requirements="C").reshape(-1).reshape(taps, c_in, c_out),)


@traced
def _copy_two_vectors(source: Memory, at: Value, target: Memory, to: Value) -> None:
    target[to] = source.run(at, 2 * source.lanes)


@traced
def _add_two_vectors(sums: Memory, at: Value, to: Value) -> None:
    sums[to] = sums.run(to, 2 * sums.lanes) + sums.run(at, 2 * sums.lanes)


@cpu_inline
def _copy_rows(
    source: np.ndarray, rows: np.ndarray, first: int, links: int, column: int, count: int, target: np.ndarray, step: int
) -> None:
    """Copy `count` columns of the rows that are listed from `first` on, `step` apart from a cache line on."""
    at, whole = aligned(target), count - count % (2 * lanes(source))
    for n in range(0, whole, 2 * lanes(source)):
        for k in range(links):
            row = rows[np.uintp(first + k)] * source.shape[1] + column
            _copy_two_vectors(source, row + n, target, at + k * step + n)
    for n in range(whole, count):
        for k in range(links):
            target[np.uintp(at + k * step + n)] = source[np.uintp(rows[np.uintp(first + k)]), np.uintp(column + n)]


@cpu_kernel
def _pack_multiply(
    start: int, stop: int, x: np.ndarray, g: np.ndarray, table: np.ndarray, skipping: int | None, partial: np.ndarray
) -> None:
    # sums[c, n] += Σ over a chunk of links (j, i) of x[j, c] · g[i, n]. The chunk's rows of x are copied side by
    # side and those of g packed into panels, so that the tile's rows are input channels and its depth is links.
    # `skipping` is the width of the panels if the zeros of x are left out. The spare row of sums then takes Σ 0 · g,
    # and is added to the others, so that no inf or NaN is lost. Before each tile, `each` of the next chunk's
    # links are prefetched.
    segments, taps, c_in, groups, padded = partial.shape
    rows, inputs, c_out = table.shape[1], x.shape[1], g.shape[1]
    width, chunk, each = (2 * lanes(x), _CHUNK, 3) if skipping is None else (skipping, SLAB, 1)
    per_group, pitch, step = c_out // groups, groups * padded + 16, (inputs + 16) // 32 * 32 + 16  # odd cache lines
    sums, masks = np.empty((c_in + 1) * pitch + 16, x.dtype), np.empty((2, step), np.uint32)
    left, right = np.zeros(chunk * step + 16, x.dtype), np.zeros(chunk * width + 16, x.dtype)
    link_inputs, link_outputs = np.empty(_BLOCK, np.intp), np.empty(_BLOCK, np.intp)
    sources, targets = np.empty(c_in + SPARE_ROWS, np.intp), np.empty(c_in + SPARE_ROWS, np.intp)
    origin, copies, panels = aligned(sums), aligned(left), aligned(right)
    for c in range(c_in + SPARE_ROWS):
        sources[c], targets[c] = copies + (c if c < c_in else 0), origin + min(c, c_in) * pitch
    for item in range(start, stop):
        segment, tap = divmod(item, taps)
        for n in range(len(sums)):
            sums[n] = 0
        end = rows * (segment + 1) // segments
        for low in range(rows * segment // segments, end, _BLOCK):
            count = compact(table, tap, low, min(low + _BLOCK, end), link_inputs, link_outputs)
            for k in range(count):
                link_outputs[k] += low
            for first in range(0, count, chunk):
                links, ahead, last = min(chunk, count - first), first + chunk, min(first + 2 * chunk, count)
                _copy_rows(x, link_inputs, first, links, 0, inputs, left, step)
                if skipping is not None:
                    mark_columns(left, copies, step, links, c_in, masks)
                for n in range(0, groups * padded, width):
                    group, column = divmod(n, padded)
                    taken, c = min(width, per_group - column), 0
                    _copy_rows(g, link_outputs, first, links, group * per_group + column, taken, right, width)
                    while c < c_in + (skipping is not None):
                        for k in range(np.uintp(ahead), np.uintp(min(ahead + each, last))):
                            prefetch_span(x, link_inputs[k] * inputs, inputs)
                            prefetch_span(g, link_outputs[k] * c_out, c_out)
                        ahead += each
                        if skipping is None:
                            at = group * c_in
                            c += multiply(left, sources, at, step, right, panels, links, sums, targets, n, c, c_in - c)
                        else:
                            mask = column_mask(masks, c) if c < c_in else low_bits(links)
                            multiply_nonzero(left, copies + c, step, mask, right, panels, width, sums, targets[c] + n)
                            c += 1
        for c in range(c_in):
            for n in range(0, groups * padded, 2 * lanes(x)):
                if skipping is not None:
                    _add_two_vectors(sums, targets[c_in] + n, targets[c] + n)
                _copy_two_vectors(sums, targets[c] + n, partial, (item * c_in + c) * groups * padded + n)


@cpu_kernel
def _depthwise(start: int, stop: int, x: np.ndarray, g: np.ndarray, table: np.ndarray, partial: np.ndarray) -> None:
    segments, taps, _, c_out, _ = partial.shape
    rows, sums = table.shape[1], np.empty(c_out, x.dtype)
    link_inputs, link_outputs = np.empty(_BLOCK, np.intp), np.empty(_BLOCK, np.intp)
    for item in range(start, stop):
        segment, tap = divmod(item, taps)
        for c in range(c_out):
            sums[c] = 0
        end = rows * (segment + 1) // segments
        for low in range(rows * segment // segments, end, _BLOCK):
            for r in range(compact(table, tap, low, min(low + _BLOCK, end), link_inputs, link_outputs)):
                j, i = np.uintp(link_inputs[r]), np.uintp(low + link_outputs[r])
                for c in range(c_out):
                    sums[c] += x[j, c] * g[i, c]
        for c in range(c_out):
            partial[segment, tap, 0, c, 0] = sums[c]
