"""The drop-ins on the CPU, each beside the package that it replaces and called in the same way."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import voxloom as vl
from benchmarks import scenes
from benchmarks.harness import Row, compare
from benchmarks.networks import voxels

CHANNELS = 64


def _close(ours: Any, theirs: Any, _: str) -> None:
    for mine, expected in zip(ours, theirs, strict=True):
        assert (mine - expected).norm() <= 1e-4 * expected.norm()


def _csr_job(module: Any, indices: torch.Tensor, weighted: bool) -> Any:
    """A 3³ submanifold convolution over lists that are already made, and both of its gradients."""
    torch.manual_seed(0)
    lists, none = vl.Sites(indices[:, 1:]).subm_map(3).lists(), torch.empty(0)
    x, g = torch.randn(2, len(indices), CHANNELS)
    operands = torch.randn(3, 3, 3, CHANNELS, CHANNELS).requires_grad_(), x.requires_grad_()
    edges = lists.indices.int(), lists.taps.byte(), torch.rand(len(lists.taps)) if weighted else none, lists.splits

    def job() -> tuple[torch.Tensor, ...]:
        y = module.ops.sparse_conv(*operands, none, *edges, normalize=weighted)
        return y.detach(), *torch.autograd.grad(y, operands, g)

    return job


def _open3d_modules() -> tuple[Any, Any]:
    import open3d.ml.torch

    import voxloom.compat.open3d.ml.torch

    return voxloom.compat.open3d.ml.torch, open3d.ml.torch


def _csr_row(scene: str, indices: torch.Tensor, *, weighted: bool = False) -> Row:
    ours, theirs = (_csr_job(module, indices, weighted) for module in _open3d_modules())
    what = "with importances, normalisation and gradients" if weighted else "with gradients"
    name = f"CSR convolution through the Open3D drop-in, {CHANNELS} channels, {what}, {scene}, {len(indices):,} voxels"
    return compare(name, ours, {"Open3D": theirs}, _close, target=3)


def cpu_csr_street() -> Iterator[Row]:
    yield _csr_row("street", voxels(scenes.street(), 0.1)[0])


def cpu_csr_weighted() -> Iterator[Row]:
    yield _csr_row("street", voxels(scenes.street(), 0.1)[0], weighted=True)


def cpu_csr_room() -> Iterator[Row]:
    yield _csr_row("room", voxels(scenes.room(), 0.01)[0])


def cpu_csr_shuffled() -> Iterator[Row]:
    yield _csr_row("shuffled street", torch.from_numpy(scenes.shuffled(voxels(scenes.street(), 0.1)[0].numpy())))


def cpu_csr_large() -> Iterator[Row]:
    yield _csr_row("ten sweeps", voxels(scenes.enlarged(scenes.street(), 10), 0.06)[0])


def cpu_open3d_layer() -> Iterator[Row]:
    positions = voxels(scenes.street(), 0.1)[0][:, 1:] + 0.5
    x = torch.randn(len(positions), 32)
    ours, theirs = (module.layers.SparseConv(32, 32, [3, 3, 3]).requires_grad_(False) for module in _open3d_modules())
    ours.load_state_dict(theirs.state_dict())

    def job(layer: Any) -> list[torch.Tensor]:
        return [layer(x, positions, positions, 1.0)]

    name = f"Open3D's SparseConv layer from raw positions, 32 channels, street, {len(x):,} voxels"
    yield compare(name, partial(job, ours), {"Open3D": partial(job, theirs)}, _close)


def cpu_paddle_max_pool() -> Iterator[Row]:
    import paddle

    from voxloom.compat.paddle.sparse.nn import functional

    indices, shape = voxels(scenes.street(), 0.4)
    values = paddle.randn([len(indices), CHANNELS])
    x = paddle.sparse.sparse_coo_tensor(indices.numpy().T.copy(), values, [1, *shape, CHANNELS])

    def agree(ours: Any, theirs: Any, _: str) -> None:
        np.testing.assert_array_equal(ours.indices().numpy(), theirs.indices().numpy())
        np.testing.assert_array_equal(ours.values().numpy(), theirs.values().numpy())

    ours, theirs = (partial(module.max_pool3d, x, 3, 2, 1) for module in (functional, paddle.sparse.nn.functional))
    name = f"Max pooling through the Paddle drop-in, map included, {CHANNELS} channels, street, {len(indices):,} voxels"
    yield compare(name, ours, {"Paddle": theirs}, agree, target=100)
