"""The k nearest points, kept by each lane in a sorted list in registers. A longer list is found in several rounds."""

# Triton unrolls the loops that grow tuples here, which mypy cannot follow.
# mypy: disable-error-code="assignment, misc"

from typing import Any

import torch
import triton
import triton.language as tl

from voxloom.neighbors import search as shared
from voxloom.neighbors.cuda.queries import Search, prepare, read_queries, whole_tree
from voxloom.neighbors.cuda.tree import INF, LEAF, NO_ROW, load_point
from voxloom.neighbors.cuda.walk import anywhere, distance_to, first_slot, load_four, next_leaf, precedes, start_walk
from voxloom.neighbors.tree import L2, NO_TREE, Tree
from voxloom.primitives.cuda.bits import lowest_bit
from voxloom.runtime.dispatch import Kernel
from voxloom.runtime.launch import cuda_kernel

LIST_SIZES = (1, 3, 8, 16, 20, 32)
SCAN_UP_TO = 2048
"""Clouds this small are scanned sooner than a tree is built, unless there are many, with many queries each."""
_FEW_QUERIES = 128

LONGEST_LIST = 4096
"""Rounds take time as the square of a list's length, at worst, so the CPU's kernels find any longer list."""


def on_host(kernel: Kernel, *buffers: torch.Tensor | None, **options: Any) -> Any:
    results = kernel(*(None if buffer is None else buffer.numpy(force=True) for buffer in buffers), **options)
    return tuple(torch.from_numpy(result).to(buffers[0].device) for result in results)  # type: ignore[union-attr]


def nearest(
    queries: torch.Tensor,
    points: torch.Tensor,
    query_batch: torch.Tensor | None,
    batch: torch.Tensor | None,
    *tree: torch.Tensor | None,
    k: int,
    limit: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    if k > LONGEST_LIST:
        return on_host(shared.nearest, queries, points, query_batch, batch, *NO_TREE, k=k, limit=limit)
    found: Tree = tree
    if tree[0] is None:
        few_pairs = queries.shape[-2] <= _FEW_QUERIES or queries.numel() * points.shape[-2] < 2**30
        small = batch is None and 0 < points.shape[-2] <= SCAN_UP_TO and few_pairs
        found = (points, None, points.new_empty(0, dtype=torch.int64)) if small else whole_tree(points, batch)
    shape = (*queries.shape[:-1], k)
    distances, indices = queries.new_empty(shape), queries.new_empty(shape, dtype=torch.int64)
    fill_lists(prepare(queries, points, query_batch, found, k), distances, indices, k, limit)
    return distances, indices


def fill_lists(
    search: Search,
    distances: torch.Tensor,
    indices: torch.Tensor,
    k: int,
    limit: float,
    limits: torch.Tensor | None = None,
    splits: torch.Tensor | None = None,
    metric: int = L2,
) -> None:
    """Write each query's nearest points: k of them, or as many as `splits` says, which is at most k."""
    size = next((size for size in LIST_SIZES if size >= k), LIST_SIZES[-1])
    search.launch(_search, distances, indices, limits, splits, k, limit, SIZE=size, ROUNDS=k > size, METRIC=metric)


@triton.jit
def read_limits(limits: tl.tensor, limit: tl.tensor, q: tl.tensor, real: tl.constexpr) -> tl.tensor:
    """The furthest distance that each lane accepts."""
    if limits is None:
        return tl.full(q.shape, limit, real)
    else:
        return tl.load(limits + q)


@triton.jit
def _candidate(
    leaves: tl.tensor, boxes: tl.tensor, slot: tl.tensor, query: tl.tuple, span: tl.tuple, METRIC: tl.constexpr
) -> tl.tuple:
    """The distance and row of a slot's point. The distance is NaN outside the span."""
    inside = (slot >= span[0]) & (slot < span[1])
    if boxes is None:
        return distance_to(load_point(leaves, slot, inside), query, METRIC), slot
    else:
        point = load_four(leaves, slot)
        return tl.where(inside, distance_to(point, query, METRIC), float("nan")), point[3]


@triton.jit
def _insert(best: tl.tuple, new: tl.tuple, wanted: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """Insert a pair of a distance and a row into a sorted tuple of them, whose last one drops out."""
    result, pushed = (), new
    for i in tl.static_range(SIZE):
        moves = wanted & precedes(new, best[i])
        result += ((tl.where(moves, pushed[0], best[i][0]), tl.where(moves, pushed[1], best[i][1])),)
        pushed = tl.where(moves, best[i][0], new[0]), tl.where(moves, best[i][1], new[1])
    return result


@cuda_kernel
def _search(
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
    distances: tl.tensor,
    indices: tl.tensor,
    limits: tl.tensor,
    splits: tl.tensor,
    k: tl.int32,
    limit: tl.float64,
    SIZE: tl.constexpr,
    ROUNDS: tl.constexpr,
    METRIC: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # A round finds the next SIZE points after `floor`, the last one written. To find fewer, it starts the list
    # with entries that nothing displaces, so that the one to beat is always the last.
    q, exists, live, query, span = read_queries(
        clouds, queries, labels, order, rows, stride, item_queries, item_slots, labelled, ordered, BLOCK
    )
    furthest = read_limits(limits, limit, q, query[0].dtype)
    if splits is None:
        at, left = q * k, tl.where(exists, k, 0)
    else:
        at = tl.load(splits + q)
        left = tl.where(exists, tl.load(splits + q + 1) - at, 0).to(tl.int32)
    base = tl.where(labelled != 0, 0, span[0])
    floor = tl.full((BLOCK,), -1, furthest.dtype), tl.zeros((BLOCK,), tl.int32)
    while anywhere(left > 0):
        unused, best = tl.maximum(SIZE - left, 0), ()
        for i in tl.static_range(SIZE):
            best += ((tl.where(i < unused, -1, furthest), tl.full((BLOCK,), NO_ROW, tl.int32)),)
        live &= left > 0
        walk, slot = start_walk(query, live), span[0] - LEAF
        while anywhere(walk[2]):
            if boxes is None:
                slot += LEAF
                walk = walk[0], walk[1], walk[2] & (slot < span[1])
            else:
                walk = next_leaf(boxes, width, walk, query, span, floor[0] if ROUNDS else None, best[SIZE - 1], METRIC)
                slot = first_slot(walk, width)
            hits = tl.zeros((BLOCK,), tl.int32)
            for lane in range(LEAF):
                found = _candidate(leaves, boxes, slot + lane, query, span, METRIC)
                hit = found[0] <= best[SIZE - 1][0]
                if ROUNDS:
                    hit &= precedes(floor, found)
                hits |= hit.to(tl.int32) << lane
            hits = tl.where(walk[2], hits, 0)
            while anywhere(hits != 0):
                found = _candidate(leaves, boxes, slot + tl.maximum(lowest_bit(hits), 0), query, span, METRIC)
                best = _insert(best, found, hits != 0, SIZE)
                hits &= hits - 1
        floor = best[SIZE - 1]
        for place in range(SIZE):  # shifts the list out, since unrolled stores take seconds to compile
            missing = best[0][1] == NO_ROW
            tl.store(distances + at + place - unused, tl.where(missing, INF, best[0][0]), unused <= place)
            tl.store(indices + at + place - unused, tl.where(missing, -1, best[0][1] - base), unused <= place)
            best = best[1:] + (floor,)  # noqa: RUF005 (Triton cannot unpack into a tuple)
        live &= floor[1] != NO_ROW
        at, left = at + SIZE, tl.maximum(left - SIZE, 0)
