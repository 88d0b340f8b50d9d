"""The index of a set of sites: a hash table of their rows, with linear probing.

It is one int32 array, which starts as `EMPTY` throughout: a header, then a power of two of slots. The header has the
greatest value of each field of (batch, *coords), the greatest complement of each, and flags. A slot has a row in the
bits that number the slots, and the rest of that row's hash above them. Which slot a row gets may vary from run to run;
what a look-up finds does not.
"""

import torch
import triton
import triton.language as tl

from voxloom.runtime.launch import cdiv, cuda_kernel, next_power_of_2
from voxloom.sparse.limits import Box, DuplicateSiteError, check_box
from voxloom.sparse.window import Axes

EMPTY = tl.constexpr(-(2**31))
HEADER = tl.constexpr(16)
BLOCK = 128  # a lane per site: compare-and-swap has no mask
_LEAST, _PADDED, _REPEATED, _TOO_WIDE = map(tl.constexpr, (5, 10, 11, 12))  # places in the header
_FLAGS = slice(_PADDED.value, _TOO_WIDE.value + 1)


def index_sites(
    coords: torch.Tensor, batch: torch.Tensor | None, *, shape: Axes | None, batch_size: int | None
) -> tuple[torch.Tensor, ...]:
    rows, ndim = coords.shape
    index, new_coords, new_batch = allocate(coords, rows, ndim)
    arrays = index, coords, batch, new_coords, new_batch
    _copy_sites(cdiv(rows, BLOCK), *arrays, rows, slot_mask(index), NDIM=ndim, BLOCK=BLOCK, num_warps=BLOCK // 32)
    header = index[: HEADER.value].tolist()
    padded, repeated, too_wide = header[_FLAGS]
    box = _decode_box(header, ndim)
    if too_wide > 0:
        low, high = _real_sites(coords, batch).aminmax(dim=0)
        check_box((low.tolist(), high.tolist()), shape, batch_size)
    if header[0] > EMPTY.value or header[_LEAST.value] > EMPTY.value:  # not all padding
        check_box(box, shape, batch_size)
    if repeated > 0:
        sites, counts = _real_sites(coords, batch).unique(dim=0, return_counts=True)
        cloud, *site = sites[counts > 1][0].tolist()
        raise DuplicateSiteError.at(site, cloud)
    return with_box(index, box), new_coords, new_batch, index.new_empty((int(padded > 0), 0))


def allocate(like: torch.Tensor, rows: int, ndim: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """An empty index, at most a quarter full once `rows` are in it, and room for their coords and batch."""
    index = like.new_full((HEADER.value + min(next_power_of_2(4 * rows), 2**31),), EMPTY.value, dtype=torch.int32)
    return index, index.new_empty((rows, ndim)), index.new_empty(rows)


def slot_mask(index: torch.Tensor) -> int:
    return index.shape[0] - HEADER.value - 1


def with_box(index: torch.Tensor, box: Box) -> torch.Tensor:
    """Note on the host a box around the sites, which spares `box_of` a wait for the GPU."""
    vars(index)["box"] = box
    return index


def box_of(index: torch.Tensor, ndim: int) -> Box:
    return vars(index).get("box") or _decode_box(index[: HEADER.value].tolist(), ndim)


def _decode_box(header: list[int], ndim: int) -> Box:
    low, high = [~value for value in header[_LEAST.value :][: ndim + 1]], header[: ndim + 1]
    return (low, high) if low[0] <= high[0] else ([0] * (ndim + 1), [0] * (ndim + 1))


def _real_sites(coords: torch.Tensor, batch: torch.Tensor | None) -> torch.Tensor:
    sites = torch.column_stack([coords.new_zeros(len(coords)) if batch is None else batch, coords])
    return sites[sites[:, 0] != -1]


@triton.jit
def _hash(site: tl.tuple, NDIM: tl.constexpr) -> tl.tensor:
    mixed = tl.full(site[0].shape, 0, tl.int32)
    for field in tl.static_range(NDIM + 1):
        mixed = (mixed + site[field]) * 0x2C1B3C6D
        mixed ^= mixed >> 15 & 0x1FFFF
    mixed *= 0x297A2D39
    return (mixed ^ (mixed >> 16 & 0xFFFF)) & 0x7FFFFFFF


@triton.jit
def _holds(
    entry: tl.tensor,
    tag: tl.tensor,
    mask: tl.tensor,
    coords: tl.tensor,
    batch: tl.tensor,
    site: tl.tuple,
    live: tl.tensor,
    NDIM: tl.constexpr,
) -> tl.tensor:
    # Whether a slot's entry is that of the site. Only a row with the same tag is read.
    alike, row = live & ((entry & ~mask) == tag), (entry & mask).to(tl.int64)
    same = alike
    if batch is not None:
        same &= tl.load(batch + row, alike, 0) == site[0]
    for axis in tl.static_range(NDIM):
        same &= tl.load(coords + row * NDIM + axis, alike, 0) == site[axis + 1]
    return same


@triton.jit
def find(
    index: tl.tensor,
    mask: tl.tensor,
    coords: tl.tensor,
    batch: tl.tensor,
    site: tl.tuple,
    live: tl.tensor,
    NDIM: tl.constexpr,
) -> tl.tensor:
    # The row of each live site, a tuple of int32 (batch, *coords), or -1.
    hashed = _hash(site, NDIM)
    slot, tag, row = hashed & mask, hashed & ~mask, tl.full(hashed.shape, -1, tl.int32)
    while tl.max(live.to(tl.int32)) > 0:
        entry = tl.load(index + HEADER + slot, live, EMPTY)
        same = _holds(entry, tag, mask, coords, batch, site, live, NDIM)
        row, live, slot = tl.where(same, entry & mask, row), (entry >= 0) & ~same, (slot + 1) & mask
    return row


@triton.jit
def insert(
    index: tl.tensor,
    mask: tl.tensor,
    coords: tl.tensor,
    batch: tl.tensor,
    site: tl.tuple,
    row: tl.tensor,
    live: tl.tensor,
    NDIM: tl.constexpr,
) -> None:
    # Enters the live sites, and widens the box. Unless `coords` is None, it looks out for repeats.
    place, extremes = tl.arange(0, HEADER), tl.full((HEADER,), EMPTY, tl.int32)
    for field in tl.static_range(NDIM + 1):
        extremes = tl.where(place == field, tl.max(tl.where(live, site[field], EMPTY)), extremes)
        extremes = tl.where(place - field == _LEAST, tl.max(tl.where(live, ~site[field], EMPTY)), extremes)
    tl.atomic_max(index + place, extremes, place < _PADDED, sem="relaxed")
    hashed = _hash(site, NDIM)
    slot, tag = hashed & mask, hashed & ~mask
    while tl.max(live.to(tl.int32)) > 0:
        # No slot holds -1, so lanes that are done change nothing.
        entry = tl.atomic_cas(index + HEADER + slot, tl.where(live, EMPTY, -1).to(tl.int32), tag | row, sem="relaxed")
        live &= entry >= 0
        if coords is not None:
            same = _holds(entry, tag, mask, coords, batch, site, live, NDIM)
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
    NDIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Copies a caller's sites as int32, enters them in the index, and flags what the host must know.
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, first = row < rows, row.to(tl.int64) * NDIM
    cloud = tl.full((BLOCK,), 0, tl.int32) if batch is None else tl.load(batch + row, inside, 0)
    site: tl.tuple = (cloud.to(tl.int32),)
    real, too_wide = inside & (cloud != -1), site[0] != cloud
    tl.store(new_batch + row, site[0], inside)
    for axis in tl.static_range(NDIM):
        value = tl.load(coords + first + axis, inside, 0)
        site = site + (value.to(tl.int32),)  # noqa: RUF005 (Triton has no unpacking)
        too_wide |= site[axis + 1] != value
        tl.store(new_coords + first + axis, site[axis + 1], inside)
    _raise_flag(index + _PADDED, inside & ~real)
    _raise_flag(index + _TOO_WIDE, real & too_wide)
    insert(index, mask, coords, batch, site, row, real & ~too_wide, NDIM)
