"""One kernel that reduces lists of rows, which serves `spmm`, `segment_max` and `segment_max_backward`."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from voxloom.keys.cuda.fields import bit_length
from voxloom.runtime.launch import Launcher, cdiv, cuda_kernel, next_power_of_2

SUM, MAX, MIN, LOWEST_ROW = (tl.constexpr(code) for code in range(4))
NO_ROW = tl.constexpr(2**31 - 1)

_CHUNK = tl.constexpr(64)  # edges
_TILE = 2048  # values that a program holds
_TRITON_TYPES = {torch.float32: tl.float32, torch.float64: tl.float64, torch.int32: tl.int32, torch.int64: tl.int64}


def list_sizes(splits: torch.Tensor | None, columns: torch.Tensor) -> tuple[int, int]:
    """The number of lists, and their width, which is 0 where `splits` gives it."""
    return (columns.shape[0], columns.shape[1]) if splits is None else (splits.shape[0] - 1, 0)


@triton.jit
def list_span(splits: tl.tensor, width: tl.tensor, i: tl.tensor, real: tl.tensor) -> tl.tuple:
    """Where the lists `i` start and stop."""
    if splits is None:
        first = tl.where(real, i * width, 0)
        last = tl.where(real, first + width, 0)
    else:
        first = tl.load(splits + i, real, 0)
        last = tl.load(splits + i + 1, real, 0)
    return first, last


@triton.jit
def owning_list(splits: tl.tensor, width: tl.tensor, rows: tl.tensor, edge: tl.tensor) -> tl.tensor:
    """The list that holds each edge, or `rows` for an edge past the last split."""
    if splits is None:
        low = edge // width
    else:
        low = tl.zeros(edge.shape, tl.int32)
        left = rows
        while left > 0:
            step = left - left // 2
            probe = low + step
            low = tl.where(tl.load(splits + probe) <= edge, probe, low)
            left = left // 2
    return low


def reduce_lists(
    how: Any,
    x: torch.Tensor,
    splits: torch.Tensor | None,
    columns: torch.Tensor,
    *,
    weights: torch.Tensor | None = None,
    edge_ids: torch.Tensor | None = None,
    row_counts: torch.Tensor | None = None,
    column_counts: torch.Tensor | None = None,
    a: torch.Tensor | None = None,
    b: torch.Tensor | None = None,
) -> torch.Tensor:
    """Reduce x[j, c] over the list of each output i.

    `how` is SUM, MAX, MIN, or LOWEST_ROW: the least j where x[j, c] is b[i, c] or NaN. Given labels,
    a sum takes only the terms with a[j, c] == b[i, c]. The rest is as `spmm` and `segment_max_backward` describe it.
    """
    (rows, width), channels, edges = list_sizes(splits, columns), x.shape[1], columns.numel()
    dtype = torch.int32 if how is LOWEST_ROW else x.dtype
    y = x.new_empty((rows, channels), dtype=dtype)
    if not channels:
        return y
    length = "long" if edges > 256 * rows else "short" if splits is not None or width > 2 else "single"
    launches = _launches(how.value, dtype, channels, length, row_counts is not None)
    operands = x, weights, None if weights is None else edge_ids, column_counts, row_counts, a, b, splits, columns
    partials = filled = None
    if splits is not None or width > 2 * _CHUNK.value:
        chunks = edges // _CHUNK.value
        partials = x.new_empty((chunks + 1, channels), dtype=launches.total)
        filled = columns.new_empty(chunks + 1) if how is MAX or how is MIN else None
        grid = cdiv(chunks, launches.chunks) * launches.blocks
        launches.reduce_chunks(grid, *operands, partials, filled, rows, width, chunks)
    grid = cdiv(rows, launches.rows) * launches.blocks
    launches.reduce_rows(grid, *operands, partials, filled, y, rows, width)
    return y


class _Launches(NamedTuple):
    """The two kernels with their tiles fixed. A program takes so many `chunks` or `rows`, in one block of channels."""

    reduce_chunks: Launcher
    reduce_rows: Launcher
    chunks: int
    rows: int
    blocks: int
    total: torch.dtype


@cache
def _launches(how: int, dtype: torch.dtype, channels: int, length: str, mean: bool) -> _Launches:
    # Means of positions are summed in float64, so that a point's copies average to itself.
    exact = mean and channels <= 4 and dtype == torch.float32
    total = torch.float64 if exact else dtype if dtype in _TRITON_TYPES else torch.float32
    lanes = min(next_power_of_2(channels), 128)
    depth = {"single": 1, "short": 4, "long": _TILE // max(lanes, 8)}[length]  # edges of a list in one step
    chunks, rows = min(_TILE // (lanes * 16), 16), min(_TILE // (lanes * max(depth, 2)), 256 // depth)
    constants = {"HOW": how, "TOTAL": _TRITON_TYPES[total], "CHANNELS": channels, "LANES": lanes}
    reduce_chunks = _reduce_chunks.variant(**constants, ROWS=chunks, DEPTH=16)
    reduce_rows = _reduce_rows.variant(**constants, ROWS=rows, DEPTH=depth)
    return _Launches(reduce_chunks, reduce_rows, chunks, rows, cdiv(channels, lanes), total)


@triton.jit
def _neutral(HOW: tl.constexpr, TOTAL: tl.constexpr) -> tl.tensor:
    if HOW == SUM:
        value = tl.full((1, 1, 1), 0, TOTAL)
    elif HOW == LOWEST_ROW:
        value = tl.full((1, 1, 1), NO_ROW, TOTAL)
    elif TOTAL.is_floating():
        value = tl.full((1, 1, 1), float("-inf") if HOW == MAX else float("inf"), TOTAL)
    else:
        value = tl.full((1, 1, 1), TOTAL.get_int_min_value() if HOW == MAX else TOTAL.get_int_max_value(), TOTAL)
    return value


@triton.jit
def _combine(held: tl.tensor, value: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    if HOW == SUM:
        held += value
    elif HOW == MAX:
        held = tl.where((value > held) | (value != value), value, held)
    else:
        held = tl.where((value < held) | (value != value), value, held)
    return held


@triton.jit
def _collapse(held: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    if HOW == SUM:
        value = tl.sum(held, 1, keep_dims=True)
    else:
        value = tl.max(held, 1, keep_dims=True) if HOW == MAX else tl.min(held, 1, keep_dims=True)
        if held.dtype.is_floating():
            nan = tl.sum(tl.where(held != held, held, 0), 1, keep_dims=True)
            value = tl.where(nan != nan, nan, value)
    return value


@triton.jit
def _divisor(row_counts: tl.tensor, i: tl.tensor, real: tl.tensor, TOTAL: tl.constexpr) -> tl.tuple:
    # What to scale the terms of a mean by, and then to divide their sum by. The scale is a power of two, which changes
    # no digit, and keeps the sum from overflowing.
    count = tl.maximum(tl.load(row_counts + i, real, 1), 1)
    scale = (127 - bit_length(count - 1) << 23).to(tl.float32, bitcast=True).to(TOTAL)
    return scale, count.to(TOTAL) * scale


@triton.jit
def _reduce_edges(
    x: tl.tensor,
    weights: tl.tensor,
    edge_ids: tl.tensor,
    column_counts: tl.tensor,
    row_counts: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    columns: tl.tensor,
    i: tl.tensor,
    c: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    gap_at: tl.tensor,
    gap: tl.tensor,
    HOW: tl.constexpr,
    TOTAL: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tuple:
    # Tiles are (lists, edges, channels). Reduces `count` edges from `first`, stepping over `gap` edges after `gap_at`.
    # Returns the result, and the highest row that was met, or -1.
    held = tl.broadcast_to(_neutral(HOW, TOTAL), (i.shape[0], DEPTH, c.shape[2]))
    highest = tl.full((i.shape[0], DEPTH, 1), -1, tl.int32)
    label = i
    if b is not None:
        label = tl.load(b + i.to(tl.int64) * CHANNELS + c, (count > 0) & (c < CHANNELS), 0)
    if row_counts is not None:
        scale = _divisor(row_counts, i, count > 0, TOTAL)[0]
    for done in range(0, tl.max(count), DEPTH):
        step = done + tl.arange(0, DEPTH)[None, :, None]
        edge = first + step + tl.where(step >= gap_at, gap, 0)
        j = tl.load(columns + edge, step < count, -1)
        offsets, live = j.to(tl.int64) * CHANNELS + c, (j >= 0) & (c < CHANNELS)
        value = tl.load(x + offsets, live, 0)
        if HOW == LOWEST_ROW:
            live &= (value == label) | (value != value)
            value = j
        elif a is not None:
            live &= tl.load(a + offsets, live, 0) == label
        elif b is not None:
            live &= j == label
        value = value.to(TOTAL)
        if weights is not None:
            if edge_ids is not None:
                edge = tl.load(edge_ids + edge, j >= 0, 0)
            value *= tl.load(weights + edge, j >= 0, 0).to(TOTAL)
        if row_counts is not None:
            value *= scale
        if column_counts is not None:
            value *= 1 / tl.maximum(tl.load(column_counts + j, j >= 0, 1), 1).to(TOTAL)
        held = _combine(held, tl.where(live, value, _neutral(HOW, TOTAL)), HOW)
        highest = tl.maximum(highest, j)
    return _collapse(held, HOW), tl.max(highest, 1, keep_dims=True)


@triton.jit
def _program_tile(CHANNELS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    blocks: tl.constexpr = (CHANNELS + LANES - 1) // LANES
    program = tl.program_id(0)
    rows = program // blocks * ROWS + tl.arange(0, ROWS)[:, None, None]
    return rows, program % blocks * LANES + tl.arange(0, LANES)[None, None, :]


@cuda_kernel
def _reduce_chunks(
    x: tl.tensor,
    weights: tl.tensor,
    edge_ids: tl.tensor,
    column_counts: tl.tensor,
    row_counts: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    splits: tl.tensor,
    columns: tl.tensor,
    partials: tl.tensor,
    filled: tl.tensor,
    rows: tl.int32,
    width: tl.int32,
    chunks: tl.int32,
    HOW: tl.constexpr,
    TOTAL: tl.constexpr,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # The edges are cut at every multiple of _CHUNK. A chunk that lies within one list is reduced into its row of
    # `partials`, which spreads a long list over many programs without the host having to know of it.
    chunk, c = _program_tile(CHANNELS, LANES, ROWS)
    first = chunk * _CHUNK
    i = owning_list(splits, width, rows, first)
    whole = first + _CHUNK <= list_span(splits, width, i, (chunk < chunks) & (i < rows))[1]
    count = tl.where(whole, _CHUNK, 0)
    value, highest = _reduce_edges(
        x,
        weights,
        edge_ids,
        column_counts,
        row_counts,
        a,
        b,
        columns,
        i,
        c,
        first,
        count,
        0,
        0,
        HOW,
        TOTAL,
        CHANNELS,
        DEPTH,
    )
    tl.store(partials + chunk.to(tl.int64) * CHANNELS + c, value, whole & (c < CHANNELS))
    if filled is not None:
        tl.store(filled + chunk + c, highest, whole & (c == 0))


@cuda_kernel
def _reduce_rows(
    x: tl.tensor,
    weights: tl.tensor,
    edge_ids: tl.tensor,
    column_counts: tl.tensor,
    row_counts: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    splits: tl.tensor,
    columns: tl.tensor,
    partials: tl.tensor,
    filled: tl.tensor,
    y: tl.tensor,
    rows: tl.int32,
    width: tl.int32,
    HOW: tl.constexpr,
    TOTAL: tl.constexpr,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # y[i] joins the edges at both ends of list i to the partial results of the whole chunks between them.
    i, c = _program_tile(CHANNELS, LANES, ROWS)
    first, last = list_span(splits, width, i, i < rows)
    first_chunk = (first + _CHUNK - 1) // _CHUNK
    chunks = 0 if partials is None else tl.maximum(last // _CHUNK - first_chunk, 0)
    gap_at, gap = first_chunk * _CHUNK - first, chunks * _CHUNK
    value, highest = _reduce_edges(
        x, weights, edge_ids, column_counts, row_counts, a, b, columns, i, c, first, last - first - gap, gap_at, gap,
        HOW, TOTAL, CHANNELS, DEPTH,
    )  # fmt: skip
    if partials is not None:  # noqa: SIM102 (only the outer test is settled when compiling)
        if tl.max(chunks) > 0:
            held = tl.broadcast_to(_neutral(HOW, TOTAL), (ROWS, DEPTH, LANES))
            if HOW == SUM and TOTAL.is_floating():
                held = held.to(tl.float64)
            seen = tl.broadcast_to(highest, (ROWS, DEPTH, 1))
            for done in range(0, tl.max(chunks), DEPTH):
                step = done + tl.arange(0, DEPTH)[None, :, None]
                chunk, live = first_chunk + step, step < chunks
                partial = tl.load(partials + chunk.to(tl.int64) * CHANNELS + c, live & (c < CHANNELS), 0)
                held = _combine(held, tl.where(live, partial, _neutral(HOW, TOTAL)).to(held.dtype), HOW)
                if filled is not None:
                    seen = tl.maximum(seen, tl.load(filled + chunk, live, -1))
            value = _combine(value, _collapse(held, HOW).to(TOTAL), HOW)
            highest = tl.max(seen, 1, keep_dims=True)
    if HOW == LOWEST_ROW:
        value = tl.where(value == NO_ROW, -1, value)
    elif HOW != SUM:
        value = tl.where(highest >= 0, value, 0)
    elif row_counts is not None:
        divisor = _divisor(row_counts, i, i < rows, TOTAL)[1]
        value = tl.div_rn(value, tl.broadcast_to(divisor, value.shape)) if TOTAL.is_fp32() else value / divisor
    tl.store(y + i.to(tl.int64) * CHANNELS + c, value, (i < rows) & (c < CHANNELS))
