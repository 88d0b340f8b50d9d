"""Operators as `torch.ops.voxloom.*`, which `torch.compile` and dispatch modes see. Each is registered on first use.

Those may change with any release, so `torch.export` is given the versioned ones of `voxloom.export.operators`.
"""

import inspect
import threading
from collections.abc import Sequence
from importlib import import_module
from typing import Any, get_args

import torch

from voxloom.frameworks.base import Array, Spec
from voxloom.frameworks.lookup import framework_of, traced_as_constant
from voxloom.frameworks.op import OPS, Op
from voxloom.frameworks.torch.autograd import gradients, remember
from voxloom.frameworks.torch.kernels import run_apart
from voxloom.runtime.torch_internals import dispatch_modes, export_under_way, is_dynamo_compiling

NO_TORCHSCRIPT = "voxloom's operators cannot be traced for TorchScript. Use voxloom.export.to_program or to_onnx."
_PLANNED_EARLIER = (
    "The module uses sites that were made before the export began, so a file would hold that one cloud. Export with "
    "voxloom.export.to_program, or make the sparse tensor inside forward, from plain tensors."
)

_TYPES = {int: "int", float: "float", bool: "bool", str: "str", tuple[int, ...]: "int[]", tuple[float, ...]: "float[]"}
_SCHEMA_TYPES: dict[Any, str] = {Spec: "Tensor", **_TYPES}
_SCHEMA_TYPES |= {kind | None: f"{name}?" for kind, name in _SCHEMA_TYPES.items()}

_KEYWORDS = {"kernel": "kernel_shape"}  # Inductor takes a keyword of that name for its own
_OPTIONS = {keyword: option for option, keyword in _KEYWORDS.items()}

_library = torch.library.Library("voxloom", "FRAGMENT")
_defined: set[str] = set()
_lock = threading.Lock()


def registered(op: Op, arrays: Sequence[Array], options: dict[str, Any]) -> tuple[Array, ...]:
    """Call an operator through PyTorch's dispatcher."""
    options = {_KEYWORDS.get(key, key): value for key, value in ((op.shapes.__kwdefaults__ or {}) | options).items()}
    if is_exporting():
        namespace, name = _stored(op.name)
        tensors = list(arrays[: op.arity])
        if not is_dynamo_compiling() and any(type(t) is torch.Tensor and t.dtype is torch.int32 for t in tensors):
            raise NotImplementedError(_PLANNED_EARLIER)
    else:
        namespace, name = _defined_once(op.name)
        tensors = [array if array is None or place in op.wrt else array.detach() for place, array in enumerate(arrays)]
        options = {key: _pinned(value) for key, value in options.items()}
    results = getattr(getattr(torch.ops, namespace), name).default(*tensors, **options)
    return (results,) if isinstance(results, torch.Tensor) else tuple(results)


def is_exporting() -> bool:
    """Whether `torch.export` is tracing this thread."""
    return (is_dynamo_compiling() or dispatch_modes() > 0) and _export_under_way()


def as_options(keywords: dict[str, Any]) -> dict[str, Any]:
    """A registered operator's keywords as its `Op` takes them. The dispatcher has turned tuples into lists."""
    return {
        _OPTIONS.get(key, key): tuple(value) if isinstance(value, list) else value for key, value in keywords.items()
    }


def schema(op: Op) -> str:
    """An operator's signature as PyTorch spells it, such as "conv(Tensor x, Tensor? bias, *, int groups) -> Tensor"."""
    signature, arguments = inspect.signature(op.shapes), []
    for name, parameter in signature.parameters.items():
        if parameter.annotation not in _SCHEMA_TYPES or parameter.kind == parameter.VAR_POSITIONAL:
            raise TypeError(f"{op.name}: the shape rule takes {parameter}. Give each argument a name and a plain type.")
        if parameter.kind == parameter.KEYWORD_ONLY and "*" not in arguments:
            arguments.append("*")
        default = "=None" if parameter.default is None and "*" not in arguments else ""
        arguments.append(f"{_SCHEMA_TYPES[parameter.annotation]} {_KEYWORDS.get(name, name)}{default}")
    outputs = get_args(signature.return_annotation)
    if set(outputs) != {Spec}:
        raise TypeError(f"{op.name}: the shape rule returns {signature.return_annotation}. List a Spec per output.")
    return f"{op.name}({', '.join(arguments)}) -> ({', '.join(['Tensor'] * len(outputs))})"


def _pinned(value: Any) -> Any:
    """An option, with any number that the compiler has made symbolic fixed at its present value."""
    if isinstance(value, tuple):
        return [_pinned(item) for item in value]
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import

        return guard_scalar(value)
    return value


@traced_as_constant
def _export_under_way() -> bool:
    return export_under_way()


@traced_as_constant
def _stored(name: str) -> tuple[str, str]:
    operators = import_module("voxloom.export.operators")
    return operators.NAMESPACE, operators.stored_name(name)


@traced_as_constant
def _defined_once(name: str) -> tuple[str, str]:
    with _lock:
        if name not in _defined:
            _define(OPS[name])
            _defined.add(name)
    return "voxloom", name


def _define(op: Op) -> None:
    parameters = inspect.signature(op.shapes).parameters.values()
    inputs = sum(parameter.kind != parameter.KEYWORD_ONLY for parameter in parameters)

    def restored(arrays: Sequence[Array], options: dict[str, Any]) -> tuple[Sequence[Array], dict[str, Any]]:
        """The dispatcher leaves out the last arrays if they are None."""
        return (*arrays, *[None] * (inputs - len(arrays))), as_options(options)

    def returned(results: Sequence[Array]) -> Any:
        return results[0] if len(results) == 1 else tuple(results)

    def compute(*arrays: Array, **options: Any) -> Any:
        return returned(run_apart(op, *restored(arrays, options)))

    def describe(*arrays: Array, **options: Any) -> Any:
        context, first, results = torch.library.get_ctx(), arrays[0], []
        for shape, dtype in op.specs(framework_of(first), *restored(arrays, options)):
            sizes = [context.new_dynamic_size() if size is None else size for size in shape]
            results.append(first.new_empty(sizes, dtype=getattr(torch, dtype)))
        return returned(results)

    def setup_context(ctx: Any, inputs: Sequence[Array], output: Any, keyword_only_inputs: Any = ()) -> None:
        arrays, options = restored(inputs, dict(keyword_only_inputs))
        remember(ctx, op, options, arrays, (output,) if isinstance(output, torch.Tensor) else output)

    def backward(ctx: Any, gradient: Array, *_: Array) -> tuple[Array, ...]:
        needed = ctx.needs_input_grad
        return tuple(gradients(ctx, ctx.saved_tensors, gradient, restored(needed, {})[0])[: len(needed)])

    name = f"voxloom::{op.name}"
    _library.define(schema(op), tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(op.name, torch.compiler.disable(compute), "CompositeExplicitAutograd")
    torch.library.register_fake(name, describe, lib=_library)
    if op.wrt:
        torch.library.register_autograd(name, backward, setup_context=setup_context, lib=_library)
    else:
        _library.impl(op.name, torch.library.fallthrough_kernel, "Autograd")
