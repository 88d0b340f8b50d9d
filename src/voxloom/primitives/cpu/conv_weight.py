"""The gradient of a convolution in its weight: a GEMM per tap, over that tap's links."""

import numpy as np

from voxloom.primitives.cpu.taps import compact
from voxloom.primitives.cpu.tile import SPARE_ROWS, aligned, multiply, panel_width
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.simd import lanes, load, prefetch, store
from voxloom.runtime.threads import parallel

_BLOCK = 2048  # output rows whose links are listed at once
_CHUNK = 128  # links packed at once: the depth of a panel
_PARTIAL_BYTES = 8 << 20


def conv_weight(
    x: np.ndarray, g: np.ndarray, table: np.ndarray, pairs: None, *, groups: int, mirror: bool
) -> tuple[np.ndarray]:
    # Rows are cut into segments by size alone, never by thread count. Each (segment, tap) has its own partial sum.
    (taps, rows), depth, channels = table.shape, x.shape[1] // groups, g.shape[1]
    per_group, width = channels // groups, panel_width(x)
    depthwise = depth == per_group == 1
    padded = 1 if depthwise else -(-per_group // width) * width
    segments = max(1, min(rows // _BLOCK, 64, _PARTIAL_BYTES // (taps * depth * groups * padded * x.itemsize + 1)))
    partial = np.empty((segments, taps, depth, groups, padded), x.dtype)
    grain = 1 + 4_000_000 * segments // ((rows + 1) * (depth + 8) * (channels + 8))
    parallel(_depthwise if depthwise else _dense, segments * taps, x, g, table, partial, grain=grain)
    dw = (partial[0] if segments == 1 else partial.sum(0))[:: -1 if mirror else 1, :, :, :per_group]
    return (np.require(dw, requirements="C").reshape(-1).reshape(taps, depth, channels),)


@cpu_kernel
def _dense(start: int, stop: int, x: np.ndarray, g: np.ndarray, table: np.ndarray, partial: np.ndarray) -> None:
    # sums[c, n] += Σ over a chunk of links (j, i) of x[j, c] · g[i, n]. The chunk's rows of x are copied side by
    # side and those of g packed into panels, so that the tile's rows are input channels and its depth is links.
    segments, taps, depth, groups, padded = partial.shape
    rows, inputs, per_group = table.shape[1], x.shape[1], g.shape[1] // groups
    half, width, pitch = lanes(x), 2 * lanes(x), groups * padded + 16
    step = (inputs + 15) // 32 * 32 + 16  # an odd number of cache lines
    sums = np.empty((depth + 1) * pitch + 16, x.dtype)
    left, right = np.empty(_CHUNK * step, x.dtype), np.zeros(groups * padded * _CHUNK + 16, x.dtype)
    link_inputs, link_outputs = np.empty(_BLOCK, np.intp), np.empty(_BLOCK, np.intp)
    sources, targets = np.empty(depth + SPARE_ROWS, np.intp), np.empty(depth + SPARE_ROWS, np.intp)
    origin, panels = aligned(sums), aligned(right)
    for c in range(depth + SPARE_ROWS):
        sources[c], targets[c] = c if c < depth else 0, origin + min(c, depth) * pitch
    for item in range(start, stop):
        segment, tap = divmod(item, taps)
        for n in range(len(sums)):
            sums[n] = 0
        end = rows * (segment + 1) // segments
        for low in range(rows * segment // segments, end, _BLOCK):
            count = compact(table, tap, low, min(low + _BLOCK, end), link_inputs, link_outputs)
            for first in range(0, count, _CHUNK):
                links = min(_CHUNK, count - first)
                for k in range(links):
                    ahead = min(first + k + 4, count - 1)
                    for c in range(0, inputs, 16):
                        prefetch(x, link_inputs[ahead] * inputs + c)
                    for n in range(0, g.shape[1], 16):
                        prefetch(g, (low + link_outputs[ahead]) * g.shape[1] + n)
                    j, i = link_inputs[first + k], low + link_outputs[first + k]
                    for c in range(0, inputs - half + 1, half):
                        store(left, k * step + c, load(x, j * inputs + c))
                    for c in range(inputs - inputs % half, inputs):
                        left[k * step + c] = x[j, c]
                    for group in range(groups):
                        for n in range(0, per_group, width):
                            at, column = panels + (group * padded + n) * _CHUNK + k * width, group * per_group + n
                            if n + width <= per_group:
                                store(right, at, load(g, i * g.shape[1] + column))
                                store(right, at + half, load(g, i * g.shape[1] + column + half))
                            else:
                                for c in range(per_group - n):
                                    right[at + c] = g[i, column + c]
                for group in range(groups):
                    for n in range(group * padded, (group + 1) * padded, width):
                        panel = panels + n * _CHUNK
                        multiply(left, sources, group * depth, step, right, panel, links, sums, targets, n, 0, depth)
        for c in range(depth):
            for n in range(0, groups * padded, half):
                store(partial, (item * depth + c) * groups * padded + n, load(sums, origin + c * pitch + n))


@cpu_kernel
def _depthwise(start: int, stop: int, x: np.ndarray, g: np.ndarray, table: np.ndarray, partial: np.ndarray) -> None:
    segments, taps, _, channels, _ = partial.shape
    rows, sums = table.shape[1], np.empty(channels, x.dtype)
    link_inputs, link_outputs = np.empty(_BLOCK, np.intp), np.empty(_BLOCK, np.intp)
    for item in range(start, stop):
        segment, tap = divmod(item, taps)
        for c in range(channels):
            sums[c] = 0
        end = rows * (segment + 1) // segments
        for low in range(rows * segment // segments, end, _BLOCK):
            for r in range(compact(table, tap, low, min(low + _BLOCK, end), link_inputs, link_outputs)):
                j, i = np.uintp(link_inputs[r]), np.uintp(low + link_outputs[r])
                for c in range(channels):
                    sums[c] += x[j, c] * g[i, c]
        for c in range(channels):
            partial[segment, tap, 0, c, 0] = sums[c]
