"""Farthest point sampling."""

import torch
from torch import Tensor

from voxloom.compat.torch_cluster._clouds import as_cloud
from voxloom.neighbors import farthest_points


def fps(
    src: Tensor,
    batch: Tensor | None = None,
    ratio: Tensor | float | None = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | list[int] | None = None,
) -> Tensor:
    """The rows of a share of each cloud, rounded up. `ratio` is one number, or one for each cloud."""
    if ptr is not None:
        batch = torch.repeat_interleave(torch.as_tensor(ptr, device=src.device).diff())
    points, batch = as_cloud("fps", src, batch)
    if points.size(1) > 3:
        raise NotImplementedError(
            f"fps: src has {points.size(1)} columns, and voxloom samples up to 3. Pass positions."
        )
    if not len(points):
        return batch
    sizes = batch.bincount(minlength=(batch_size or 0) if ptr is None else len(ptr) - 1)
    counts = (sizes * torch.as_tensor(0.5 if ratio is None else ratio).to(points)).ceil().long()
    present = sizes > 0
    batch, sizes, counts = (present.cumsum(0) - 1)[batch], sizes[present], counts[present]
    start = None
    if random_start:
        places = torch.randint(2**62, sizes.shape, device=src.device) % sizes
        start = batch.argsort(stable=True)[sizes.cumsum(0) - sizes + places]
    return farthest_points(points, counts, batch=batch, start=start)
