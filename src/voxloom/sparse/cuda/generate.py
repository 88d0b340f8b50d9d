"""Kernel maps onto every site that the inputs reach: collect those sites' keys in a hash set, sort them, and look back.

The box that lays out the keys is worked out on the device, so only the number of sites need reach the host; and given
a capacity, not even that. The work lies in one int64 array, which starts as zeros: a summary, the distinct keys, and
the slots of the set. Keys are stored with their sign set, so that an unused place is told by its 0, and sorts last.
"""

import math
from functools import lru_cache

import torch
import triton
import triton.language as tl

from voxloom.keys.cuda.fields import field_bits, pop_field, push_field
from voxloom.keys.cuda.sorting import sort_keys
from voxloom.runtime.launch import Launcher, cdiv, cuda_kernel, next_power_of_2
from voxloom.sparse.counting import most_generated
from voxloom.sparse.cuda.index import (
    BLOCK,
    COUNT,
    STATUS_WORDS,
    TOO_WIDE,
    allocate,
    decode_box,
    field_range,
    insert,
    slot_mask,
)
from voxloom.sparse.cuda.lookup import look_up
from voxloom.sparse.limits import KEY_BITS, check_capacity, check_table, generated_box, site_layout
from voxloom.sparse.window import Axes, Window

Sites = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # index, coords and batch

_SIGN, _KEY_BITS = tl.constexpr(-(2**63)), tl.constexpr(KEY_BITS)
# The summary has the number of keys, their bits in all, and each field's least value and bits. Then come the keys.
_TOTAL_BITS, _LOWS, _BITS, _KEYS = map(tl.constexpr, (1, 2, 7, 16))


def plan_generated(
    index: torch.Tensor,
    coords: torch.Tensor,
    batch: torch.Tensor,
    *,
    window: Window,
    transposed: bool,
    shape: Axes | None,
    capacity: int | None,
) -> tuple[torch.Tensor, ...]:
    work = _collect((index, coords, batch), window, transposed, shape, 0)
    count, bits = work[:2].tolist()
    if bits > KEY_BITS:
        site_layout(
            generated_box(decode_box(index[:STATUS_WORDS].tolist(), coords.shape[1]), window, transposed, shape)
        )
    rows = check_capacity(count, capacity)
    check_table(math.prod(window.kernel), rows)
    keys = sort_keys(work[_KEYS.value : _KEYS.value + count], narrow=bits < 32)
    return _finish((index, coords, batch), work, keys, rows, window, transposed)


def start_generating(
    sites: Sites, window: Window, transposed: bool, shape: Axes | None, capacity: int
) -> tuple[torch.Tensor, ...]:
    """`plan_generated` without a wait. The result is right if `generated_count` finds no more than `capacity` in it."""
    work = _collect(sites, window, transposed, shape, capacity)
    keys = sort_keys(work[_KEYS.value : _KEYS.value + capacity])
    return _finish(sites, work, keys, capacity, window, transposed)


def generated_count(status: list[int]) -> int | None:
    """How many sites there are or would have been, or None if their keys do not fit."""
    return None if status[TOO_WIDE.value] else status[COUNT.value]


