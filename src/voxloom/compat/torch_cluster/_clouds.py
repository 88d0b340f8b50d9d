"""Clouds with any number of axes. Up to three are searched natively, and more by comparing all pairs."""

from collections.abc import Iterator

import torch
from torch import Tensor

from voxloom.frameworks.checks import check_choice, check_same_rows

_PAIRS = 2**24  # distances held at a time


def as_cloud(caller: str, points: Tensor, batch: Tensor | None) -> tuple[Tensor, Tensor]:
    """(N, D) floats with D at least 3, and (N,) int64 labels."""
    points = points.detach()[:, None] if points.dim() == 1 else points.detach().flatten(1)
    points = points.to(torch.promote_types(points.dtype, torch.float32))
    batch = points.new_zeros(len(points), dtype=torch.int64) if batch is None else batch.long()
    check_same_rows(caller, "batch", batch, "the cloud", points)
    return torch.nn.functional.pad(points, (0, 3 - points.size(1))) if points.size(1) < 3 else points, batch


def as_clouds(
    caller: str, x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The same for points and queries, in the order given."""
    if x.shape[1:].numel() != y.shape[1:].numel():
        raise ValueError(f"{caller}: x has shape {tuple(x.shape)} and y {tuple(y.shape)}. Pass points of one width.")
    (x, batch_x), (y, batch_y) = as_cloud(caller, x, batch_x), as_cloud(caller, y, batch_y)
    return x, y.to(x.dtype), batch_x, batch_y


def distance_blocks(x: Tensor, y: Tensor, batch_x: Tensor, batch_y: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Some rows of `y`, the rows of `x` in their cloud, and the distances between them."""
    for label in batch_y.unique().tolist():
        points = (batch_x == label).nonzero()[:, 0]
        if len(points):
            centre = x[points].mean(0).nan_to_num(0, 0, 0)  # `cdist` expands the squares, which loses digits far from 0
            cloud = x[points] - centre
            for queries in (batch_y == label).nonzero()[:, 0].split(max(_PAIRS // len(points), 1)):
                yield queries, points, torch.cdist(y[queries] - centre, cloud)


def in_query_order(blocks: list[Tensor], like: Tensor) -> Tensor:
    """Join (2, E) blocks of edges."""
    edges = torch.cat([like.new_empty((2, 0), dtype=torch.int64), *blocks], 1)
    return edges[:, edges[0].argsort(stable=True)]


def directed(caller: str, edges: Tensor, flow: str) -> Tensor:
    """Edges from (query, neighbour), in the order that a graph wants."""
    check_choice(caller, "flow", flow, ("source_to_target", "target_to_source"))
    return edges.flip(0) if flow == "source_to_target" else edges
