"""Joining clouds into a batch."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from voxloom.compat.MinkowskiEngine._coordinate_map import as_int32


def batched_coordinates(coords: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None) -> torch.Tensor:
    """(N, D + 1) rows, each led by the number of its cloud, on the CPU by default. For int32 they are floored."""
    clouds = [torch.as_tensor(cloud, device=device or "cpu") for cloud in coords]
    if dtype == torch.int32:
        clouds = [as_int32(cloud.floor() if cloud.is_floating_point() else cloud) for cloud in clouds]
    return torch.cat([torch.nn.functional.pad(cloud.to(dtype), (1, 0), value=i) for i, cloud in enumerate(clouds)])


def sparse_collate(
    coords: Sequence[Any],
    feats: Sequence[Any],
    labels: Any = None,
    dtype: torch.dtype = torch.int32,
    device: Any = None,
) -> tuple[Any, ...]:
    """The batched coordinates, the features and any labels. Labels that are not arrays stay a list."""
    sizes = [[len(cloud) for cloud in arrays] for arrays in (coords, feats)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"sparse_collate: coords has {sizes[0]} rows, but feats {sizes[1]}. Pass one for each.")
    device = device or (coords[0].device if isinstance(coords[0], torch.Tensor) else None)
    batch = batched_coordinates(coords, dtype, device), torch.cat([torch.as_tensor(rows) for rows in feats])
    if labels is None:
        return batch
    arrays = isinstance(labels[0], np.ndarray | torch.Tensor)
    return *batch, torch.cat([torch.as_tensor(rows) for rows in labels]) if arrays else list(labels)


def batch_sparse_collate(data: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None) -> tuple[Any, ...]:
    """`sparse_collate` of a list of (coords, feats) or (coords, feats, labels)."""
    coords, feats, *labels = zip(*data)
    return sparse_collate(coords, feats, labels[0] if labels else None, dtype, device)


@dataclass
class SparseCollation:
    """A data loader's `collate_fn`. With a positive limit, it leaves out the clouds that pass it, and logs that."""

    limit_numpoints: int = -1
    dtype: torch.dtype = torch.int32
    device: Any = None

    def __call__(self, list_data: Sequence[Any]) -> tuple[Any, ...]:
        totals = itertools.accumulate(len(item[0]) for item in list_data)
        kept = [item for item, total in zip(list_data, totals) if not 0 < self.limit_numpoints < total]
        if not kept:
            raise ValueError(f"SparseCollation: no cloud fits in {self.limit_numpoints} points. Raise limit_numpoints.")
        if len(kept) < len(list_data):
            logging.warning("Only %d of %d clouds fit in %d points.", len(kept), len(list_data), self.limit_numpoints)
        return batch_sparse_collate(kept, self.dtype, self.device)
