"""From a program to a model of standard operators. PyTorch translates its own, and these modules voxloom's."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch.export import ExportedProgram

from voxloom.export.onnx import convolution, lists, planners, voxels
from voxloom.export.onnx.values import OPSET
from voxloom.export.operators import NAMESPACE, SCHEMAS
from voxloom.frameworks.torch.library import as_options

_TRANSLATIONS = {
    name: getattr(module, name)
    for module in (convolution, lists, planners, voxels)
    for name in SCHEMAS
    if hasattr(module, name)
}


def translate(program: ExportedProgram, input_names: Sequence[str], output_names: Sequence[str]) -> ir.Model:
    calls = [node.target for node in program.graph.nodes if getattr(node.target, "namespace", None) == NAMESPACE]
    names = {call: call.overloadpacket.__name__ for call in calls}
    if missing := sorted(set(names.values()) - set(_TRANSLATIONS)):
        raise _refusal(f"voxloom's {', '.join(missing)}")
    try:
        exported: Any = torch.onnx.export(
            program,
            input_names=input_names,
            output_names=output_names,
            opset_version=OPSET,
            custom_translation_table={call: _untyped(_TRANSLATIONS[name]) for call, name in names.items()},
            optimize=False,  # the runtime does that, and far faster
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise _refusal(f"an operator: {cause}") from error
    model = passes.RemoveUnusedNodesPass()(passes.InlinePass()(exported.model).model).model
    _name_sizes(model.graph)
    for step in passes.RemoveUnusedOpsetsPass, passes.ClearMetadataAndDocStringPass, passes.NameFixPass:
        model = step()(model).model
    return model


def _untyped(translation: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch would read the annotations as ONNX types."""
    return lambda *arrays, **options: translation(*arrays, **as_options(options))


def _refusal(what: str) -> NotImplementedError:
    return NotImplementedError(f"to_onnx: there is no translation of {what}. Leave that step out, or use to_program.")


def _name_sizes(graph: ir.Graph) -> None:
    """Call the inputs' free sizes "rows", "rows_1" and so on, and have a run fail if those of one name differ."""
    firsts: dict[Any, ir.Value] = {}
    tape = ir.tape.Tape(graph)
    for value in graph.inputs:
        if not value.shape or isinstance(value.shape[0], int):
            continue
        if (first := firsts.setdefault(value.shape[0], value)) is not value:
            gap = tape.op("Abs", [tape.op("Sub", [tape.op("Shape", [x], {"end": 1}) for x in (first, value)])])
            only = tape.op("Constant", [], {"value_ints": [0]})
            tape.op("Gather", [only, gap], name=f"{first.name} and {value.name} differ in their number of rows")
    names = {size: f"rows_{number}" if number else "rows" for number, size in enumerate(firsts)}
    for value in *graph.inputs, *graph.outputs:
        if value.shape is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else names.get(size) for size in value.shape])
    for node in graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None
