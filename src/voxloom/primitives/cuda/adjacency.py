"""Reversing lists, by a stable sort of their edges."""

import torch
import triton.language as tl

from voxloom.primitives.cuda.reduce import list_sizes, owning_list
from voxloom.runtime.launch import cdiv, cuda_kernel

_BLOCK = tl.constexpr(512)


def transpose_csr(columns: torch.Tensor, splits: torch.Tensor | None, source: torch.Tensor) -> tuple[torch.Tensor, ...]:
    (rows, width), edges, inputs = list_sizes(splits, columns), columns.numel(), source.shape[0]
    keys, owners, targets, edge_ids = (columns.new_empty(edges) for _ in range(4))
    starts = columns.new_empty(inputs + 1)
    _label_edges(cdiv(edges, _BLOCK.value), columns, splits, keys, owners, rows, width, edges, inputs)
    keys, order = keys.sort(stable=True)
    _list_edges(
        cdiv(max(edges, inputs + 1), _BLOCK.value), starts, targets, edge_ids, keys, order, owners, edges, inputs
    )
    return starts, targets, edge_ids


@cuda_kernel
def _label_edges(
    columns: tl.tensor,
    splits: tl.tensor,
    keys: tl.tensor,
    owners: tl.tensor,
    rows: tl.int32,
    width: tl.int32,
    edges: tl.int32,
    inputs: tl.int32,
) -> None:
    # An edge's key is its input row. One that is skipped sorts last, and has no owner.
    edge = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    i = owning_list(splits, width, rows, edge)
    j = tl.load(columns + edge, (edge < edges) & (i < rows), -1)
    tl.store(keys + edge, tl.where(j >= 0, j, inputs), edge < edges)
    tl.store(owners + edge, tl.where(j >= 0, i, -1), edge < edges)


@cuda_kernel
def _list_edges(
    starts: tl.tensor,
    targets: tl.tensor,
    edge_ids: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    owners: tl.tensor,
    edges: tl.int32,
    inputs: tl.int32,
) -> None:
    at = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    edge = tl.load(order + at, at < edges, 0)
    tl.store(edge_ids + at, edge, at < edges)
    tl.store(targets + at, tl.load(owners + edge, at < edges), at < edges)
    if tl.program_id(0) * _BLOCK <= inputs:
        # List j starts after the keys below j. The search never reads the entry before `keys`.
        tl.store(starts + at, owning_list(keys - 1, 0, edges, at - 1), at <= inputs)
