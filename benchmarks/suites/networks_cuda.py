"""Whole networks on a GPU, beside spconv, with a new cloud and new maps in every call."""

import importlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch

import voxloom as vl
from benchmarks import networks, scenes
from benchmarks.harness import Job, Row, compare
from benchmarks.suites.sparse_cuda import DROP_IN, agree

# Scaling a street changes its number of voxels. These spread that by about a fifth either way, in no order.
SCALES = 1.0, 0.68, 1.3, 0.85, 1.5, 1.15


class Stream(NamedTuple):
    """Batches of voxels on one grid, each as features and rows of (batch, *coords)."""

    network: str
    batches: list[tuple[torch.Tensor, torch.Tensor]]
    shape: list[int]
    clouds: int

    def __str__(self) -> str:
        sizes = [len(indices) for _, indices in self.batches]
        return f"{len(sizes)} calls on {min(sizes):,} to {max(sizes):,} voxels"


@cache
def _stream(network: str, clouds: int) -> Stream:
    streets = [scale * networks.turned(scenes.street(), 0.1 * turn) for turn, scale in enumerate(SCALES)]
    if network == "MinkUNet-18":
        rows, shapes = zip(*(networks.voxels(street, 0.05, clouds) for street in streets))
    else:
        rows, shapes = [networks.detector_voxels(street, clouds) for street in streets], [networks.DETECTOR_GRID]
    batches = [(torch.randn(len(indices), networks.INPUTS, device="cuda"), indices.cuda()) for indices in rows]
    return Stream(network, batches, [*map(max, zip(*shapes))], clouds)


def _on_spconv(stream: Stream, module: str) -> tuple[torch.nn.Module, Callable[..., Any]]:
    """The network, with the same weights on any module, and what makes its input."""
    spconv, make = importlib.import_module(module), networks.SpconvUNet
    make = make if stream.network == "MinkUNet-18" else networks.detector_backbone
    torch.manual_seed(0)
    with torch.device("cuda"):  # 22 million weights take seconds to draw on the CPU
        state, network = make(importlib.import_module(DROP_IN)).state_dict(), make(spconv).cuda()
    network.load_state_dict(state)
    return network, lambda features, indices: spconv.SparseConvTensor(features, indices, stream.shape, stream.clouds)


def _native(stream: Stream, hand_built: bool) -> tuple[torch.nn.Module, Callable[..., Any]]:
    with torch.device("cuda"):
        network = networks.native_twin(_on_spconv(stream, DROP_IN)[0])
        network = networks.HandBuiltUNet(network) if hand_built else network

    def tensor(features: torch.Tensor, indices: torch.Tensor) -> vl.SparseTensor:
        return vl.SparseTensor(features, indices[:, 1:], batch=indices[:, 0], batch_size=stream.clouds)

    return network, tensor


def job(stream: Stream, way: str, mode: str) -> Job:
    """A pass over the stream that waits for each result, as a program that uses them must.

    Args:
        stream: The inputs, and which network.
        way: "spconv", "drop-in", "SparseUNet" or "hand-built".
        mode: "inference", "captured" or "training".
    """
    modules = {"spconv": "spconv.pytorch", "drop-in": DROP_IN}
    network, tensor = _on_spconv(stream, modules[way]) if way in modules else _native(stream, way == "hand-built")
    batches, training = stream.batches, mode == "training"
    if not training:
        batches, network = [(features.half(), indices) for features, indices in batches], network.half().eval()
    call = vl.nn.capture(network) if mode == "captured" else network

    def step(features: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        with torch.set_grad_enabled(training), torch.autocast("cuda", enabled=training):
            y = call(tensor(features, indices))
            y = getattr(y, "features", y)
        if training:
            y.float().square().mean().backward()
            network.zero_grad()
        torch.cuda.synchronize()
        assert getattr(call, "refusal", None) is None
        return y.detach()

    return lambda: tuple(step(*batch) for batch in batches)


def _row(network: str, way: str, mode: str, target: float, clouds: int = 1) -> Row:
    stream = _stream(network, clouds)
    what = {"inference": "float16 inference", "captured": "captured float16 inference"}.get(mode, "training steps")
    ours, theirs = job(stream, way, mode), job(stream, "spconv", "inference" if mode == "captured" else mode)
    name, check = f"{network}, {way}, {what}, {stream}", partial(agree, tolerance=3e-2)
    return compare(name, ours, {"spconv": theirs}, check, device="cuda", target=target)


def cuda_captured() -> Iterator[Row]:
    for way in "SparseUNet", "hand-built", "drop-in":
        yield _row("MinkUNet-18", way, "captured", 5)
    yield _row("Detector backbone", "drop-in", "captured", 5)


def cuda_eager() -> Iterator[Row]:
    yield _row("MinkUNet-18", "SparseUNet", "inference", 3)
    for network in "MinkUNet-18", "Detector backbone":
        yield _row(network, "drop-in", "inference", 2.5)


def cuda_training() -> Iterator[Row]:
    yield _row("MinkUNet-18", "SparseUNet", "training", 2.8, clouds=4)
    yield _row("MinkUNet-18", "drop-in", "training", 2.3, clouds=4)
    yield _row("Detector backbone", "drop-in", "training", 2.2, clouds=4)


def cuda_tenfold() -> Iterator[Row]:
    yield _row("MinkUNet-18", "SparseUNet", "inference", 3, clouds=10)
