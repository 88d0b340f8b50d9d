"""Segment reductions and softmax: a scan's points into its voxels, planning and gradient included."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

import voxloom as vl
from benchmarks import scenes
from benchmarks.harness import Row, compare

CHANNELS = 64


def _scatter_reduce(features: torch.Tensor, index: torch.Tensor, count: int, reduce: str) -> torch.Tensor:
    spread = index[:, None].expand_as(features)
    return features.new_zeros(count, CHANNELS).scatter_reduce(0, spread, features, reduce, include_self=False)


def _scatter_softmax(features: torch.Tensor, index: torch.Tensor, count: int) -> torch.Tensor:
    terms = (features - _scatter_reduce(features.detach(), index, count, "amax").index_select(0, index)).exp()
    totals = features.new_zeros(count, CHANNELS).scatter_add(0, index[:, None].expand_as(terms), terms)
    return terms / totals.index_select(0, index)


def _rows(scene: str, cloud: np.ndarray, size: float, device: str, target: float) -> Iterator[Row]:
    voxels = vl.voxel_pool(cloud, None, size)
    index, count = torch.from_numpy(voxels.inverse).to(device), len(voxels.coords)
    # No two values of a channel are equal, since PyTorch shares out the gradient of a tie.
    ranks = torch.stack([torch.randperm(len(cloud), device=device) for _ in range(CHANNELS)], 1)
    features = (ranks / len(cloud)).requires_grad_()
    seeds = {rows: torch.randn(rows, CHANNELS, device=device) for rows in (count, len(cloud))}

    def step(function: Callable[..., torch.Tensor], **options: str) -> Callable[[], tuple[torch.Tensor, ...]]:
        def job() -> tuple[torch.Tensor, ...]:
            result = function(features, index, count, **options)
            return result, *torch.autograd.grad(result, features, seeds[result.shape[0]])

        return job

    def agree(ours: tuple[torch.Tensor, ...], theirs: tuple[torch.Tensor, ...], _: str) -> None:
        torch.testing.assert_close(ours[0], theirs[0], atol=1e-5, rtol=1e-4)
        live = features.detach() != 0  # PyTorch counts the zero that it started from as a tie
        torch.testing.assert_close(ours[1] * live, theirs[1] * live, atol=1e-5, rtol=1e-4)

    title = f"with gradient, {CHANNELS} channels, {scene}"
    for reduce, theirs in ("mean", "mean"), ("max", "amax"):
        ours, peers = step(vl.segment_reduce, reduce=reduce), {"scatter_reduce": step(_scatter_reduce, reduce=theirs)}
        yield compare(f"Segment {reduce} {title}", ours, peers, agree, device=device, target=target)
    peers = {"scatter_reduce": step(_scatter_softmax)}
    yield compare(f"Segment softmax {title}", step(vl.segment_softmax), peers, agree, device=device)


def cpu_street() -> Iterator[Row]:
    return _rows("street", scenes.street(), 0.1, "cpu", 3)


def cpu_room() -> Iterator[Row]:
    return _rows("room", scenes.room(), 0.02, "cpu", 3)


def cuda_street() -> Iterator[Row]:
    return _rows("street", scenes.street(), 0.1, "cuda", 1.5)


def cuda_tenfold() -> Iterator[Row]:
    return _rows("street × 10", scenes.enlarged(scenes.street(), 10), 0.1, "cuda", 1.5)
