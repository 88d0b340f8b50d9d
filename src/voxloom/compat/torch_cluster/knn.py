"""Nearest neighbours."""

import torch
from torch import Tensor

from voxloom.compat.torch_cluster._clouds import as_clouds, directed, distance_blocks, in_query_order
from voxloom.frameworks.checks import as_integer
from voxloom.neighbors import PointIndex


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """(2, E): each row of `y`, beside each of its k nearest rows of `x`, nearest first."""
    k = min(as_integer("knn", "k", k, 0), len(x))
    if not k or not len(y):
        return in_query_order([], x)
    x, y, batch_x, batch_y = as_clouds("knn", x, y, batch_x, batch_y)
    if cosine:
        x, y = torch.nn.functional.normalize(x), torch.nn.functional.normalize(y)
    if x.size(1) == 3:
        found = PointIndex(x, batch=batch_x).knn(y, k, batch=batch_y).indices
        queries, places = (found >= 0).nonzero(as_tuple=True)
        return torch.stack([queries, found[queries, places]])
    blocks = []
    for queries, points, distances in distance_blocks(x, y, batch_x, batch_y):
        found = points[distances.topk(min(k, len(points)), largest=False).indices]
        blocks.append(torch.stack([queries[:, None].expand_as(found), found]).flatten(1))
    return in_query_order(blocks, x)


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """(2, E): the edges between each point and its k nearest."""
    edges = knn(x, x, k if loop else k + 1, batch, batch, cosine)
    return directed("knn_graph", edges if loop else edges[:, edges[0] != edges[1]], flow)


def nearest(x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None) -> Tensor:
    """(N,): the nearest row of `y` to each row of `x`."""
    if any(batch is not None and bool((batch.diff() < 0).any()) for batch in (batch_x, batch_y)):
        raise ValueError("nearest: batch_x or batch_y is not sorted. Sort the rows by cloud.")
    rows = knn(y, x, 1, batch_y, batch_x)[1]
    if len(rows) != len(x):
        raise ValueError(
            f"nearest: {len(x) - len(rows)} rows of x are not finite, or are in a cloud that y lacks. Drop them."
        )
    return rows
