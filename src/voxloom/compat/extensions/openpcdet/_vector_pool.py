"""The vector pooling of PV-RCNN++: features of a query's neighbours, gathered into a small grid around it.

A neighbourhood is a ball or a cube, border included, and is taken in order of row. Where the caller's lists are too
short, an operator only says how long they must be, and OpenPCDet calls it again.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from voxloom.compat._stacks import ranks, stack_neighbors, stack_spans
from voxloom.neighbors.items import item_clouds, nearest_in_items
from voxloom.segments import segment_reduce

__all__ = [
    "query_stacked_local_neighbor_idxs_wrapper_stack",
    "query_three_nn_by_stacked_local_idxs_wrapper_stack",
    "vector_pool_grad_wrapper",
    "vector_pool_wrapper",
]

_BALL, _FIRST_IN_CELL = 1, 1  # the neighbor_type that is no cube, and the pooling_type that is no mean
_LONGEST_LIST, _FIRST_WIDTH = 1000, 128


def _neighbors(
    xyz: Tensor, counts: Tensor, new_xyz: Tensor, new_counts: Tensor, distance: float, neighbor_type: int, width: int
) -> Tensor:
    """(Q, width) rows of each query's first neighbours, padded with -1."""
    spans = stack_spans("vector_pool", xyz, new_xyz, xyz_batch_cnt=counts, new_xyz_batch_cnt=new_counts)
    shape = {"closed": True, "cube": neighbor_type != _BALL}
    return stack_neighbors(xyz.float(), new_xyz.float(), spans, width, float(distance), **shape)


def query_stacked_local_neighbor_idxs_wrapper_stack(
    xyz: Tensor,
    counts: Tensor,
    new_xyz: Tensor,
    new_counts: Tensor,
    lists: Tensor,
    start_len: Tensor,
    total: Tensor,
    mean_length: int,
    distance: float,
    nsample: int,
    neighbor_type: int,
) -> None:
    """Put each query's first neighbours in `lists`, and where they start and how many they are in `start_len`."""
    width = nsample if 0 < nsample < _LONGEST_LIST else _LONGEST_LIST
    table = _neighbors(xyz, counts, new_xyz, new_counts, distance, neighbor_type, width)
    rows, lengths = table[table >= 0], (table >= 0).sum(1)
    start_len.copy_(torch.stack([lengths.cumsum(0) - lengths, lengths], 1))
    total.fill_(len(rows))
    if len(rows) <= len(lists):
        lists[: len(rows)] = rows


@torch.no_grad()
def query_three_nn_by_stacked_local_idxs_wrapper_stack(
    xyz: Tensor,
    new_xyz: Tensor,
    centers: Tensor,
    idx: Tensor,
    dist2: Tensor,
    lists: Tensor,
    start_len: Tensor,
    m: int,
    cells: int,
) -> None:
    """For each of a query's `centers`, find the three nearest in its list. The nearest stands in for missing ones."""
    starts, lengths = start_len.split(1, 1)
    places = torch.arange(max(int(lengths.max()), 1) if m else 1, dtype=torch.int32, device=xyz.device)
    table = pad(lists, (0, 1), value=-1)[(starts + places).where(places < lengths, -1)]
    # Padded with NaN, the lists are equal items, which a GPU scans without building a tree.
    points, queries = item_clouds("vector_pool", xyz=pad(xyz, (0, 0, 0, 1), value=torch.nan)[table], centers=centers)
    squared, nearest = nearest_in_items(points, queries, 3, root=False)
    found = squared < torch.inf
    idx.copy_(table.gather(1, nearest.where(found, nearest[..., :1]).flatten(1).long()).view_as(idx))
    dist2.copy_(squared.where(found, squared[..., :1]))


@torch.no_grad()
def vector_pool_wrapper(
    xyz: Tensor,
    counts: Tensor,
    features: Tensor,
    new_xyz: Tensor,
    new_counts: Tensor,
    sums: Tensor,
    offset_sums: Tensor,
    cell_counts: Tensor,
    triples: Tensor,
    x_cells: int,
    y_cells: int,
    z_cells: int,
    distance: float,
    use_xyz: int,
    capacity: int,
    nsample: int,
    neighbor_type: int,
    pooling_type: int,
) -> int:
    """Sum features and offsets by cell. Each neighbour that was used is listed in `triples` as row, query and cell."""
    search = partial(_neighbors, xyz, counts, new_xyz, new_counts, distance, neighbor_type)
    table = search(_FIRST_WIDTH)
    while (table[:, -1] >= 0).any():
        table = search(4 * table.shape[1])
    queries, columns = torch.where(table >= 0)
    rows = table[queries, columns].long()
    offsets, size = xyz[rows] - new_xyz[queries], cell_counts.shape[1]
    x, y, z = ((offsets + distance) / (2 * distance / xyz.new_tensor([x_cells, y_cells, z_cells]))).floor().long().T
    cells = queries * size + ((x * y_cells + y) * z_cells + z).clamp(0, size - 1)
    used = torch.arange(len(rows), device=rows.device)
    if pooling_type == _FIRST_IN_CELL:
        ascending, order = cells.sort(stable=True)
        used = order[ranks(ascending) == 0].sort().values
    if nsample > 0:
        used = used[ranks(queries[used]) < nsample]
    if len(used) <= capacity:
        rows, cells = rows[used], cells[used]
        folded = _folded(features, sums.shape[1] // size, pooling_type)
        sums.copy_(segment_reduce(folded[rows], cells, cell_counts.numel()).view_as(sums))
        if use_xyz:
            offset_sums.copy_(segment_reduce(offsets[used], cells, cell_counts.numel()).view_as(offset_sums))
        cell_counts.copy_(cells.bincount(minlength=cell_counts.numel()).view_as(cell_counts))
        triples[: len(used)] = torch.stack([rows, cells // size, cells % size], 1)
    return len(used)


def _folded(features: Tensor, channels: int, pooling_type: int) -> Tensor:
    """Wider features are cut into parts of so many channels. A mean adds the parts, and a choice takes the last."""
    parts = features.unflatten(1, (-1, channels))
    return parts[:, -1] if pooling_type == _FIRST_IN_CELL else parts.sum(1)


@torch.no_grad()
def vector_pool_grad_wrapper(grad_out: Tensor, cell_counts: Tensor, triples: Tensor, grad_in: Tensor) -> None:
    rows, queries, cells = triples.long().T
    shares = grad_out.unflatten(1, (cell_counts.shape[1], -1)) / cell_counts.clamp(min=1)[..., None]
    gradient = segment_reduce(shares[queries, cells], rows, len(grad_in))
    grad_in.copy_(gradient.tile(1, grad_in.shape[1] // gradient.shape[1]))
