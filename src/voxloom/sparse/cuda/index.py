"""The index of a set of sites: a hash table of their rows, with linear probing, behind a filter.

It is one int32 array, which starts as zeros: a status, a power of two of slots, and a quarter as many words of filter.
The status is all that the host may need to know of the sites: the greatest value of each field of (batch, *coords) and
the greatest complement of each, both plus 2³¹; a flag for each fault; and, of generated sites, their number.

A slot has a row in the bits that number the slots, the rest of that row's hash above them, and its sign set. Which slot
a row gets may vary from run to run; what a look-up finds does not. Each site sets one bit of the filter, next to those
of its neighbours on the last axis, so that a few reads rule out most of a window's empty voxels.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from voxloom.runtime.launch import cdiv, cuda_kernel, next_power_of_2
from voxloom.sparse.cuda.readback import read_later
from voxloom.sparse.limits import Box, DuplicateSiteError, check_box
from voxloom.sparse.window import Axes

_SIGN = tl.constexpr(-(2**31))
STATUS_WORDS = 16
_STATUS = tl.constexpr(STATUS_WORDS)
BLOCK = 128  # a lane per site: compare-and-swap has no mask
_LEAST, COUNT, _REPEATED, TOO_WIDE = map(tl.constexpr, (5, 10, 11, 12))  # places in the status


def index_sites(
    coords: torch.Tensor, batch: torch.Tensor | None, *, shape: Axes | None, batch_size: int | None
) -> tuple[torch.Tensor, ...]:
    sites = enter_sites(coords, batch)
    check_status(sites[0][:STATUS_WORDS].tolist(), coords, batch, shape, batch_size)
    return sites


def start_indexing(
    coords: torch.Tensor, batch: torch.Tensor | None, shape: Axes | None, batch_size: int | None
) -> tuple[tuple[torch.Tensor, ...], Callable[[], None]]:
    """`index_sites` for int32 sites, without waiting for the GPU. No kernel strays on sites that are not checked yet.

    Returns:
        The index, coords and batch; and a function that waits, and checks them.
    """
    sites = index, coords, batch = enter_sites(coords, batch)
    status = read_later(index[:STATUS_WORDS])
    return sites, lambda: check_status(status(), coords, batch, shape, batch_size)


def enter_sites(coords: torch.Tensor, batch: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The index of a caller's sites, with any strides, and int32 copies of them. Faults are left in the status."""
    (rows, ndim), strides = coords.shape, (*coords.stride(), 0 if batch is None else batch.stride(0))
    index, new_coords, new_batch = sites = allocate(coords, rows, ndim)
    _COPY_SITES[ndim](cdiv(rows, BLOCK), index, coords, batch, new_coords, new_batch, rows, slot_mask(index), *strides)
    return sites


def check_status(
    status: list[int], coords: torch.Tensor, batch: torch.Tensor | None, shape: Axes | None, batch_size: int | None
) -> None:
    """Raise for what the status tells of a caller's sites."""
    if status[TOO_WIDE.value]:
        low, high = _real_sites(coords, batch).aminmax(dim=0)
        check_box((low.tolist(), high.tolist()), shape, batch_size)
    if status[0] or status[_LEAST.value]:  # not all padding
        check_box(decode_box(status, coords.shape[1]), shape, batch_size)
    if status[_REPEATED.value]:
        sites, counts = _real_sites(coords, batch).unique(dim=0, return_counts=True)
        cloud, *site = sites[counts.argmax()].tolist()
        raise DuplicateSiteError.at(site, cloud)


