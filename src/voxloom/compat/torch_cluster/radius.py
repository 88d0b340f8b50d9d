"""Neighbours within a radius."""

import math

import torch
from torch import Tensor

from voxloom.compat._stacks import ranks, stack_neighbors, stack_spans
from voxloom.compat.torch_cluster._clouds import as_clouds, directed, distance_blocks, in_query_order
from voxloom.frameworks.checks import as_integer
from voxloom.neighbors import PointIndex

_WIDEST = 256  # of a table with a place for every neighbour allowed; past it, only those found take memory


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
    ignore_same_index: bool = False,
) -> Tensor:
    """(2, E): each row of `y`, beside each of the first rows of `x` that are nearer than `r`."""
    cap, r = as_integer("radius", "max_num_neighbors", max_num_neighbors, 0, 2**63), float(r)
    if not (len(x) and len(y) and cap and r):
        return in_query_order([], x)
    edges = _first_within(*as_clouds("radius", x, y, batch_x, batch_y), r, min(cap + ignore_same_index, len(x)))
    if ignore_same_index:
        edges = edges[:, edges[0] != edges[1]]
    return edges[:, ranks(edges[0].contiguous()) < min(cap, len(x))]


def _first_within(x: Tensor, y: Tensor, batch_x: Tensor, batch_y: Tensor, r: float, cap: int) -> Tensor:
    """Sorted edges, among which are the first `cap` of each query."""
    if x.size(1) > 3:
        blocks = []
        for queries, points, distances in distance_blocks(x, y, batch_x, batch_y):
            near = distances < r
            rows, columns = (near & (near.cumsum(1) <= cap)).nonzero(as_tuple=True)
            blocks.append(torch.stack([queries[rows], points[columns]]))
        return in_query_order(blocks, x)
    if cap > _WIDEST or not 0 < r < math.inf or bool((batch_x.diff() < 0).any() | (batch_y.diff() < 0).any()):
        found = PointIndex(x, batch=batch_x).radius(y, r, batch=batch_y)
        keys = (torch.repeat_interleave(found.splits.diff()) * len(x) + found.indices)[found.distances < r].sort()[0]
        return torch.stack([keys // len(x), keys % len(x)])
    clouds = int(max(batch_x[-1], batch_y[-1])) + 1
    counts = {"batch_x": batch_x.bincount(minlength=clouds), "batch_y": batch_y.bincount(minlength=clouds)}
    table = stack_neighbors(x, y, stack_spans("radius", x, y, **counts), cap, r)
    queries, places = (table >= 0).nonzero(as_tuple=True)
    return torch.stack([queries, table[queries, places]])


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """(2, E): the edges between each point and the first of those nearer than `r`."""
    return directed("radius_graph", radius(x, x, r, batch, batch, max_num_neighbors, ignore_same_index=not loop), flow)
