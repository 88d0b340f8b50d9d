"""Sparse convolution and pooling on the CPU, beside spconv."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import voxloom as vl
import voxloom.compat.spconv.pytorch as drop_in
from benchmarks import scenes
from benchmarks.harness import Row, compare
from benchmarks.networks import (
    DETECTOR_GRID,
    INPUTS,
    HandBuiltUNet,
    SpconvUNet,
    detector_backbone,
    detector_voxels,
    native_twin,
    voxels,
)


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


def _network(way: str, size: float) -> tuple[Any, Any, Any, int]:
    """MinkUNet-18, built in some way but always with the same weights; its first norm, its call and its rows."""
    torch.manual_seed(0)
    (indices, shape), network = voxels(scenes.street(), size), SpconvUNet(drop_in)
    features = torch.randn(len(indices), INPUTS)
    if way in ("spconv", "drop-in"):
        spconv, state = _spconv() if way == "spconv" else drop_in, network.state_dict()
        network = SpconvUNet(spconv)
        network.load_state_dict(state)
        call = lambda: network(spconv.SparseConvTensor(features, indices, shape, 1))  # noqa: E731
    else:
        network = native_twin(network) if way == "SparseUNet" else HandBuiltUNet(native_twin(network))
        call = lambda: network(_native(features, indices)).features  # noqa: E731
    return network, network.stem[0][1], call, len(indices)


@torch.no_grad()
def _inference(way: str, size: float, peer: str, target: float) -> Row:
    (mine, _, ours, rows), (other, _, theirs, _) = _network(way, size), _network(peer, size)
    mine.eval(), other.eval()
    name = f"MinkUNet-18 inference, {way}, maps included, {rows:,} voxels"
    return compare(name, ours, {peer: theirs}, _agrees_with(theirs), target=target)


def _training(way: str, size: float, target: float) -> Row:
    def step(network: torch.nn.Module, norm: Any, forward: Any, rows: int) -> torch.Tensor:
        network.zero_grad()
        forward().square().mean().backward()
        return norm.weight.grad

    ours, peer = _network(way, size), partial(step, *_network("spconv", size))
    name = f"MinkUNet-18 training step, {way}, maps included, {ours[3]:,} voxels"
    return compare(name, partial(step, *ours), {"spconv": peer}, _agrees_with(peer, 5e-2), target=target)


def cpu_unet_inference() -> Iterator[Row]:
    yield _inference("SparseUNet", 0.05, "spconv", 2)
    yield _inference("hand-built", 0.05, "SparseUNet", 0.95)


def cpu_unet_training() -> Iterator[Row]:
    yield _training("SparseUNet", 0.05, 2)


def cpu_unet_on_small_clouds() -> Iterator[Row]:
    yield _inference("drop-in", 0.2, "spconv", 2)
    yield _training("drop-in", 0.4, 1.6)


@torch.no_grad()
def cpu_detector() -> Iterator[Row]:
    indices, spconv = detector_voxels(scenes.street()), _spconv()
    ours, theirs, features = (
        detector_backbone(drop_in).eval(),
        detector_backbone(spconv).eval(),
        torch.randn(len(indices), INPUTS),
    )
    theirs.load_state_dict(ours.state_dict())
    for layer in theirs.modules():  # on the CPU, spconv adds a bias only in training mode
        if isinstance(layer, spconv.conv.SparseConvolution):
            layer.train()
    jobs = [
        lambda network=network, module=module: network(module.SparseConvTensor(features, indices, DETECTOR_GRID, 1))
        for network, module in ((ours, drop_in), (theirs, spconv))
    ]
    name = f"Detector backbone inference, drop-in, maps included, {len(indices):,} voxels"
    yield compare(name, jobs[0], {"spconv": jobs[1]}, _agrees_with(jobs[1]))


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
