"""Weighted sums over lists."""

import torch
import triton.language as tl

from voxloom.primitives.cuda.reduce import SUM, list_sizes, owning_list, reduce_lists
from voxloom.runtime.launch import cdiv, cuda_kernel, next_power_of_2


def spmm(
    x: torch.Tensor,
    weights: torch.Tensor | None,
    splits: torch.Tensor | None,
    columns: torch.Tensor,
    edge_ids: torch.Tensor | None,
    row_counts: torch.Tensor | None,
    column_counts: torch.Tensor | None,
) -> tuple[torch.Tensor]:
    y = reduce_lists(
        SUM, x, splits, columns, weights=weights, edge_ids=edge_ids, row_counts=row_counts, column_counts=column_counts
    )
    return (y,)


def sddmm(x: torch.Tensor, g: torch.Tensor, splits: torch.Tensor | None, columns: torch.Tensor) -> tuple[torch.Tensor]:
    edges, channels = columns.numel(), x.shape[1]
    dw = x.new_empty(edges, dtype=torch.float64 if x.dtype == torch.float64 else torch.float32)
    lanes = min(next_power_of_2(channels), 64)
    tile = min(2048 // lanes, 256)
    sizes = *list_sizes(splits, columns), edges
    _sddmm(cdiv(edges, tile), x, g, splits, columns, dw, *sizes, CHANNELS=channels, LANES=lanes, EDGES=tile)
    return (dw,)


@cuda_kernel
def _sddmm(
    x: tl.tensor,
    g: tl.tensor,
    splits: tl.tensor,
    columns: tl.tensor,
    dw: tl.tensor,
    rows: tl.int32,
    width: tl.int32,
    edges: tl.int32,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,
    EDGES: tl.constexpr,
) -> None:
    # dw[e] = x[j] · g[i]. A program owns a run of edges, not of lists, so their lengths do not matter.
    edge = tl.program_id(0) * EDGES + tl.arange(0, EDGES)[:, None]
    i = owning_list(splits, width, rows, edge).to(tl.int64)
    j = tl.load(columns + edge, (edge < edges) & (i < rows), -1).to(tl.int64)
    total = tl.zeros((EDGES, LANES), dw.dtype.element_ty)
    for start in range(0, CHANNELS, LANES):
        c = start + tl.arange(0, LANES)[None, :]
        live = (j >= 0) & (c < CHANNELS)
        left, right = tl.load(x + j * CHANNELS + c, live, 0), tl.load(g + i * CHANNELS + c, live, 0)
        total += left.to(total.dtype) * right.to(total.dtype)
    tl.store(dw + edge, tl.sum(total, 1, keep_dims=True), edge < edges)
