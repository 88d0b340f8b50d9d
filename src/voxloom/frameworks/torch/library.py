"""Operators as `torch.ops.voxloom.*`, which `torch.compile` and dispatch modes see. Each is registered on first use."""

import json
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from voxloom.frameworks.base import Array
from voxloom.frameworks.lookup import framework_of, traced_as_constant
from voxloom.frameworks.op import OPS, Op
from voxloom.frameworks.torch.autograd import gradients, remember
from voxloom.frameworks.torch.kernels import run_apart

NO_EXPORT = (
    "voxloom's operators cannot be exported to ONNX, TorchScript or torch.export: their kernels are launched from "
    "Python. Save the state_dict, and run the model where voxloom is installed; torch.compile does work."
)

_library = torch.library.Library("voxloom", "FRAGMENT")
_defined: set[str] = set()
_lock = threading.Lock()


def registered(op: Op, arrays: Sequence[Array], options: dict[str, Any]) -> tuple[Array, ...]:
    """Call an operator through PyTorch's dispatcher."""
    places = tuple([place for place, array in enumerate(arrays) if array is not None])
    text = _prepare(op.name, (len(arrays), places, _pinned(tuple(options.items()))))
    if not text:
        raise NotImplementedError(NO_EXPORT)
    tensors = [arrays[place] if place in op.wrt else arrays[place].detach() for place in places]
    return tuple(getattr(torch.ops.voxloom, op.name).default(tensors, text))


def _pinned(value: Any) -> Any:
    """An option, with any number that the compiler has made symbolic fixed at its present value."""
    if isinstance(value, tuple):
        return tuple([_pinned(item) for item in value])
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import

        return guard_scalar(value)
    return value


@traced_as_constant
def _prepare(name: str, call: tuple[Any, ...]) -> str:
    """Define an operator if need be, and spell out the call; or return nothing, if this is an export."""
    with _lock:
        if name not in _defined:
            _define(OPS[name])
            _defined.add(name)
    return "" if torch.compiler.is_exporting() else json.dumps(call)


@lru_cache(1024)
def _parse(text: str) -> tuple[int, tuple[int, ...], dict[str, Any]]:
    """The number of arrays, the places of those that are not None, and the options."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    count, places, options = frozen(json.loads(text))
    return count, places, dict(options)


def _unpack(values: Sequence[Any], text: str) -> tuple[list[Any], dict[str, Any]]:
    """Put the Nones back, which a differentiable list of tensors cannot hold. Returns the options too."""
    count, places, options = _parse(text)
    given = dict(zip(places, values))
    return [given.get(place) for place in range(count)], options


def _define(op: Op) -> None:
    def compute(arrays: list[Array], text: str) -> list[Array]:
        return list(run_apart(op, *_unpack(arrays, text)))

    def describe(arrays: list[Array], text: str) -> list[Array]:
        context, first = torch.library.get_ctx(), arrays[0]
        return [
            first.new_empty([context.new_dynamic_size() if n is None else n for n in shape], dtype=getattr(torch, kind))
            for shape, kind in op.specs(framework_of(first), *_unpack(arrays, text))
        ]

    def setup_context(ctx: Any, inputs: Sequence[Any], output: list[Array]) -> None:
        arrays, options = _unpack(*inputs)
        ctx.text = inputs[1]
        remember(ctx, op, options, arrays, output)

    def backward(ctx: Any, given: list[Array]) -> tuple[list[Array], None]:
        needed = [bool(wanted) for wanted in _unpack(ctx.needs_input_grad[0], ctx.text)[0]]
        results = gradients(ctx, ctx.saved_tensors, given[0], needed)
        return [results[place] for place in _parse(ctx.text)[1]], None

    name = f"voxloom::{op.name}"
    _library.define(f"{op.name}(Tensor[] arrays, str call) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(op.name, torch.compiler.disable(compute), "CompositeExplicitAutograd")
    torch.library.register_fake(name, describe, lib=_library)
    if op.wrt:
        torch.library.register_autograd(name, backward, setup_context=setup_context, lib=_library)
    else:
        _library.impl(op.name, torch.library.fallthrough_kernel, "Autograd")
