"""Selecting from each voxel the point nearest to its centre, or the mode of each channel."""

import torch

from voxloom.primitives.cuda.maxima import segment_max


def nearest_to_center(
    points: torch.Tensor, centres: torch.Tensor, splits: torch.Tensor, order: torch.Tensor, inverse: torch.Tensor
) -> tuple[torch.Tensor]:
    if not len(centres):
        return (order.new_empty(0),)
    x, y, z = (points - centres[inverse]).square().unbind(1)
    return (segment_max((x + y + z)[:, None], splits, order, smallest=True, winners=True)[1].view(-1),)


def segment_mode(
    x: torch.Tensor, splits: torch.Tensor, order: torch.Tensor, inverse: torch.Tensor
) -> tuple[torch.Tensor]:
    (rows, channels), voxels = x.shape, len(splits) - 1
    if not voxels or not channels:
        return (x.new_empty((voxels, channels)),)
    # Each channel is sorted by (voxel, value). The longest run in a voxel then wins, and of several the first.
    values, by_value = x.T.contiguous().sort(dim=1)
    voxel, by_voxel = torch.where(inverse < 0, voxels, inverse)[by_value].sort(dim=1, stable=True)
    values = values.gather(1, by_voxel)
    opens = torch.ones_like(values, dtype=torch.bool)
    opens[:, 1:] = (values[:, 1:] != values[:, :-1]) | (voxel[:, 1:] != voxel[:, :-1])
    _, run, lengths = opens.view(-1).cumsum(0).unique_consecutive(return_inverse=True, return_counts=True)
    votes = torch.where(values.isnan(), rows, lengths[run].view(channels, rows)).T.contiguous()
    places = torch.arange(rows, dtype=torch.int32, device=x.device)
    winners = segment_max(votes, splits, places, smallest=False, winners=True)[1]
    return (values.T.gather(0, winners.long()).contiguous(),)
