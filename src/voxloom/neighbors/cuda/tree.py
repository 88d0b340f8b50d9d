"""Builds the tree in a few launches, without a sync.

A sort cuts every node into up to 16 slabs at once. When the nodes are down to `_BLOCK` slots, one program each
halves them, level by level, into leaves. All sorts are stable, so equal points stay in order of row.

`leaves` holds x, y, z and the row for each slot; `boxes` holds low x, y, z, the lowest row, high x, y, z and NaN
for each node.
"""

import torch
import triton
import triton.language as tl

from voxloom.keys.cuda.sorting import merge_runs
from voxloom.neighbors import tree
from voxloom.runtime.launch import cdiv, cuda_kernel

_BLOCK_BITS = 11
_BLOCK = 1 << _BLOCK_BITS
_SLAB_BITS = 4
MERGED_BLOCKS = 32
"""A node of no more blocks is sorted in two launches, where `torch.sort` takes twenty."""

LEAF = tl.constexpr(tree.LEAF)
NO_ROW = tl.constexpr(tree.NO_ROW)
INF = tl.constexpr(float("inf"))


def build_tree(points: torch.Tensor, batch: torch.Tensor | None) -> tree.Tree:
    count = points.shape[0]
    slots, width = tree.tree_sizes(count)
    order = starts = None
    if batch is None:
        clouds = points.new_empty(0, dtype=torch.int64)
    else:
        clouds, order = torch.sort(batch.long(), stable=True)
        starts = torch.searchsorted(clouds, clouds, out_int32=True)
    blocks = cdiv(width * tree.LEAF, _BLOCK)
    levels = blocks.bit_length() - 1
    while levels:
        order = _sort_nodes(points, order, starts, 1 << levels)
        levels -= cdiv(levels, cdiv(levels, _SLAB_BITS))
    leaves, boxes = points.new_empty(slots * tree.SLOT_VALUES), points.new_empty(width * tree.BOX_VALUES)
    _split_blocks(blocks, leaves, boxes, points, order, starts, count, slots, width, BITS=_BLOCK_BITS, num_warps=16)
    _join_blocks(blocks - 1, boxes, blocks, BLOCK=128, num_warps=1)
    return leaves, boxes, clouds


def _sort_nodes(
    points: torch.Tensor, order: torch.Tensor | None, starts: torch.Tensor | None, blocks: int
) -> torch.Tensor:
    """The row of each slot, once every node of so many blocks is sorted along its widest axis."""
    count = points.shape[0]
    keys = points.new_empty(count, dtype=torch.int64)
    rows = torch.empty_like(keys) if blocks <= MERGED_BLOCKS else None
    arguments = points, order, starts, keys, rows, count, blocks * _BLOCK
    _slab_keys(cdiv(count, _BLOCK), *arguments, BITS=_BLOCK_BITS, num_warps=16)
    if rows is None:
        moves = torch.sort(keys, stable=True)[1]
        return moves if order is None else order.index_select(0, moves)
    merged = torch.empty_like(keys)
    merge_runs(keys, rows, merged, _BLOCK_BITS, blocks)
    return merged


@triton.jit
def as_row(value: tl.tensor) -> tl.tensor:
    """The row whose bits a float holds."""
    if value.dtype == tl.float64:
        return value.to(tl.int64, bitcast=True).to(tl.int32)
    else:
        return value.to(tl.int32, bitcast=True)


@triton.jit
def _store_four(at: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor, row: tl.tensor, mask: tl.tensor) -> None:
    if x.dtype == tl.float64:
        row = row.to(tl.int64)
    tl.store(at, x, mask)
    tl.store(at + 1, y, mask)
    tl.store(at + 2, z, mask)
    tl.store(at + 3, row.to(x.dtype, bitcast=True), mask)


