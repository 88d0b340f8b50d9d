"""The submanifold layer and MinkUNet-18 on a GPU, beside spconv, spconv-triton and FlexGEMM."""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

import voxloom as vl
from benchmarks import networks, scenes
from benchmarks.harness import Job, Row, Timing, compare

WIDTHS = 32, 64, 128, 256
PEERS = {"spconv": "spconv.pytorch", "spconv-triton": "spconv_triton.pytorch"}
DROP_IN = "voxloom.compat.spconv.pytorch"


class Scene(NamedTuple):
    """Voxels on the GPU, as spconv takes them and as voxloom does."""

    name: str
    indices: torch.Tensor
    coords: torch.Tensor
    batch: torch.Tensor
    shape: list[int]
    clouds: int

    def features(self, channels: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.randn(len(self.indices), channels, dtype=dtype, device="cuda")

    def native(self, features: torch.Tensor) -> vl.SparseTensor:
        return vl.SparseTensor(features, self.coords, batch=self.batch, shape=self.shape, batch_size=self.clouds)

    def foreign(self, spconv: Any, features: torch.Tensor) -> Any:
        return spconv.SparseConvTensor(features, self.indices, self.shape, self.clouds)


@cache
def _scene(cloud: str = "street", size: float = 0.05, clouds: int = 1, shuffled: bool = False) -> Scene:
    indices, shape = networks.voxels(getattr(scenes, cloud)(), size, clouds)
    if shuffled:
        indices = indices[np.random.default_rng(0).permutation(len(indices))]
    indices, name = indices.cuda(), f"{len(indices):,} {'shuffled ' * shuffled}{cloud} voxels"
    return Scene(name, indices, indices[:, 1:].contiguous(), indices[:, 0].contiguous(), shape, clouds)


def agree(ours: Any, theirs: Any, peer: str, tolerance: float = 5e-3) -> None:
    for a, b in zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]:
        error = ((a.float() - b.float()).norm() / b.float().norm()).item()
        assert error < tolerance, f"{peer} differs by {error:.2g}"


def _native_layer(scene: Scene, x: torch.Tensor, weight: torch.Tensor, g: torch.Tensor | None, fresh: bool) -> Job:
    layer, planned = vl.nn.SubMConv(*weight.shape[3:], bias=False).to(x), scene.native(x)
    layer.load_state_dict({"weight": weight})

    def job() -> Any:
        y = layer(scene.native(x) if fresh else planned).features
        return y if g is None else (y, *torch.autograd.grad(y, (x, layer.weight), g))

    return job


def _foreign_layer(
    peer: str, scene: Scene, x: torch.Tensor, weight: torch.Tensor, g: torch.Tensor | None, fresh: bool
) -> Job:
    spconv = importlib.import_module(PEERS[peer])
    layer = spconv.SubMConv3d(*weight.shape[3:], 3, bias=False, indice_key="near").to(x).train(g is not None)
    layer.weight.data.copy_(weight.movedim(-1, 0))
    planned = layer(scene.foreign(spconv, x)).replace_feature(x)

    def job() -> Any:
        y = layer(scene.foreign(spconv, x) if fresh else planned).features
        if g is None:
            return y
        dx, dw = torch.autograd.grad(y, (x, layer.weight), g)
        return y, dx, dw.movedim(0, -1)

    return job


def _flex_gemm_layer(scene: Scene, x: torch.Tensor, weight: torch.Tensor) -> Job:
    from flex_gemm.ops.spconv import sparse_submanifold_conv3d

    arguments = x, scene.indices, (scene.clouds, x.shape[1], *scene.shape), weight.movedim(-1, 0).contiguous(), None
    _, planned = sparse_submanifold_conv3d(*arguments)
    return lambda: sparse_submanifold_conv3d(*arguments, planned)[0]


def _layer(
    scene: Scene,
    channels: int,
    target: float,
    *,
    dtype: torch.dtype = torch.float16,
    fresh: bool = False,
    backward: bool = False,
    peer: str = "spconv",
) -> Row:
    """One 3³ layer: wall time with its map if `fresh`, else kernel time on a map already built."""
    x = scene.features(channels, dtype).requires_grad_(backward)
    weight = torch.randn(3, 3, 3, channels, channels, dtype=dtype, device="cuda") / channels
    job = scene, x, weight, scene.features(channels, dtype) if backward else None, fresh
    what = "with its map" if fresh else "forward and backward kernels" if backward else "kernel"
    name = f"Submanifold layer, {channels} × {str(dtype).removeprefix('torch.')}, {scene.name}, {what}"
    name += "" if peer == "spconv" else ", against autotuned Triton"
    with torch.set_grad_enabled(backward):
        ours, others = _native_layer(*job), {peer: _foreign_layer(peer, *job)}
        if peer != "spconv" and importlib.util.find_spec("flex_gemm"):  # it has no wheel
            others["FlexGEMM"] = _flex_gemm_layer(scene, x, weight)
        return compare(name, ours, others, agree, device="cuda", target=target, kernel_time=not fresh)


