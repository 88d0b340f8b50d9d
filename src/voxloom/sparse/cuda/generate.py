"""Kernel maps onto every site that the inputs reach: list those sites' keys, sort out the distinct ones, and look back.

A key is a site's place in a box, counted with the last axis fastest. It is one word if it can be, else two.
"""

import math
from functools import lru_cache
from typing import Any

import torch
import triton.language as tl

from voxloom.runtime.launch import Launcher, cdiv, cuda_kernel
from voxloom.sparse.cuda.index import BLOCK, allocate, box_of, insert, slot_mask, with_box
from voxloom.sparse.cuda.lookup import look_up
from voxloom.sparse.limits import check_capacity, check_table, generated_box, site_layout
from voxloom.sparse.window import Axes, Window

_KEYS = 1024  # listed by one program


def plan_generated(
    index: torch.Tensor,
    coords: torch.Tensor,
    batch: torch.Tensor,
    *,
    window: Any,
    transposed: bool,
    shape: Axes | None,
    capacity: int | None,
) -> tuple[torch.Tensor, ...]:
    rows, ndim = coords.shape
    low, high = box = generated_box(box_of(index, ndim), Window(*window), transposed, shape)
    site_layout(box)
    sizes, unused = [max(b - a + 1, 0) for a, b in zip(low, high)], [0] * (4 - ndim)
    words = 1 if math.prod(sizes) <= 2**31 else 2
    frame = words, *low, *unused, *sizes, *unused
    choices, list_keys = _choices(window, transposed)
    keys = index.new_empty((choices * rows + 1) * words)
    list_keys(cdiv(choices * rows + 1, _KEYS), keys, coords, batch, rows, choices, *frame)
    keys = _distinct(keys) if words == 1 else _distinct(keys.view(torch.int64)).view(torch.int32)
    count = keys.shape[0] // words - 1  # the first is -1
    rows = check_capacity(count, capacity)
    check_table(math.prod(window[0]), rows)
    sites = allocate(index, rows, ndim)
    counts = count, rows, slot_mask(sites[0])
    _enter_keys(cdiv(rows, BLOCK), keys, *sites, *counts, *frame, NDIM=ndim, BLOCK=BLOCK)
    if count:
        with_box(sites[0], box)
    return *sites, look_up(index, coords, batch, *sites[1:], window, transposed=transposed)


def _distinct(keys: torch.Tensor) -> torch.Tensor:
    return torch._unique2(keys)[0]  # torch.unique, less its dispatch in Python


@lru_cache(maxsize=256)
def _choices(window: Any, transposed: bool) -> tuple[int, Launcher]:
    """How many outputs an input can feed at most, and the variant of `_list_keys`.

    Going down, input c feeds an output through the taps t with t·dilation ≡ c + padding, modulo the stride. With g the
    common divisor of those two, such taps are stride / g apart, and the first is (c + padding) / g · INVERSE.
    """
    kernel, stride, padding, dilation = window
    periods = tuple(1 if transposed else s // math.gcd(s, d) for s, d in zip(stride, dilation))
    inverses = tuple(pow(d // math.gcd(s, d), -1, period) for s, d, period in zip(stride, dilation, periods))
    constants = {"KERNEL": kernel, "STRIDE": stride, "PADDING": padding, "DILATION": dilation, "PERIOD": periods}
    constants |= {"INVERSE": inverses, "NDIM": len(kernel), "TRANSPOSED": transposed}
    return Window(*window).fan_out(transposed), _list_keys.variant(BLOCK=_KEYS, **constants)


@cuda_kernel
def _list_keys(
    keys: tl.tensor,
    coords: tl.tensor,
    batch: tl.tensor,
    rows: tl.int32,
    choices: tl.int32,
    words: tl.int32,
    low_b: tl.int64,
    low_x: tl.int64,
    low_y: tl.int64,
    low_z: tl.int64,
    low_w: tl.int64,
    size_b: tl.int64,
    size_x: tl.int64,
    size_y: tl.int64,
    size_z: tl.int64,
    size_w: tl.int64,
    KERNEL: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    DILATION: tl.constexpr,
    PERIOD: tl.constexpr,
    INVERSE: tl.constexpr,
    NDIM: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # The key of the output that each input feeds by each of its choices of tap, or -1. One more -1 ends the list.
    lows, sizes = (low_x, low_y, low_z, low_w), (size_x, size_y, size_z, size_w)
    first = tl.program_id(0) * BLOCK
    lane, left = tl.arange(0, BLOCK), rows * choices - first
    j, rest = (first + lane) // choices, (first + lane) % choices
    cloud = tl.load(batch + j, lane < left, -1)
    key, live = cloud.to(tl.int64) - low_b, cloud >= 0
    live &= (key >= 0) & (key < size_b)
    for axis in tl.static_range(NDIM):
        value = tl.load(coords + j.to(tl.int64) * NDIM + axis, live, 0).to(tl.int64)
        tap = (rest % ((KERNEL[axis] - 1) // PERIOD[axis] + 1)).to(tl.int64) * PERIOD[axis]
        rest //= (KERNEL[axis] - 1) // PERIOD[axis] + 1
        if TRANSPOSED:
            value = value * STRIDE[axis] - PADDING[axis] + tap * DILATION[axis]
        else:
            value += PADDING[axis]
            tap += (
                (value // (STRIDE[axis] // PERIOD[axis]) % PERIOD[axis] + PERIOD[axis]) * INVERSE[axis] % PERIOD[axis]
            )
            value -= tap * DILATION[axis]
            live &= (tap < KERNEL[axis]) & (value % STRIDE[axis] == 0)
            value //= STRIDE[axis]
        value -= lows[axis]
        live &= (value >= 0) & (value < sizes[axis])
        key = key * sizes[axis] + value
    key, at = tl.where(live, key, -1), keys + (first + lane).to(tl.int64) * words
    tl.store(at, key.to(tl.int32), lane <= left)
    tl.store(at + 1, (key >> 32).to(tl.int32), (lane <= left) & (words == 2))


@cuda_kernel
def _enter_keys(
    keys: tl.tensor,
    index: tl.tensor,
    coords: tl.tensor,
    batch: tl.tensor,
    count: tl.int32,
    rows: tl.int32,
    mask: tl.int32,
    words: tl.int32,
    low_b: tl.int64,
    low_x: tl.int64,
    low_y: tl.int64,
    low_z: tl.int64,
    low_w: tl.int64,
    size_b: tl.int64,
    size_x: tl.int64,
    size_y: tl.int64,
    size_z: tl.int64,
    size_w: tl.int64,
    NDIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Row i is the site of keys[i + 1], and from `count` on, padding.
    lows, sizes = (low_x, low_y, low_z, low_w), (size_x, size_y, size_z, size_w)
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    site: tl.tuple = ()
    real, at = row < count, keys + (row + 1).to(tl.int64) * words
    rest = tl.load(at + 1, real & (words == 2), 0).to(tl.int64) << 32 | tl.load(at, real, 0).to(tl.uint32).to(tl.int64)
    for axis in tl.static_range(NDIM - 1, -1, -1):
        size = tl.maximum(sizes[axis], 1)
        site = (tl.where(real, rest % size + lows[axis], 0).to(tl.int32),) + site  # noqa: RUF005 (no unpacking)
        rest //= size
        tl.store(coords + row.to(tl.int64) * NDIM + axis, site[0], row < rows)
    site = (tl.where(real, rest + low_b, -1).to(tl.int32),) + site  # noqa: RUF005
    tl.store(batch + row, site[0], row < rows)
    insert(index, mask, None, None, site, row, real, NDIM)
