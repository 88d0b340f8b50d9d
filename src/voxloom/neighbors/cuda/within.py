"""The points within a radius: one walk counts them, and the nearest-neighbour search then finds that many."""

import torch
import triton.language as tl

from voxloom.frameworks.checks import MAX_ROWS
from voxloom.neighbors import search as shared
from voxloom.neighbors.arguments import check_pairs
from voxloom.neighbors.cuda import nearest
from voxloom.neighbors.cuda.nearest import read_limits
from voxloom.neighbors.cuda.queries import prepare, read_queries, whole_tree
from voxloom.neighbors.cuda.tree import LEAF, NO_ROW
from voxloom.neighbors.cuda.walk import anywhere, distance_to, first_slot, load_four, next_leaf, start_walk
from voxloom.neighbors.tree import NO_TREE
from voxloom.runtime.launch import cuda_kernel

_TYPICAL_NEIGHBORS = 16
_REPORT_EVERY = tl.constexpr(2**14)


def within(
    queries: torch.Tensor,
    points: torch.Tensor,
    query_batch: torch.Tensor | None,
    batch: torch.Tensor | None,
    limits: torch.Tensor | None,
    *tree: torch.Tensor | None,
    limit: float,
    max_neighbors: int,
    metric: int,
    ordered: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    built = whole_tree(points, batch) if tree[0] is None else tree
    search = prepare(queries, points, query_batch, built, min(max_neighbors, _TYPICAL_NEIGHBORS))  # type: ignore[arg-type]
    counts = queries.new_zeros(search.rows + 2, dtype=torch.int64)
    search.launch(_count, counts, limits, max_neighbors, limit, MAX_ROWS, METRIC=metric)
    splits = counts[:-1].cumsum(0)
    total, longest = torch.stack([splits[-1], counts[:-1].max()]).tolist()
    check_pairs(total)
    if longest > nearest.LONGEST_LIST:
        options = {"limit": limit, "max_neighbors": max_neighbors, "metric": metric, "ordered": ordered}
        return nearest.on_host(shared.within, queries, points, query_batch, batch, limits, *NO_TREE, **options)
    distances, indices = queries.new_empty(total), splits.new_empty(total)
    if total:
        nearest.fill_lists(search, distances, indices, max_neighbors, limit, limits, splits, metric)
    return distances, indices, splits


@cuda_kernel
def _count(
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
    counts: tl.tensor,
    limits: tl.tensor,
    max_neighbors: tl.int32,
    limit: tl.float64,
    enough: tl.int64,
    METRIC: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # The last of the counts is a rough total. Once that exceeds `enough`, so does their sum, and all may stop.
    q, exists, live, query, span = read_queries(
        clouds, queries, labels, order, rows, stride, item_queries, item_slots, labelled, ordered, BLOCK
    )
    worst = read_limits(limits, limit, q, query[0].dtype), tl.full((BLOCK,), NO_ROW, tl.int32)
    walk, count = start_walk(query, live), tl.zeros((BLOCK,), tl.int32)
    reported = tl.zeros((BLOCK,), tl.int32)
    while anywhere(walk[2]):
        walk = next_leaf(boxes, width, walk, query, span, None, worst, METRIC)
        first = first_slot(walk, width)
        for lane in range(LEAF):
            near = distance_to(load_four(leaves, first + lane), query, METRIC) <= worst[0]
            count += (walk[2] & near & (first + lane >= span[0]) & (first + lane < span[1])).to(tl.int32)
        count = tl.minimum(count, max_neighbors)
        going, unreported = walk[2] & (count < max_neighbors), tl.sum(count - reported).to(tl.int64)
        if unreported > _REPORT_EVERY:
            going &= tl.atomic_add(counts + rows + 1, unreported, sem="relaxed") <= enough
            reported = count
        walk = walk[0], walk[1], going
    tl.store(counts + q + 1, count, exists)
