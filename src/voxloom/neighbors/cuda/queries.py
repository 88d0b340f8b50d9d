"""Gets a search's queries ready: finds each one's cloud, and puts near ones into the same warp."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from voxloom.neighbors.cuda.tree import INF, NO_ROW, build_tree, is_finite
from voxloom.neighbors.cuda.walk import L2, cloud_span, next_leaf, start_walk
from voxloom.neighbors.tree import BOX_VALUES, Tree
from voxloom.runtime.launch import cdiv, cuda_kernel

LANES = 32
SORT_FROM = 2**22
"""Queries times neighbours. Below this, sorting the queries costs more than it saves."""


class Search(NamedTuple):
    """The arguments that every search kernel starts with.

    Queries lie `stride` values apart. Unless `labelled`, each run of `item_queries` has `item_slots` slots of its own.
    Without boxes, `leaves` is the points themselves, and they are all scanned. `labels` and `order` are read only if
    their flags say so; as None, each would double the variants to compile.
    """

    leaves: torch.Tensor
    boxes: torch.Tensor | None
    clouds: torch.Tensor
    queries: torch.Tensor
    labels: torch.Tensor
    order: torch.Tensor
    width: int
    rows: int
    stride: int
    item_queries: int
    item_slots: int
    labelled: int
    ordered: int = 0

    def launch(self, kernel: cuda_kernel, *args: Any, **constants: Any) -> None:
        # Without fused multiply-adds, distances have the CPU's bits, and so ties fall alike.
        kernel(cdiv(self.rows, LANES), *self, *args, **constants, BLOCK=LANES, num_warps=1, enable_fp_fusion=False)


def whole_tree(points: torch.Tensor, batch: torch.Tensor | None) -> Tree:
    """The tree of (N, 3) points, or of (B, N, 3) points with a cloud for each item."""
    if points.ndim == 3 and points.shape[0] > 1:
        batch = torch.arange(points.shape[0], device=points.device).repeat_interleave(points.shape[1])
    return build_tree(points.flatten(0, -2), batch)


def prepare(queries: torch.Tensor, points: torch.Tensor, labels: torch.Tensor | None, tree: Tree, k: int) -> Search:
    leaves, boxes, clouds = tree
    sizes = 0 if boxes is None else boxes.shape[0] // BOX_VALUES, queries.numel() // 3, 3
    arrays = leaves, boxes, clouds, queries, clouds if labels is None else labels.long(), clouds
    search = Search(*arrays, *sizes, queries.shape[-2], points.shape[-2], int(labels is not None))
    if boxes is None or search.rows * k < SORT_FROM:
        return search
    first_leaves = queries.new_empty(search.rows, dtype=torch.int32)
    search.launch(_find_first_leaves, first_leaves)
    return search._replace(order=torch.sort(first_leaves)[1], ordered=1)


@triton.jit
def read_queries(
    clouds: tl.tensor,
    queries: tl.tensor,
    labels: tl.tensor,
    order: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    item_queries: tl.tensor,
    item_slots: tl.tensor,
    labelled: tl.tensor,
    ordered: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Each lane's query: its row, whether it exists, whether it can match, its position and its span of slots."""
    q = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists = q < rows
    if ordered != 0:
        q = tl.load(order + q, exists).to(tl.int32)
    q = tl.where(exists, q, 0)
    at = queries + q.to(tl.int64) * stride
    query = tl.load(at), tl.load(at + 1), tl.load(at + 2)
    first = q // item_queries * item_slots
    span = first, first + item_slots
    if labelled != 0:
        span = cloud_span(clouds, item_slots, tl.load(labels + q))
    return q.to(tl.int64), exists, exists & (span[0] < span[1]) & is_finite(*query), query, span


@cuda_kernel
def _find_first_leaves(
    leaves: tl.tensor,
    boxes: tl.tensor,
    clouds: tl.tensor,
    queries: tl.tensor,
    labels: tl.tensor,
    order: tl.tensor,
    width: tl.int32,
    rows: tl.int32,
    stride: tl.int32,
    item_queries: tl.int32,
    item_slots: tl.int32,
    labelled: tl.int32,
    ordered: tl.int32,
    first_leaves: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    # first_leaves[q] is the first leaf that query q would visit.
    q, exists, live, query, span = read_queries(
        clouds, queries, labels, order, rows, stride, item_queries, item_slots, labelled, ordered, BLOCK
    )
    anything = tl.full((BLOCK,), INF, query[0].dtype), tl.full((BLOCK,), NO_ROW, tl.int32)
    tl.store(
        first_leaves + q, next_leaf(boxes, width, start_walk(query, live), query, span, None, anything, L2)[0], exists
    )