@triton.jit
def is_finite(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    return (tl.abs(x) < INF) & (tl.abs(y) < INF) & (tl.abs(z) < INF)


@triton.jit
def load_point(points: tl.tensor, row: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Rows of an (N, 3) array. Those that are masked or not finite are NaN."""
    at = points + row.to(tl.int64) * 3
    x, y, z = tl.load(at, mask, INF), tl.load(at + 1, mask, INF), tl.load(at + 2, mask, INF)
    finite = is_finite(x, y, z)
    return tl.where(finite, x, float("nan")), tl.where(finite, y, float("nan")), tl.where(finite, z, float("nan"))


@triton.jit
def _row_at(order: tl.tensor, slot: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if order is not None:
        slot = tl.load(order + slot, mask)
    return tl.where(mask, slot.to(tl.int32), NO_ROW)


@triton.jit
def _bounds(values: tl.tensor) -> tl.tuple:
    """The least and the greatest of each row, NaN aside."""
    known = values == values
    return tl.min(tl.where(known, values, INF), 1)[:, None], tl.max(tl.where(known, values, -INF), 1)[:, None]


@triton.jit
def _key(point: tl.tuple, x: tl.tuple, y: tl.tuple, z: tl.tuple) -> tl.tensor:
    """32 bits that order points along the widest of three pairs of bounds, with NaN last."""
    on_y = y[1] - y[0] > x[1] - x[0]
    on_z = (z[1] - z[0] > x[1] - x[0]) & (z[1] - z[0] > y[1] - y[0])
    value = tl.where(on_z, point[2], tl.where(on_y, point[1], point[0]))
    if value.dtype == tl.float64:
        low, high = tl.where(on_z, z[0], tl.where(on_y, y[0], x[0])), tl.where(on_z, z[1], tl.where(on_y, y[1], x[1]))
        value = ((value - low) / tl.where(high > low, high - low, 1)).to(tl.float32)
    bits = tl.where(value == value, value, INF).to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) + 0x80000000


@cuda_kernel
def _slab_keys(
    points: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    keys: tl.tensor,
    rows: tl.tensor,
    count: tl.int32,
    size: tl.int64,
    BITS: tl.constexpr,
) -> None:
    # Sorting by these keys orders each node of `size` slots along its widest axis, cloud by cloud.
    # Every program of a node picks that axis from the same sample, taken at multiples of the golden ratio.
    # Given `rows`, each program sorts its own block of keys, and writes their rows there.
    BLOCK: tl.constexpr = 1 << BITS
    lane, base = tl.arange(0, BLOCK), tl.program_id(0).to(tl.int64) * BLOCK
    slot, first = base + lane, base & -size
    spread = tl.arange(0, 256)[None, :].to(tl.int64) * 0x9E3779B9 & 0xFFFFFFFF
    sample = first + (spread * tl.minimum(size, count - first) >> 32)
    x, y, z = load_point(points, _row_at(order, sample, sample < count), sample < count)
    live = slot < count
    row = _row_at(order, slot, live)
    key = _key(load_point(points, row[None, :], live[None, :]), _bounds(x), _bounds(y), _bounds(z)).ravel()
    if starts is not None:
        first = tl.maximum(first, tl.load(starts + slot, live))
    if rows is not None:
        cloud = tl.where(live, tl.maximum(first - base, 0), BLOCK - 1)
        key = _sort_runs((cloud << 32 | key) << BITS | lane, lane, BLOCK)
        tl.store(rows + slot, tl.gather(row, (key & BLOCK - 1).to(tl.int32), 0), live)
        key = key >> BITS & 0xFFFFFFFF
    tl.store(keys + slot, first << 32 | key, live)


@triton.jit
def _sort_runs(keys: tl.tensor, lane: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """A bitonic sort of each run of `size` keys. As a loop, it compiles far sooner than `tl.sort` does."""
    run = 1
    while run < size:
        flip, step = 2 * run - 1, run
        while step > 0:
            other = tl.gather(keys, lane ^ flip, 0)
            keys = tl.where(((lane & step) == 0) == (keys < other), keys, other)
            step = step >> 1
            flip = step
        run *= 2
    return keys


@cuda_kernel
def _split_blocks(
    leaves: tl.tensor,
    boxes: tl.tensor,
    points: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    count: tl.int32,
    slots: tl.int32,
    width: tl.int32,
    BITS: tl.constexpr,
) -> None:
    # Each program owns 2**BITS slots, and the boxes of all nodes within them.
    BLOCK: tl.constexpr = 1 << BITS
    lane, first, total = tl.arange(0, BLOCK), tl.program_id(0).to(tl.int64) * BLOCK, width.to(tl.int64) * LEAF
    live = first + lane < count
    row = _row_at(order, first + lane, live)
    x, y, z = load_point(points, row, live)
    place = lane.to(tl.int64)  # a key is the cloud, then the coordinate, then the lane
    if starts is not None:
        place |= tl.maximum(tl.load(starts + first + lane, live, NO_ROW) - first, 0) % BLOCK << 32 + BITS
    for level in tl.static_range(BITS - 3):
        if BLOCK >> level <= total:
            point = (
                x.reshape(1 << level, BLOCK >> level),
                y.reshape(1 << level, BLOCK >> level),
                z.reshape(1 << level, BLOCK >> level),
            )
            bx, by, bz = _bounds(point[0]), _bounds(point[1]), _bounds(point[2])
            lowest = tl.min(row.reshape(1 << level, BLOCK >> level), 1)[:, None]
            within = tl.arange(0, 1 << level)[:, None]
            at, real = boxes + ((total + first >> BITS - level) + within) * 8, within * (BLOCK >> level) < total
            _store_four(at, bx[0], by[0], bz[0], lowest, real)
            _store_four(at + 4, bx[1], by[1], bz[1], tl.full(lowest.shape, -1, tl.int32), real)
            if BLOCK >> level > LEAF:  # noqa: SIM102 (this test is made while compiling)
                if first < count:
                    keys = (
                        tl.where(live, place, place | BLOCK - 1 << 32 + BITS) | _key(point, bx, by, bz).ravel() << BITS
                    )
                    source = (_sort_runs(keys, lane, BLOCK >> level) & BLOCK - 1).to(tl.int32)
                    x, y = tl.gather(x, source, 0), tl.gather(y, source, 0)
                    z, row = tl.gather(z, source, 0), tl.gather(row, source, 0)
    _store_four(leaves + (first + lane) * 4, x, y, z, row, first + lane < slots)


@cuda_kernel
def _join_blocks(boxes: tl.tensor, blocks: tl.int32, BLOCK: tl.constexpr) -> None:
    # Each program owns one node above the blocks, and bounds all the blocks under it.
    node = tl.program_id(0) + 1
    first, last = node, node + 1
    while first < blocks:
        first, last = 2 * first, 2 * last
    value = tl.arange(0, 8)
    sign = tl.where(value < 4, 1, -1)[None, :]
    least, lowest = tl.full((BLOCK, 8), INF, boxes.dtype.element_ty), tl.full((BLOCK, 8), NO_ROW, tl.int32)
    while first < last:
        found = tl.load(boxes + tl.minimum(first + tl.arange(0, BLOCK), last - 1)[:, None] * 8 + value[None, :])
        least, lowest = tl.minimum(least, found * sign), tl.minimum(lowest, as_row(found))
        first += BLOCK
    row = tl.min(lowest, 0)
    if least.dtype == tl.float64:
        row = row.to(tl.int64)
    bounds = tl.min(least, 0) * sign.ravel()
    tl.store(boxes + node * 8 + value, tl.where(value % 4 == 3, row.to(least.dtype, bitcast=True), bounds))
