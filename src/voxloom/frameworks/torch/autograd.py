"""Operators under eager autograd, forward-mode differentiation and `torch.func`."""

from collections.abc import Sequence
from typing import Any

import torch

from voxloom.frameworks.base import Array
from voxloom.frameworks.op import Call, Op
from voxloom.frameworks.torch.kernels import run
from voxloom.runtime import torch_internals as internals


def remember(ctx: Any, op: Op, options: dict[str, Any], arrays: Sequence[Array], outputs: Sequence[Array]) -> None:
    """Save what the operator's rules will read."""
    ctx.op, ctx.options, ctx.inputs = op, options, len(arrays)
    saved = (*arrays, *[output if position in op.keeps else None for position, output in enumerate(outputs)])
    ctx.save_for_backward(*saved)
    if internals.in_forward_mode():
        ctx.save_for_forward(*saved)
    ctx.set_materialize_grads(False)
    if constant := outputs[1 if op.wrt else 0 :]:
        ctx.mark_non_differentiable(*constant)


def gradients(ctx: Any, saved: Sequence[Array], gradient: Array, needed: Sequence[bool]) -> list[Array]:
    """A gradient or None for each input array."""
    op, results = ctx.op, [None] * ctx.inputs
    if gradient is not None:
        call = Call(saved[: ctx.inputs], saved[ctx.inputs :], ctx.options)
        for position, result in zip(op.wrt, op.vjp(call, gradient, [needed[position] for position in op.wrt])):
            results[position] = result if needed[position] else None
    return results


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Op, options: dict[str, Any], *arrays: Array) -> tuple[Array, ...]:
        outputs = run(op, arrays, options)
        remember(ctx, op, options, arrays, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Array, *_: Array) -> tuple[Array, ...]:
        return None, None, *gradients(ctx, ctx.saved_tensors, gradient, ctx.needs_input_grad[2:])


record = internals.native_apply(_Eager)


class _Transformable(torch.autograd.Function):
    """The form that `torch.func` and forward mode take, which is slower to call."""

    @staticmethod
    def forward(op: Op, options: dict[str, Any], *arrays: Array) -> tuple[Array, ...]:
        return run(op, arrays, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Array]) -> None:
        remember(ctx, inputs[0], inputs[1], inputs[2:], output)

    @staticmethod
    def backward(ctx: Any, gradient: Array, *_: Array) -> tuple[Array, ...]:
        # The function that `torch.func.vjp` returns runs after its transform has ended.
        gradient, *saved = (t if t is None else internals.unwrap_if_dead(t) for t in (gradient, *ctx.saved_tensors))
        return None, None, *gradients(ctx, saved, gradient, ctx.needs_input_grad[2:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Array) -> tuple[Array, ...]:
        # PyTorch hides a custom rule from any outer `jvp`, whose derivative would then be silently wrong.
        if internals.forward_mode_depth() > 1:
            raise NotImplementedError(
                f"voxloom's {ctx.op.name} does not support forward mode inside forward mode, as in jacfwd(jacfwd(f)). "
                "Make one of the two reverse mode, as torch.func.hessian does."
            )
        op, saved, tangent = ctx.op, ctx.saved_tensors, None
        call = Call(saved[: ctx.inputs], saved[ctx.inputs :], ctx.options)
        given = [tangents[2 + position] for position in op.wrt]
        if any(array is not None for array in given):
            tangent = op.jvp(call, given)
        return (tangent, *[None] * (len(call.outputs) - 1))

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], op: Op, options: dict[str, Any], *arrays: Array) -> tuple[Any, Any]:
        items = [
            op(*[a if axis is None else a.select(axis, item) for a, axis in zip(arrays, axes[2:])], **options)
            for item in range(info.batch_size)
        ]
        if not items or len({tuple(output.shape for output in outputs) for outputs in items}) > 1:
            raise ValueError(
                f"vmap: voxloom's {op.name} has no one size of result for these {len(items)} items. "
                "Join the clouds into one, and tell them apart with batch."
            )
        return tuple(torch.stack(outputs) for outputs in zip(*items)), (0,) * len(items[0])


def transformed(op: Op, arrays: Sequence[Array], options: dict[str, Any]) -> tuple[Array, ...]:
    """Call an operator inside a `torch.func` transform, or in forward mode."""
    if not op.wrt:
        bare = [internals.without_func_gradient(array) for array in arrays]
        if not any(array is not None and internals.is_wrapped_by_func(array) for array in bare):
            with internals.outside_func_transforms():  # plans are cached, and must outlive the transform
                return run(op, [array if array is None else array.detach() for array in bare], options)
        arrays = [array if array is None else array.detach() for array in arrays]
    return _Transformable.apply(op, options, *arrays)


def lasting_copy(array: Array) -> Array:
    """A contiguous copy with no gradient, made inside a `torch.func` transform to outlive it."""
    bare = internals.without_func_gradient(array)
    if internals.is_wrapped_by_func(bare):
        return array.detach().clone()
    with internals.outside_func_transforms():
        return bare.detach().clone(memory_format=torch.contiguous_format)
