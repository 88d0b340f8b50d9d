"""Nearest neighbours. This also stands in for `mmcv.ops.knn`.

DGCNN and SA-SSD search among points of more than three columns. mmcv reads such memory as points of three, and finds
arbitrary neighbours; here every column counts.
"""

import torch
from torch import Tensor

from voxloom.compat.mmcv import ops
from voxloom.neighbors.items import item_clouds, nearest_in_items

__all__ = ["knn_forward", "three_nn_forward"]

_DISTANCES_AT_ONCE = 2**26


def _is_wide(points: Tensor, queries: Tensor) -> bool:
    return points.ndim == 3 and points.shape[::2] == queries.shape[::2] and points.shape[2] > 3 and points.numel() > 0


@torch.no_grad()
def _nearest_of_wide(points: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """As `nearest_in_items`, by comparing all pairs."""
    (items, size, _), real = points.shape, torch.promote_types(points.dtype, torch.float32)
    points, queries = points.to(real), queries.to(real)
    blocks = queries.split(max(_DISTANCES_AT_ONCE // (items * size), 1), 1)
    indices = torch.cat([torch.cdist(block, points).topk(min(k, size), largest=False).indices for block in blocks], 1)
    found = points[torch.arange(items, device=points.device)[:, None, None], indices]
    squared, spare = (found - queries[:, :, None]).square_().sum(3), (0, k - indices.shape[2])
    return torch.nn.functional.pad(squared, spare, value=torch.inf), torch.nn.functional.pad(indices, spare).int()


def knn(k: int, xyz: Tensor, center_xyz: Tensor | None = None, transposed: bool = False) -> Tensor:
    """`voxloom.compat.mmcv.ops.knn`, for any number of columns from three."""
    points, queries = (x.mT if transposed else x for x in (xyz, xyz if center_xyz is None else center_xyz))
    if _is_wide(points, queries):
        return _nearest_of_wide(points, queries, k)[1].mT.contiguous()
    return ops.knn(k, points, queries)


def knn_forward(xyz: Tensor, new_xyz: Tensor, idx: Tensor, dist2: Tensor, **sizes: int) -> None:
    if _is_wide(xyz, new_xyz):
        squared, indices = _nearest_of_wide(xyz, new_xyz, idx.shape[2])
    else:
        points, queries = item_clouds("knn", xyz=xyz, center_xyz=new_xyz)
        squared, indices = nearest_in_items(points, queries, idx.shape[2], root=False)
    idx.copy_(indices)
    dist2.copy_(squared)


def three_nn_forward(target: Tensor, source: Tensor, dist2: Tensor, idx: Tensor, **sizes: int) -> None:
    knn_forward(source, target, idx, dist2)
    if dist2.dtype == torch.float64:  # mmcv's filler for a missing neighbour, which is inf in narrower types
        dist2.clamp_(max=1e40)
