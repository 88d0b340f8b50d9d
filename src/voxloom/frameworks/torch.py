"""The PyTorch adapter."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from voxloom.frameworks.base import Array, Framework
from voxloom.frameworks.op import Call, Op
from voxloom.runtime import dispatch
from voxloom.runtime.dispatch import Buffer, host_buffer

_NAMES = {value: str(value).removeprefix("torch.") for value in vars(torch).values() if isinstance(value, torch.dtype)}
_HALVES = (torch.float16, torch.bfloat16)


def run(op: Op, arrays: Sequence[Array], options: dict[str, Any]) -> tuple[Array, ...]:
    """Run an operator's kernel, and record nothing."""
    tensors = [
        tensor if tensor is None or position in op.strided else tensor.contiguous()
        for position, tensor in enumerate(arrays[: op.arity])
    ]
    first = tensors[0]
    if first.is_cuda or (dispatch.interpreting and first.is_cpu):
        return op.forward(*tensors, **options)
    if first.is_cpu:
        buffers = [tensor if tensor is None else host_buffer(tensor) for tensor in tensors]
        results = tuple(map(torch.from_numpy, op.forward(*buffers, **options)))
    else:
        results = op.forward(*tensors, **options)
    if any(tensor is not None and tensor.dtype in _HALVES for tensor in tensors):
        return op.narrow(FRAMEWORK, results, arrays, options)
    return results


def _remember(ctx: Any, op: Op, options: dict[str, Any], arrays: Sequence[Array], outputs: Sequence[Array]) -> None:
    ctx.op, ctx.options, ctx.inputs = op, options, len(arrays)
    saved = (*arrays, *(output if position in op.keeps else None for position, output in enumerate(outputs)))
    ctx.save_for_backward(*saved)
    ctx.save_for_forward(*saved)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*outputs[1 if op.wrt else 0 :])


def _recall(ctx: Any) -> Call:
    saved = ctx.saved_tensors
    return Call(saved[: ctx.inputs], saved[ctx.inputs :], ctx.options)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Op, options: dict[str, Any], *arrays: Array) -> tuple[Array, ...]:
        outputs = run(op, arrays, options)
        _remember(ctx, op, options, arrays, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Array, *_: Array) -> tuple[Array, ...]:
        op, gradients = ctx.op, [None] * (2 + ctx.inputs)
        if gradient is not None:
            needed = [ctx.needs_input_grad[2 + position] for position in op.wrt]
            for position, result in zip(op.wrt, op.vjp(_recall(ctx), gradient, needed)):
                gradients[2 + position] = result
        return tuple(gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Array) -> tuple[Array, ...]:
        call = _recall(ctx)
        tangent = ctx.op.jvp(call, [tangents[2 + position] for position in ctx.op.wrt])
        return (tangent, *[None] * (len(call.outputs) - 1))


class Torch(Framework):
    name = "PyTorch"

    def apply(self, op: Op, arrays: tuple[Array, ...], options: dict[str, Any]) -> tuple[Array, ...]:
        if op.wrt and self.tracks(*[arrays[position] for position in op.wrt]):
            return _Function.apply(op, options, *arrays)
        if torch.is_grad_enabled() and any(array is not None and array.requires_grad for array in arrays):
            arrays = tuple(array if array is None else array.detach() for array in arrays)
        return run(op, arrays, options)

    def tracks(self, *arrays: Array) -> bool:
        if torch.is_grad_enabled():
            for array in arrays:
                if array is not None and array.requires_grad:
                    return True
        return forward_ad._current_level >= 0

    def dtype(self, array: Array) -> str:
        return _NAMES[array.dtype]

    def device(self, array: Array) -> Any:
        return array.device

    def uses_triton(self, array: Array) -> bool:
        return array.is_cuda or (dispatch.interpreting and array.is_cpu)

    def autocast_dtype(self, array: Array) -> str | None:
        if not torch._C._is_any_autocast_enabled():
            return None
        kind = array.device.type
        enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        return _NAMES[torch.get_autocast_dtype(kind)] if enabled else None

    def to_buffer(self, array: Array) -> Buffer:
        tensor = array.detach().contiguous()
        return host_buffer(tensor) if tensor.is_cpu and not dispatch.interpreting else tensor

    def from_buffer(self, buffer: Buffer, like: Array) -> Array:
        return torch.as_tensor(buffer, device=like.device)

    def to_numpy(self, array: Array) -> np.ndarray:
        return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)

    def astype(self, array: Array, dtype: str) -> Array:
        return array if _NAMES[array.dtype] == dtype else array.to(getattr(torch, dtype))

    def copy(self, array: Array) -> Array:
        return array.detach().clone(memory_format=torch.contiguous_format)

    def stop_gradient(self, array: Array) -> Array:
        return array.detach()

    def permute(self, array: Array, axes: Sequence[int]) -> Array:
        return array.permute(*axes)

    def concat(self, arrays: Sequence[Array], axis: int) -> Array:
        return torch.cat(list(arrays), axis)

    def where(self, condition: Array, a: Array | float, b: Array | float) -> Array:
        return torch.where(condition, a, b)


FRAMEWORK = Torch()
