"""Exported networks, planning included, on a scan other than the one that they were exported with."""

import io
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import voxloom as vl
import voxloom.compat.spconv.pytorch as drop_in
from benchmarks import networks, scenes
from benchmarks.harness import Job, Row, compare
from benchmarks.suites.sparse import _on_one_thread, _spconv

NETWORKS = {"MinkUNet-18": networks.SpconvUNet, "Detector backbone": networks.detector_backbone}


class Case(NamedTuple):
    """A network, its example, another scan as a file takes it, and a call of any such network on that scan."""

    network: torch.nn.Module
    example: Any
    inputs: tuple[torch.Tensor, ...]
    call: Callable[..., torch.Tensor]

    def __str__(self) -> str:
        return f"{len(self.inputs[0]):,} voxels"


def case(name: str, *, native: bool = False, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Case:
    if name == "MinkUNet-18":
        indices, shape = networks.voxels(scenes.street(), 0.05)
    else:
        indices, shape = networks.detector_voxels(scenes.street()), networks.DETECTOR_GRID
    with torch.device(device):
        indices, features = indices.to(device), torch.randn(len(indices), networks.INPUTS, dtype=dtype)
        network = NETWORKS[name](drop_in)
        network = (networks.native_twin(network) if native else network).to(dtype)

    def tensor(rows: slice, spconv: Any = drop_in) -> Any:
        if native:
            return vl.SparseTensor(features[rows], indices[rows, 1:], batch=indices[rows, 0], batch_size=1)
        return spconv.SparseConvTensor(features[rows], indices[rows], shape, 1)

    @torch.no_grad()
    def call(network: torch.nn.Module = network, spconv: Any = drop_in) -> torch.Tensor:
        y = network(tensor(slice(None), spconv))
        return getattr(y, "features", y)

    for layer in network.modules():  # with the first statistics, the input would fade away within a few layers
        if isinstance(layer, torch.nn.BatchNorm1d):
            layer.momentum = 1.0
    with torch.no_grad():
        network(tensor(slice(None)))
    network.eval()
    inputs = features, indices[:, 1:].contiguous(), indices[:, 0].contiguous()
    return Case(network, tensor(slice(1000)), inputs, call)


def _agree(ours: Any, theirs: torch.Tensor, tolerance: float = 1e-4) -> None:
    assert (torch.as_tensor(ours) - theirs).abs().max() <= tolerance * theirs.abs().max()


def _session(case: Case) -> Job:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = vl.get_num_threads()
    options.enable_cpu_mem_arena = False  # an arena keeps its memory, so that a run would seem to need none
    with tempfile.TemporaryDirectory() as folder:
        vl.export.to_onnx(case.network, case.example, path := Path(folder, "network.onnx"))
        session = onnxruntime.InferenceSession(path, options)
    feed = {name: tensor.numpy() for name, tensor in zip(("features", "coords", "batch"), case.inputs)}
    return lambda: session.run(None, feed)[0]


def _onnx_rows(name: str) -> Iterator[Row]:
    ours, spconv = case(name), _spconv()
    session, peer = _session(ours), NETWORKS[name](spconv)
    peer.load_state_dict(ours.network.state_dict())
    for layer in peer.modules():  # in eval mode, spconv's convolutions refuse a bias on the CPU
        layer.training = not isinstance(layer, torch.nn.BatchNorm1d)

    def agree(result: Any, theirs: torch.Tensor, who: str) -> None:
        _agree(result, _on_one_thread(peers[who]) if who == "spconv" else theirs)

    peers = {"spconv": lambda: ours.call(peer, spconv), "eager voxloom": ours.call}
    row = compare(f"{name} in ONNX Runtime, {ours}", session, peers, agree)
    yield Row(row.name, row.ours, {"spconv": row.peers["spconv"]}, target=0.5)
    yield Row("The same, beside voxloom in PyTorch", row.ours, {"eager voxloom": row.peers["eager voxloom"]})


def cpu_onnx() -> Iterator[Row]:
    for name in NETWORKS:
        yield from _onnx_rows(name)


def _program_row(name: str, native: bool, device: str, dtype: torch.dtype) -> Row:
    ours, file = case(name, native=native, device=device, dtype=dtype), io.BytesIO()
    torch.export.save(vl.export.to_program(ours.network, ours.example), file)
    file.seek(0)
    program = torch.no_grad()(torch.export.load(file).module())
    title = f"{name}, {'SparseUNet' if native else 'drop-in'}, as a saved program, {str(dtype)[6:]}, {ours}"
    tolerance = 1e-4 if dtype is torch.float32 else 1e-2
    return compare(
        title,
        lambda: program(*ours.inputs)[0],
        {"eager voxloom": ours.call},
        lambda mine, theirs, _: _agree(mine, theirs, tolerance),
        device=device,
        target=1,
    )


def cpu_program() -> Iterator[Row]:
    yield _program_row("Detector backbone", False, "cpu", torch.float32)


def cuda_program() -> Iterator[Row]:
    for name, native in ("MinkUNet-18", True), ("MinkUNet-18", False), ("Detector backbone", False):
        yield _program_row(name, native, "cuda", torch.float16)
