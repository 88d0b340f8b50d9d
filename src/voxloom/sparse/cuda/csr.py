"""Turning a block of neighbour lists into a table of taps."""

import torch
import triton.language as tl

from voxloom.primitives.cuda.matmul import spmm
from voxloom.primitives.cuda.reduce import owning_list
from voxloom.runtime.launch import cdiv, cuda_kernel

_BLOCK = tl.constexpr(512)


def tabulate_lists(
    splits: torch.Tensor, indices: torch.Tensor, taps: torch.Tensor, *, count: int
) -> tuple[torch.Tensor, ...]:
    rows, edges = len(splits) - 1, len(indices)
    table, filled = indices.new_full((count, rows), -1), indices.new_zeros(1)
    _tabulate(cdiv(edges, _BLOCK.value), splits, indices, taps, table, filled, rows, edges)
    return table, filled


@cuda_kernel
def _tabulate(
    splits: tl.tensor,
    indices: tl.tensor,
    taps: tl.tensor,
    table: tl.tensor,
    filled: tl.tensor,
    rows: tl.int32,
    edges: tl.int32,
) -> None:
    # Of the edges that meet in one entry, exactly one finds it empty.
    edge = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    real = edge < edges
    entry = tl.load(taps + edge, real, 0) * rows + owning_list(splits, 0, rows, edge)
    before = tl.atomic_max(table + entry, tl.load(indices + edge, real, 0), real, sem="relaxed")
    tl.atomic_add(filled, tl.sum((real & (before < 0)).to(tl.int32)), sem="relaxed")


def merge_lists(
    x: torch.Tensor,
    splits: torch.Tensor,
    indices: torch.Tensor,
    taps: torch.Tensor,
    *scales: torch.Tensor | None,
    count: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    # The edges are sorted by their entry of the table, and each run of them is summed into the row of its first.
    rows, edges = len(splits) - 1, len(indices)
    table, grid = indices.new_full((count, rows), -1), cdiv(edges, _BLOCK.value)
    entries, factors = torch.empty_like(indices), x.new_empty(edges, dtype=torch.promote_types(x.dtype, torch.float32))
    _label_edges(grid, splits, indices, taps, *scales, entries, factors, rows, edges)
    entries, order = entries.sort(stable=True)
    runs = indices.new_zeros(edges + 1)
    _mark_runs(grid, entries, runs, table, edges)
    return spmm(x, factors[order], runs, indices[order], None, None, None)[0], table


@cuda_kernel
def _label_edges(
    splits: tl.tensor,
    indices: tl.tensor,
    taps: tl.tensor,
    edge_scale: tl.tensor,
    input_scale: tl.tensor,
    output_scale: tl.tensor,
    entries: tl.tensor,
    factors: tl.tensor,
    rows: tl.int32,
    edges: tl.int32,
) -> None:
    edge = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    real, i = edge < edges, owning_list(splits, 0, rows, edge)
    factor = tl.full((_BLOCK,), 1, factors.dtype.element_ty)
    if edge_scale is not None:
        factor *= tl.load(edge_scale + edge, real, 0)
    if input_scale is not None:
        factor *= tl.load(input_scale + tl.load(indices + edge, real, 0), real, 0)
    if output_scale is not None:
        factor *= tl.load(output_scale + i, real, 0)
    tl.store(factors + edge, factor, real)
    tl.store(entries + edge, tl.load(taps + edge, real, 0) * rows + i, real)


@cuda_kernel
def _mark_runs(entries: tl.tensor, runs: tl.tensor, table: tl.tensor, edges: tl.int32) -> None:
    # List p ends where the run of place p does. So the first list of a run holds all of it, and the rest are empty.
    place = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    real = place < edges
    entry = tl.load(entries + place, real, 0)
    tl.store(runs + place + 1, owning_list(entries - 1, 0, edges, entry), real)
    tl.store(table + entry, place, real & (tl.load(entries + place - 1, real & (place > 0), -1) != entry))
