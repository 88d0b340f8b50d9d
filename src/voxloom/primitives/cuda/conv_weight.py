"""The gradient of a convolution in its weight: a GEMM per tap, over that tap's links.

It is split-K: the links of all taps are cut into splits of equal length, so that rare and common taps load the GPU
alike. Each split has its own partial sum, and a second kernel adds up those of each tap, in order.
"""

import math
from functools import lru_cache

import torch
import triton
import triton.language as tl

from voxloom.primitives.cuda import tiles
from voxloom.primitives.cuda.conv import aligned, row_offsets, wrapped
from voxloom.primitives.cuda.taps import pair_taps
from voxloom.runtime.launch import Launcher, cdiv, cuda_kernel, next_power_of_2

_GRAIN = tl.constexpr(128)  # a split's length is a multiple of this
_SHORTEST = 1024  # links that are worth a split of their own
_SIDE = 16  # of the square of a tap's weights that one program adds up
_MOST_TAPS = 1024  # in one launch, as each program holds a count for every tap


def conv_weight(
    x: torch.Tensor,
    g: torch.Tensor,
    table: torch.Tensor,
    pairs: torch.Tensor | None,
    weight: torch.Tensor | None = None,
    *,
    groups: int,
    mirror: bool,
) -> tuple[torch.Tensor]:
    (taps, rows), c_in, channels, dtype = table.shape, x.shape[1] // groups, g.shape[1], x.dtype
    dw = x.new_empty(taps, c_in, channels) if weight is None else torch.empty_like(weight)
    if not rows * c_in * channels:
        return (dw.zero_(),)
    if taps > _MOST_TAPS:
        whole = torch.cat(
            [conv_weight(x, g, part, None, groups=groups, mirror=False)[0] for part in table.split(_MOST_TAPS)]
        )
        return (dw.copy_(whole.flip(0) if mirror else whole),)
    if pairs is None:
        (pairs,) = pair_taps(table)
    c_out = channels // groups
    multiply, add, panels, programs = _layout(taps, c_in, c_out, groups, dtype, tiles.precision(dtype), x.get_device())
    splits = max(min(programs // panels, cdiv(taps * rows, _SHORTEST) + taps), 2 * taps)
    partial = x.new_empty(splits, c_in, channels, dtype=torch.float64 if dtype is torch.float64 else torch.float32)
    counts = taps, pairs.shape[0] // (rows + 1), splits
    multiply(splits * panels, x, g, table, pairs, partial, rows, *counts, c_in, c_out, groups)
    add(
        taps * cdiv(c_in, _SIDE) * cdiv(channels, _SIDE),
        partial,
        pairs,
        dw,
        *counts,
        c_in,
        channels,
        *dw.stride(),
        int(mirror),
    )
    return (dw,)


@lru_cache(maxsize=1024)
def _layout(
    taps: int, c_in: int, c_out: int, groups: int, dtype: torch.dtype, precision: str, device: int
) -> tuple[Launcher, Launcher, int, int]:
    """What a launch owes to the layer alone: the two kernels, and the programs per split and wanted in all."""
    depthwise, precision = c_in == c_out == 1, tiles.supported(precision, device)
    if depthwise:
        tile, programs = tiles.Tile(1, min(next_power_of_2(groups), 64), 64, 4, 1), 1024
        panels, align = cdiv(groups, tile.n), math.gcd(groups, 8)
    else:
        tile, programs = tiles.weight_tile(c_in, c_out, dtype, precision, device)
        panels, align = groups * cdiv(c_in, tile.m) * cdiv(c_out, tile.n), math.gcd(c_in, c_out, 8)
    constants = {
        "M": tile.m,
        "N": tile.n,
        "K": tile.k,
        "DEPTHWISE": depthwise,
        "ALIGN": align,
        "PRECISION": precision,
        "num_warps": tile.warps,
        "num_stages": 3 * tile.buffers - 2,  # Triton shares the stages between outputs, inputs and rows
    }
    padded = max(next_power_of_2(taps), 32)
    add = _add_splits.variant(TAPS_POW2=padded, SIDE=_SIDE)
    return _split_k.variant(TAPS_POW2=padded, **constants), add, panels, programs


@triton.jit
def _split_sizes(
    pairs: tl.tensor, taps: tl.tensor, listed: tl.tensor, splits: tl.tensor, TAPS_POW2: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    # The length of a split, and how many splits each tap has. Each tap's last may be short, so `splits` suffice.
    slot = tl.arange(0, TAPS_POW2)
    counts = tl.load(pairs + tl.where(slot < listed, slot, taps - 1 - slot), slot < taps, 0)
    length = (tl.sum(counts.to(tl.int64)) // (splits - taps) // _GRAIN + 1).to(tl.int32) * _GRAIN
    return length, tl.cdiv(counts, length)


@triton.jit
def _links(outputs: tl.tensor, inputs: tl.tensor, real: tl.tensor, swapped: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # The input and the output of each link. Past the `listed` taps, those of the mirrored tap are read `swapped`.
    i = tl.load(outputs, real, 0)
    j = tl.load(inputs + i, real, 0)
    return tl.where(swapped, i, j), tl.where(swapped, j, i)


@cuda_kernel
def _split_k(
    x: tl.tensor,
    g: tl.tensor,
    table: tl.pi32_t,
    pairs: tl.tensor,
    partial: tl.tensor,
    rows: tl.int64,
    taps: tl.int32,
    listed: tl.int32,
    splits: tl.int32,
    c_in: tl.int32,
    c_out: tl.int32,
    groups: tl.int32,
    TAPS_POW2: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    DEPTHWISE: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    # partial[split, m, n] = Σ over the split's links (j, i) of x[j, m] · g[i, n], for m and n of one group.
    SUM: tl.constexpr = partial.dtype.element_ty
    panels = tl.num_programs(0) // splits
    split, panel = tl.program_id(0) // panels, tl.program_id(0) % panels
    length, shares = _split_sizes(pairs, taps, listed, splits, TAPS_POW2)
    before = tl.cumsum(shares, 0) <= split
    tap = tl.sum(before.to(tl.int32))
    if tap >= taps:
        return
    start = (split - tl.sum(tl.where(before, shares, 0))) * length
    swapped, tap = tap >= listed, tl.where(tap < listed, tap, taps - 1 - tap)
    count = tl.minimum(tl.load(pairs + tap) - start, length)
    outputs, inputs, k = pairs + listed + tap * rows + start, table + tap * rows, tl.arange(0, K)
    if DEPTHWISE:
        channels, c = aligned(groups, ALIGN).to(tl.int64), panel * N + tl.arange(0, N)
        products = tl.zeros((K, N), SUM)
        for first in range(0, count, K):
            real = first + k < count
            j, i = _links(outputs + first + k, inputs, real, swapped)
            mask = real[:, None] & (c < channels)[None, :]
            a = tl.load(x + j[:, None] * channels + c[None, :], mask, 0.0)
            products += a.to(SUM) * tl.load(g + i[:, None] * channels + c[None, :], mask, 0.0).to(SUM)
        tl.store(partial + split * channels + c, tl.sum(products, 0), c < channels)
    else:
        c_in, c_out = aligned(c_in, ALIGN), aligned(c_out, ALIGN)
        across, group, panel = tl.cdiv(c_out, N), panel // (panels // groups), panel % (panels // groups)
        m, n = panel // across * M + tl.arange(0, M), panel % across * N + tl.arange(0, N)
        x, g = x + group * c_in + wrapped(m, c_in, ALIGN), g + group * c_out + wrapped(n, c_out, ALIGN)
        sums = tl.zeros((M, N), SUM)
        for first in range(0, count, K):
            real = first + k < count
            j, i = _links(outputs + first + k, inputs, real, swapped)
            a = tl.load(x[None, :] + row_offsets(j, groups * c_in), real[:, None], 0.0)
            b = tl.load(g[None, :] + row_offsets(i, groups * c_out), real[:, None], 0.0)
            sums = tl.dot(tl.trans(a), b, sums, input_precision=PRECISION, out_dtype=SUM)
        at = (split.to(tl.int64) * c_in + m[:, None]) * (groups * c_out) + group * c_out + n[None, :]
        tl.store(partial + at, sums, (m < c_in)[:, None] & (n < c_out)[None, :])


@cuda_kernel
def _add_splits(
    partial: tl.tensor,
    pairs: tl.tensor,
    dw: tl.tensor,
    taps: tl.int32,
    listed: tl.int32,
    splits: tl.int32,
    c_in: tl.int32,
    channels: tl.int32,
    tap_stride: tl.int64,
    in_stride: tl.int64,
    out_stride: tl.int64,
    mirror: tl.int32,
    TAPS_POW2: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    # A program owns a square of one tap's weights, so that it writes whole sectors whichever way those lie.
    tap, square, lane = tl.program_id(0) % taps, tl.program_id(0) // taps, tl.arange(0, SIDE * SIDE)
    across = tl.cdiv(channels, SIDE)
    m, n = square // across * SIDE + lane // SIDE, square % across * SIDE + lane % SIDE
    inside, size = (m < c_in) & (n < channels), c_in.to(tl.int64) * channels
    _, shares = _split_sizes(pairs, taps, listed, splits, TAPS_POW2)
    slot = tl.arange(0, TAPS_POW2)
    stop = tl.sum(tl.where(slot <= tap, shares, 0))
    sums = tl.zeros((SIDE * SIDE,), partial.dtype.element_ty)
    for first in range(tl.sum(tl.where(slot < tap, shares, 0)), stop, 8):
        for step in tl.static_range(8):
            sums += tl.load(partial + (first + step) * size + (m * channels + n), inside & (first + step < stop), 0.0)
    dw += tl.where(mirror != 0, taps - 1 - tap, tap) * tap_stride
    tl.store(dw + m * in_stride + n * out_stride, sums.to(dw.dtype.element_ty), inside)
