"""Writing a network as one ONNX file, once that has given the module's own results on another cloud."""

import copy
import itertools
import math
import os
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from voxloom.export.interface import Interface
from voxloom.export.program import free_rows, trace
from voxloom.runtime.atomic import atomic_path

_TOLERANCE = 1e-4  # of the largest value in a result
_TIES = 1e-3  # the share of integers, such as labels, that rounding may tip
_LARGEST_FILE = 2**31 - 2**24


def to_onnx(module: nn.Module, example: Any, path: str | os.PathLike[str]) -> None:
    """Write a network as one file of standard ONNX operators, planning included, that needs no voxloom to run.

    The file is first run in ONNX Runtime on a cloud other than the example, and compared with the module. This needs
    `pip install "voxloom[onnx]"`.

    Args:
        module: As for `to_program`, in float32 or float64, on any device.
        example: As for `to_program`, whose inputs and results the file has too.
        path: The file to write or replace.

    Raises:
        NotImplementedError: If the module calls an operator that has no translation.
        ValueError: If what it does depends on a row count or on the data.
        RuntimeError: If the file fails the comparison. Nothing is written then.
    """
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if find_spec(name) is None]:
        raise ImportError(f'to_onnx needs {", ".join(missing)}. Install with: pip install "voxloom[onnx]"')
    import onnx_ir

    from voxloom.export.onnx.translation import translate

    interface = Interface("to_onnx", module, example)
    state = [*module.parameters(), *module.buffers()]
    if any(
        tensor.dtype in (torch.float16, torch.bfloat16) for tensor in itertools.chain(state, interface.inputs.values())
    ):
        raise TypeError("to_onnx: the module or its example is in half precision. Convert both with .float().")
    if (size := sum(tensor.nbytes for tensor in state)) > _LARGEST_FILE:
        raise ValueError(f"to_onnx: the weights take {size:,} bytes, and one file holds 2 GB. Use to_program.")
    module = module if all(tensor.is_cpu for tensor in state) else copy.deepcopy(module).cpu()
    interface.inputs = {name: tensor.detach().cpu() for name, tensor in interface.inputs.items()}
    with atomic_path(path) as scratch:
        program = trace("to_onnx", module, interface)
        model = translate(program, list(interface.inputs), interface.output_names)
        scratch.write_bytes(onnx_ir.to_proto(model).SerializeToString())
        inputs, expected = _another_call(interface.around(module), interface.inputs, [*free_rows(program, interface)])
        _compare(os.fspath(scratch), inputs, dict(zip(interface.output_names, expected)))


@torch.no_grad()
def _another_call(module: nn.Module, example: dict[str, Tensor], free: list[str]) -> tuple[dict[str, Tensor], Any]:
    """Inputs and results for two thirds of the example's rows, shuffled, so that hardly a site keeps its neighbours."""

    def call(share: float) -> tuple[dict[str, Tensor], Any]:
        inputs = dict(example)
        for name in free:
            rows = torch.randperm(len(example[name]), generator=torch.Generator().manual_seed(0))
            inputs[name] = example[name][rows[: math.ceil(share * len(rows))]]
        return inputs, module(*inputs.values())

    try:
        return call(2 / 3)
    except (IndexError, RuntimeError, ValueError):  # one input may number the rows of another
        return call(1)


def _compare(path: str, inputs: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        results = session.run(None, {name: tensor.contiguous().numpy() for name, tensor in inputs.items()})
    except Exception as error:  # its errors have no class in common
        raise RuntimeError(f"to_onnx: ONNX Runtime cannot run this network, so nothing was written. {error}") from error
    for (name, wanted), result in zip(expected.items(), map(torch.as_tensor, results), strict=True):
        if flaw := _difference(result, wanted):
            raise RuntimeError(
                f"to_onnx: on another cloud, {name} {flaw}, so nothing was written. Check that the module draws no "
                "random numbers, and keeps nothing from one call to the next."
            )


def _difference(result: Tensor, wanted: Tensor) -> str | None:
    if result.shape != wanted.shape:
        return f"has shape {tuple(result.shape)} in the file and {tuple(wanted.shape)} in the module"
    if not wanted.numel():
        return None
    if wanted.is_floating_point():
        largest = float(wanted.nan_to_num(0, 0, 0).abs().max())
        wrong, allowed = ~torch.isclose(result, wanted, rtol=0, atol=_TOLERANCE * largest, equal_nan=True), 0.0
    else:
        wrong, allowed = result != wanted, _TIES * wanted.numel()
    count = int(wrong.sum())
    return f"differs from the module's in {count:,} of {wanted.numel():,} values" if count > allowed else None