def _inference(network: torch.nn.Module, forward: Job) -> Job:
    network.half().eval()
    return torch.no_grad()(forward)


def _training(network: torch.nn.Module, forward: Job) -> Job:
    def step() -> torch.Tensor:
        with torch.autocast("cuda"):
            logits = forward()
        logits.float().square().mean().backward()
        network.zero_grad()
        return logits.detach()

    return step


def unet_job(scene: Scene, training: bool, module: str | None = None) -> Job:
    """MinkUNet-18 with maps built afresh, in `vl.nn` or on a module with spconv's interface. All compute the same."""
    torch.manual_seed(0)
    x, mode = scene.features(networks.INPUTS, torch.float32), _training if training else _inference
    x = x if training else x.half()
    with torch.device("cuda"):  # 22 million weights take seconds to draw on the CPU
        network = networks.SpconvUNet(importlib.import_module(DROP_IN))
        if module is None:
            twin = networks.native_twin(network)
            return mode(twin, lambda: twin(scene.native(x)).features)
        spconv = importlib.import_module(module)
        foreign = networks.SpconvUNet(spconv).cuda()
    foreign.load_state_dict(network.state_dict())
    return mode(foreign, lambda: foreign(scene.foreign(spconv, x)))


def _unet(scene: Scene) -> Row:
    ours, theirs = (unet_job(scene, False, module) for module in (None, PEERS["spconv"]))
    name = f"MinkUNet-18, float16 inference, {scene.name}"
    return compare(name, ours, {"spconv": theirs}, partial(agree, tolerance=3e-2), device="cuda", target=3)


def cuda_layer_with_map() -> Iterator[Row]:
    for channels in WIDTHS:
        yield _layer(_scene(), channels, 2, fresh=True)


def _elsewhere(scene: Scene) -> Iterator[Row]:
    yield _layer(scene, 64, 2, fresh=True)
    yield _unet(scene)


def cuda_indoor() -> Iterator[Row]:
    yield from _elsewhere(_scene("room", 0.01))


def cuda_shuffled() -> Iterator[Row]:
    yield from _elsewhere(_scene(shuffled=True))


def cuda_tenfold() -> Iterator[Row]:
    yield _layer(_scene(clouds=10), 64, 2, fresh=True)


# Kernel times come after wall times, as the profiler that takes them leaves every later launch slower.
def cuda_layer_kernel() -> Iterator[Row]:
    for scene in _scene(), _scene(size=0.1, clouds=8):
        for channels in WIDTHS:
            yield _layer(scene, channels, 1.5)


def cuda_layer_backward() -> Iterator[Row]:
    for channels in WIDTHS:
        yield _layer(_scene(), channels, 1.5, backward=True)


def cuda_layer_float32() -> Iterator[Row]:
    for channels in WIDTHS:
        yield _layer(_scene(), channels, 1, dtype=torch.float32)


def cuda_layer_autotuned() -> Iterator[Row]:
    """With an empty cache, these peers spend over half a minute tuning themselves for each width."""
    for channels in WIDTHS:
        yield _layer(_scene(), channels, 1.5, peer="spconv-triton")


def _first_steps(mode: str) -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for state, limit in ("empty", 60_000), ("warm", 5_000):
            command, environment = [sys.executable, "-m", __name__, mode], os.environ | {"TRITON_CACHE_DIR": folder}
            first = float(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
            name = f"MinkUNet-18, first {mode} step, {state} cache"
            rows.append(Row(name, Timing(first, 0, first, 0), {}, limit=limit))
    return rows


def cuda_start_up() -> Iterator[Row]:
    """The first step in a new process, with an empty cache of kernels and then with the one that it left.

    Inference and training run side by side, each with a cache of its own, which can only slow them.
    """
    with ThreadPoolExecutor() as pool:
        for rows in pool.map(_first_steps, ("inference", "training")):
            print(*rows, sep="\n", flush=True)
            yield from rows


if __name__ == "__main__":  # the new process of `cuda_start_up`
    first_step, start = unet_job(_scene(), sys.argv[1] == "training"), time.perf_counter()
    first_step().cpu()
    print((time.perf_counter() - start) * 1e3)