def _collect(sites: Sites, window: Window, transposed: bool, shape: Axes | None, capacity: int) -> torch.Tensor:
    (rows, ndim), block = sites[1].shape, BLOCK if sites[1].is_cuda else 1024  # the interpreter pays by the program
    choices, launch = _variant(window, transposed, block)
    most = most_generated(rows * choices, math.prod(window.kernel))
    room, slots = max(most, capacity), next_power_of_2(most + most // 4 + 1)
    work = sites[0].new_zeros(_KEYS.value + room + slots, dtype=torch.int64)
    sizes = *(shape or (0,) * ndim), *(0,) * (4 - ndim)
    launch(cdiv(rows * choices, block), work, *sites, rows, choices, room, slots - 1, *sizes)
    return work


def _finish(
    inputs: Sites,
    work: torch.Tensor,
    keys: torch.Tensor,
    rows: int,
    window: Window,
    transposed: bool,
) -> tuple[torch.Tensor, ...]:
    index, coords, batch = allocate(work, rows, len(window.kernel))
    launch = _ENTER_KEYS[len(window.kernel)]
    launch(cdiv(rows, BLOCK), work, keys, index, coords, batch, rows, slot_mask(index))
    return index, coords, batch, look_up(*inputs, coords, batch, window, transposed=transposed)


@lru_cache(maxsize=256)
def _variant(window: Window, transposed: bool, block: int) -> tuple[int, Launcher]:
    """How many outputs an input can feed at most, and the variant of `_collect_keys`.

    Going down, input c feeds an output through the taps t with t·dilation ≡ c + padding, modulo the stride. With g the
    common divisor of those two, such taps are stride / g apart, and the first is (c + padding) / g · INVERSE.
    """
    kernel, stride, padding, dilation = window
    periods = tuple(1 if transposed else s // math.gcd(s, d) for s, d in zip(stride, dilation))
    inverses = tuple(pow(d // math.gcd(s, d), -1, period) for s, d, period in zip(stride, dilation, periods))
    constants = {"KERNEL": kernel, "STRIDE": stride, "PADDING": padding, "DILATION": dilation, "PERIOD": periods}
    launch = _collect_keys.variant(**constants, INVERSE=inverses, NDIM=len(kernel), TRANSPOSED=transposed, BLOCK=block)
    return window.fan_out(transposed), launch


@triton.jit
def _floor_divide(value: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    return (value - (value % DIVISOR + DIVISOR) % DIVISOR) // DIVISOR


@triton.jit
def _output_range(
    low: tl.tensor,
    high: tl.tensor,
    size: tl.tensor,
    REACH: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    # One axis of `generated_box`. A size of 0 stands for no shape.
    if TRANSPOSED:
        low, high = low * STRIDE - PADDING, high * STRIDE - PADDING + REACH
    else:
        low, high = -_floor_divide(-low - PADDING + REACH, STRIDE), _floor_divide(high + PADDING, STRIDE)
    return tl.where(size > 0, tl.maximum(low, 0), low), tl.where(size > 0, tl.minimum(high, size - 1), high)


@triton.jit
def _add_to_set(slots: tl.tensor, mask: tl.tensor, key: tl.tensor, live: tl.tensor, lane: tl.tensor) -> tl.tensor:
    # Returns which of the live lanes were the first to bring their key.
    slot, first = (key ^ key >> 32) * 0x2545F4914F6CDD1D >> 32 & mask, live & ~live
    while tl.max(live.to(tl.int32)) > 0:
        # No slot holds 1, so lanes that are done change nothing. They aim at adjacent slots, which is cheaper.
        at = slots + tl.where(live, slot, lane & mask)
        entry = tl.atomic_cas(at, tl.where(live, 0, 1).to(tl.int64), key, sem="relaxed")
        first |= live & (entry == 0)
        live &= (entry != 0) & (entry != key)
        slot = (slot + 1) & mask
    return first


@cuda_kernel
def _collect_keys(
    work: tl.tensor,
    index: tl.tensor,
    coords: tl.tensor,
    batch: tl.tensor,
    rows: tl.int32,
    choices: tl.int32,
    room: tl.int64,
    mask: tl.int64,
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
    # A lane finds the output that one input feeds by one of its choices of tap. The order of the keys may vary.
    sizes, leader = (size_x, size_y, size_z, size_w), tl.program_id(0) == 0
    start, lane = tl.program_id(0) * BLOCK, tl.arange(0, BLOCK)
    j, rest = (start + lane) // choices, (start + lane) % choices
    cloud = tl.load(batch + j, lane < rows * choices - start, -1)
    low, high = field_range(index, 0)
    key, live, total, any_site = cloud.to(tl.int64) - low, cloud >= 0, field_bits(low, high), low <= high
    tl.store(work + _LOWS, low, leader)
    for axis in tl.static_range(NDIM):
        value = tl.load(coords + j.to(tl.int64) * NDIM + axis, live, 0).to(tl.int64)
        tap = (rest % ((KERNEL[axis] - 1) // PERIOD[axis] + 1)).to(tl.int64) * PERIOD[axis]
        rest //= (KERNEL[axis] - 1) // PERIOD[axis] + 1
        if TRANSPOSED:
            value = value * STRIDE[axis] - PADDING[axis] + tap * DILATION[axis]
        else:
            value += PADDING[axis]
            phase = value // (STRIDE[axis] // PERIOD[axis]) % PERIOD[axis] + PERIOD[axis]
            tap += phase * INVERSE[axis] % PERIOD[axis]
            value -= tap * DILATION[axis]
            live &= (tap < KERNEL[axis]) & (value % STRIDE[axis] == 0)
            value //= STRIDE[axis]
        low, high = field_range(index, axis + 1)
        low, high = _output_range(
            low, high, sizes[axis], (KERNEL[axis] - 1) * DILATION[axis], STRIDE[axis], PADDING[axis], TRANSPOSED
        )
        bits = field_bits(low, high)
        total += tl.where((low < -(2**31)) | (high > 2**31 - 1), 64, bits)
        key, live = push_field(key, value, low, bits), live & (value >= low) & (value <= high)
        tl.store(work + _LOWS + 1 + axis, low, leader)
        tl.store(work + _BITS + 1 + axis, bits, leader)
    tl.store(work + _TOTAL_BITS, total, leader & any_site)
    key |= _SIGN
    first = _add_to_set(work + _KEYS + room, mask, key, live & (total <= _KEY_BITS), start + lane).to(tl.int32)
    place = tl.atomic_add(work, tl.sum(first).to(tl.int64), sem="relaxed") + tl.cumsum(first, 0) - 1
    tl.store(work + _KEYS + place, key, (first != 0) & (place < room))


@cuda_kernel
def _enter_keys(
    work: tl.tensor,
    keys: tl.tensor,
    index: tl.tensor,
    coords: tl.tensor,
    batch: tl.tensor,
    rows: tl.int32,
    mask: tl.int32,
    NDIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Row i is the site of the i-th of the sorted keys, and past the last of those, padding.
    row, count = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.load(work)
    site: tl.tuple = ()
    real = (row < count) & (row < rows)
    rest = tl.load(keys + row, real, 0) & (2**63 - 1)
    for axis in tl.static_range(NDIM - 1, -1, -1):
        rest, value = pop_field(rest, tl.load(work + _LOWS + 1 + axis), tl.load(work + _BITS + 1 + axis))
        site = (tl.where(real, value, 0).to(tl.int32),) + site  # noqa: RUF005 (Triton has no unpacking)
        tl.store(coords + row.to(tl.int64) * NDIM + axis, site[0], row < rows)
    site = (tl.where(real, rest + tl.load(work + _LOWS), -1).to(tl.int32),) + site  # noqa: RUF005
    tl.store(batch + row, site[0], row < rows)
    insert(index, mask, None, None, None, site, row, real, NDIM)
    if tl.program_id(0) == 0:
        tl.store(index + COUNT, count)
        tl.store(index + TOO_WIDE, tl.load(work + _TOTAL_BITS) > _KEY_BITS)


_ENTER_KEYS = {ndim: _enter_keys.variant(NDIM=ndim, BLOCK=BLOCK) for ndim in range(1, 5)}