def allocate(like: torch.Tensor, rows: int, ndim: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """An empty index, at most a quarter full once `rows` are in it, and room for their coords and batch."""
    index = like.new_zeros(STATUS_WORDS + 5 * min(next_power_of_2(rows), 2**29), dtype=torch.int32)
    return index, index.new_empty(rows, ndim), index.new_empty(rows)


def slot_mask(index: torch.Tensor) -> int:
    return (index.numel() - STATUS_WORDS) // 5 * 4 - 1


def decode_box(status: list[int], ndim: int) -> Box:
    low = [2**31 - 1 - value % 2**32 for value in status[_LEAST.value : _LEAST.value + ndim + 1]]
    return low, [value % 2**32 - 2**31 for value in status[: ndim + 1]]


def _real_sites(coords: torch.Tensor, batch: torch.Tensor | None) -> torch.Tensor:
    sites = torch.column_stack([coords.new_zeros(len(coords)) if batch is None else batch, coords])
    return sites[sites[:, 0] != -1]


@triton.jit
def field_range(index: tl.tensor, field: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    # The least and the greatest value of one of (batch, *coords), in int64. Without sites, the least is the greater.
    return (~(tl.load(index + _LEAST + field) ^ _SIGN)).to(tl.int64), (tl.load(index + field) ^ _SIGN).to(tl.int64)


@triton.jit
def _hash(site: tl.tuple, FIELDS: tl.constexpr) -> tl.tensor:
    mixed = tl.full(site[0].shape, 0, tl.int32)
    for field in tl.static_range(FIELDS):
        mixed = (mixed + site[field]) * 0x2C1B3C6D
        mixed ^= mixed >> 15 & 0x1FFFF
    mixed *= 0x297A2D39
    return mixed ^ (mixed >> 16 & 0xFFFF)


@triton.jit
def _filter_bit(index: tl.tensor, mask: tl.tensor, site: tl.tuple, NDIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    # The address of a site's word of the filter, and the number of its bit.
    bit = _hash(site, NDIM) + site[NDIM]
    return index + _STATUS + 1 + mask + (bit >> 5 & mask >> 2), bit & 31


@triton.jit
def may_hold(index: tl.tensor, mask: tl.tensor, site: tl.tuple, live: tl.tensor, NDIM: tl.constexpr) -> tl.tensor:
    # 1 for each live site that the index holds, and for a few that it does not; else 0.
    word, bit = _filter_bit(index, mask, site, NDIM)
    return tl.load(word, live, 0) >> bit & 1


@triton.jit
def _holds(
    entry: tl.tensor,
    tag: tl.tensor,
    mask: tl.tensor,
    coords: tl.tensor,
    batch: tl.tensor,
    strides: tl.tuple,
    site: tl.tuple,
    live: tl.tensor,
    NDIM: tl.constexpr,
) -> tl.tensor:
    # Whether a slot's entry is that of the site. Only a row with the same tag is read.
    # The strides are the two of `coords`, and that of `batch`.
    alike, row = live & ((entry & ~mask) == tag), (entry & mask).to(tl.int64)
    same = alike
    if batch is not None:
        same &= tl.load(batch + row * strides[2], alike, 0) == site[0]
    for axis in tl.static_range(NDIM):
        same &= tl.load(coords + row * strides[0] + axis * strides[1], alike, 0) == site[axis + 1]
    return same


@triton.jit
def probe(
    index: tl.tensor,
    mask: tl.tensor,
    coords: tl.tensor,
    batch: tl.tensor,
    site: tl.tuple,
    step: tl.tensor,
    live: tl.tensor,
    NDIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    # Takes one step of the search for each live site, a tuple of int32 (batch, *coords).
    # Returns its row or -1, and whether the search is over.
    hashed = _hash(site, NDIM + 1) | _SIGN
    entry = tl.load(index + _STATUS + (hashed + step & mask), live, 0)
    same = _holds(entry, hashed & ~mask, mask, coords, batch, (NDIM, 1, 1), site, live, NDIM)
    return tl.where(same, entry & mask, -1), same | (entry == 0)


@triton.jit
def insert(
    index: tl.tensor,
    mask: tl.tensor,
    coords: tl.tensor,
    batch: tl.tensor,
    strides: tl.tuple,
    site: tl.tuple,
    row: tl.tensor,
    live: tl.tensor,
    NDIM: tl.constexpr,
) -> None:
    # Enters the live sites, and widens the box. Unless `coords` is None, it looks out for repeats.
    place, extremes = tl.arange(0, _STATUS), tl.full((_STATUS,), _SIGN, tl.int32)
    for field in tl.static_range(NDIM + 1):
        extremes = tl.where(place == field, tl.max(tl.where(live, site[field], _SIGN)), extremes)
        extremes = tl.where(place - field == _LEAST, tl.max(tl.where(live, ~site[field], _SIGN)), extremes)
    status = index.to(tl.pointer_type(tl.uint32)) + place
    tl.atomic_max(status, (extremes ^ _SIGN).to(tl.uint32, bitcast=True), extremes != _SIGN, sem="relaxed")
    word, bit = _filter_bit(index, mask, site, NDIM)
    tl.atomic_or(word, 1 << bit, live, sem="relaxed")
    hashed = _hash(site, NDIM + 1) | _SIGN
    slot, tag = hashed & mask, hashed & ~mask
    while tl.max(live.to(tl.int32)) > 0:
        # No slot holds 1, so lanes that are done change nothing. They aim at adjacent slots, which is cheaper.
        at = index + _STATUS + tl.where(live, slot, row & mask)
        entry = tl.atomic_cas(at, tl.where(live, 0, 1).to(tl.int32), tag | row, sem="relaxed")
        live &= entry != 0
        if coords is not None:
            same = _holds(entry, tag, mask, coords, batch, strides, site, live, NDIM)
            _raise_flag(index + _REPEATED, same)
            live &= ~same
        slot = (slot + 1) & mask


@triton.jit
def _raise_flag(flag: tl.tensor, where: tl.tensor) -> None:
    tl.store(flag + tl.full(where.shape, 0, tl.int32), 1, where)


@cuda_kernel
def _copy_sites(
    index: tl.tensor,
    coords: tl.tensor,
    batch: tl.tensor,
    new_coords: tl.tensor,
    new_batch: tl.tensor,
    rows: tl.int32,
    mask: tl.int32,
    row_stride: tl.int64,
    axis_stride: tl.int64,
    batch_stride: tl.int64,
    NDIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Copies a caller's sites as int32, enters them in the index, and flags what the host must know.
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, wide = row < rows, row.to(tl.int64)
    cloud = tl.full((BLOCK,), 0, tl.int32) if batch is None else tl.load(batch + wide * batch_stride, inside, 0)
    site: tl.tuple = (cloud.to(tl.int32),)
    real, too_wide = inside & (cloud != -1), site[0] != cloud
    tl.store(new_batch + row, site[0], inside)
    for axis in tl.static_range(NDIM):
        value = tl.load(coords + wide * row_stride + axis * axis_stride, inside, 0)
        site = site + (value.to(tl.int32),)  # noqa: RUF005 (Triton has no unpacking)
        too_wide |= site[axis + 1] != value
        tl.store(new_coords + wide * NDIM + axis, site[axis + 1], inside)
    _raise_flag(index + TOO_WIDE, real & too_wide)
    insert(index, mask, coords, batch, (row_stride, axis_stride, batch_stride), site, row, real & ~too_wide, NDIM)


_COPY_SITES = {ndim: _copy_sites.variant(NDIM=ndim, BLOCK=BLOCK) for ndim in range(1, 5)}
