"""Sparse convolution and pooling on the CPU, beside spconv."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import voxloom as vl
from benchmarks import scenes
from benchmarks.harness import Row, compare
from benchmarks.networks import INPUTS, SpconvUNet, native_twin, voxels


def _spconv() -> Any:
    import spconv.pytorch

    spconv.pytorch.ops.get_current_stream = lambda: 0  # or its backward pass asks for a GPU
    return spconv.pytorch


def _on_one_thread(job: Any) -> Any:
    """spconv's convolution gets a few rows wrong on several threads: it is timed on all, and checked on one."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return job()
    finally:
        torch.set_num_threads(threads)


def _agrees_with(job: Any, tolerance: float = 1e-4) -> Any:
    def agree(ours: torch.Tensor, *_: Any) -> None:
        expected = _on_one_thread(job)
        assert (ours - expected).norm() <= tolerance * expected.norm()

    return agree


def _native(features: torch.Tensor, indices: torch.Tensor) -> vl.SparseTensor:
    return vl.SparseTensor(features, indices[:, 1:], batch=indices[:, 0])


@torch.no_grad()
def _layer(
    scene: str, indices: torch.Tensor, shape: list[int], channels: int, target: float | None, *, relu: bool = False
) -> Row:
    spconv, features = _spconv(), torch.randn(len(indices), channels)
    features = features.relu() if relu else features
    layer = spconv.SubMConv3d(channels, channels, 3, bias=False, indice_key="near").eval()
    mapped = layer(spconv.SparseConvTensor(features, indices, shape, len(indices[:, 0].unique())))
    mapped, x = mapped.replace_feature(features), _native(features, indices)
    weight = layer.weight.movedim(0, -1).contiguous()

    def theirs() -> torch.Tensor:
        return layer(mapped).features

    name = f"Submanifold layer, {channels} channels{' after a ReLU' * relu}, {scene}, {len(indices):,} voxels"
    return compare(
        name, lambda: vl.subm_conv(x, weight).features, {"spconv": theirs}, _agrees_with(theirs), target=target
    )


def cpu_narrow_layer() -> Iterator[Row]:
    for channels in (32, 64):
        yield _layer("street", *voxels(scenes.street(), 0.1), channels, 2)


def cpu_wide_layer() -> Iterator[Row]:
    """Beside a 2048² product, scaled to the layer's useful operations: a ratio of 1 is the dense rate."""
    indices, shape = voxels(scenes.street(), 0.1)
    square = torch.randn(2048, 2048)
    for channels in (128, 256):
        yield _layer("street", indices, shape, channels, None)
        x, weight = _native(torch.randn(len(indices), channels), indices), torch.randn(3, 3, 3, channels, channels)
        share = int(x.sites.subm_map(3).rulebook().counts.sum()) * channels**2 / 2048**3
        peers = {"torch.mm": partial(torch.mm, square, square)}
        name = f"The same, {channels} channels, beside as many operations at the rate of a 2048² product"
        yield compare(name, partial(vl.subm_conv, x, weight), peers, None, target=0.85, peer_scale=share)


def cpu_rectified_layer() -> Iterator[Row]:
    """Half the features are zero, as inside a network."""
    yield _layer("street", *voxels(scenes.street(), 0.1), 128, None, relu=True)


def cpu_layer_on_other_scenes() -> Iterator[Row]:
    yield _layer("room", *voxels(scenes.room(), 0.01), 64, 2)
    indices, shape = voxels(scenes.street(), 0.1)
    yield _layer("street, shuffled", indices[torch.randperm(len(indices))], shape, 64, 2)
    yield _layer("ten streets", *voxels(scenes.street(), 0.1, 10), 64, 2)


def _networks() -> tuple[Any, Any, int]:
    spconv, (indices, shape) = _spconv(), voxels(scenes.street(), 0.05)
    features, peer = torch.randn(len(indices), INPUTS), SpconvUNet(spconv)
    twin = native_twin(peer)
    ours = twin, lambda: twin(_native(features, indices)).features
    return ours, (peer, lambda: peer(spconv.SparseConvTensor(features, indices, shape, 1))), len(indices)


def cpu_unet_inference() -> Iterator[Row]:
    (twin, ours), (peer, theirs), rows = _networks()
    twin.eval(), peer.eval()
    with torch.no_grad():
        name = f"MinkUNet-18 inference, maps included, {rows:,} voxels"
        yield compare(name, ours, {"spconv": theirs}, _agrees_with(theirs), target=2)


def cpu_unet_training() -> Iterator[Row]:
    def step(network: torch.nn.Module, forward: Any) -> torch.Tensor:
        network.zero_grad()
        forward().square().mean().backward()
        return network.stem[0].norm.weight.grad if hasattr(network.stem[0], "norm") else network.stem[0][1].weight.grad

    ours, theirs, rows = _networks()
    name, peer = f"MinkUNet-18 training step, maps included, {rows:,} voxels", partial(step, *theirs)
    yield compare(name, partial(step, *ours), {"spconv": peer}, _agrees_with(peer, 5e-2), target=2)


def cpu_max_pool() -> Iterator[Row]:
    spconv, (indices, shape) = _spconv(), voxels(scenes.street(), 0.1)
    features, layer = torch.rand(len(indices), 64), spconv.SparseMaxPool3d(3, 2, 1)

    def ours() -> vl.SparseTensor:
        x = vl.SparseTensor(features, indices[:, 1:], batch=indices[:, 0], shape=shape)
        return vl.sparse_pool(x, 3, stride=2, padding=1)

    def agree(y: vl.SparseTensor, theirs: Any, _: str) -> None:
        sites, order = theirs.indices.unique(dim=0, return_inverse=True)
        assert torch.equal(y.coords, sites[:, 1:]) and torch.equal(y.features[order], theirs.features)

    peers = {"spconv": lambda: layer(spconv.SparseConvTensor(features, indices, shape, 1))}
    yield compare(f"Max pooling, 64 channels, map included, {len(indices):,} voxels", ours, peers, agree, target=5)


def cpu_growth() -> Iterator[Row]:
    """Time and memory should grow as the voxels do."""
    near, down = (torch.randn(k, k, k, 32, 32, requires_grad=True) for k in (3, 2))

    def job(features: torch.Tensor, indices: torch.Tensor) -> None:
        x = vl.subm_conv(_native(features, indices), near)
        y = vl.sparse_conv_transpose(vl.sparse_conv(x, down, stride=2), down, stride=2, onto=x)
        torch.autograd.grad(vl.sparse_pool(y, 3, stride=2).features.sum(), (features, near, down))

    indices = voxels(scenes.street(), 0.1, 20)[0]
    for rows in (100_000, 1_000_000):
        name = f"Three convolutions and a pool, with maps and gradients, {rows:,} voxels"
        yield compare(name, partial(job, torch.randn(rows, 32, requires_grad=True), indices[:rows]), {}, None)


def cpu_small_call() -> Iterator[Row]:
    x, weight = _native(torch.randn(100, 16), voxels(scenes.street(), 0.1)[0][:100]), torch.randn(3, 3, 3, 16, 16)
    yield compare(
        "Planned submanifold layer, 16 channels, 100 voxels", partial(vl.subm_conv, x, weight), {}, None, limit=0.1
    )
