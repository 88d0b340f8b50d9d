"""The Paddle adapter, for eager mode."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle

from voxloom.frameworks import dlpack
from voxloom.frameworks.base import HALF_TYPES, Array, Framework
from voxloom.frameworks.numpy import kernel_view
from voxloom.frameworks.op import Call, Op
from voxloom.runtime import dispatch
from voxloom.runtime.dispatch import Buffer


class _Term(paddle.autograd.PyLayer):
    """A value that has a gradient in one array.

    A layer with two could not serve `paddle.grad`, which raises if given a gradient that it did not ask for,
    and does not say which it wants.
    """

    @staticmethod
    def forward(ctx: Any, array: Array, value: Callable[[], Array], rule: Callable[[Array], Array]) -> Array:
        ctx.rule = rule
        return value()

    @staticmethod
    def backward(ctx: Any, gradient: Array) -> Array:
        return ctx.rule(gradient)


def _gradient(op: Op, call: Call, entry: int, gradient: Array) -> Array:
    assert op.vjp is not None
    return op.vjp(call, gradient, [other == entry for other in range(len(op.wrt))])[entry]


class Paddle(Framework):
    name = "Paddle"

    def apply(self, op: Op, arrays: tuple[Array, ...], options: dict[str, Any]) -> tuple[Array, ...]:
        results = self._run(op, arrays, options)
        tracked = [entry for entry, position in enumerate(op.wrt) if self.tracks(arrays[position])]
        if not tracked:
            return results
        call = Call(arrays, [result if at in op.keeps else None for at, result in enumerate(results)], options)
        values = results[0].detach, *[partial(paddle.zeros_like, results[0])] * len(tracked)
        y, *zeros = (
            _Term.apply(arrays[op.wrt[entry]], value, partial(_gradient, op, call, entry))
            for entry, value in zip(tracked, values)
        )
        for zero in zeros:
            y = self._add(y, zero)
        return y, *results[1:]

    def _run(self, op: Op, arrays: Sequence[Array], options: dict[str, Any]) -> tuple[Array, ...]:
        first, inputs = arrays[0], arrays[: op.arity]
        if self.uses_triton(first):
            results = dlpack.run_on_gpu(op, inputs, options, lambda array: dlpack.as_tensor(array.detach()))
            return tuple(map(paddle.from_dlpack, results))
        buffers = [x if x is None else kernel_view(self._view(x), at in op.strided) for at, x in enumerate(inputs)]
        results = tuple(self.from_buffer(result, first) for result in op.forward(*buffers, **options))
        if any(array is not None and self.dtype(array) in HALF_TYPES for array in inputs):
            return op.narrow(self, results, arrays, options)
        return results

    def _view(self, array: Array) -> np.ndarray:
        """An array's values on the host, with half types widened."""
        array = array.detach().cpu()
        return np.from_dlpack(array.astype("float32") if self.dtype(array) in HALF_TYPES else array)

    def _add(self, a: Array, b: Array) -> Array:
        if a.place.is_cpu_place() and self.dtype(a) in HALF_TYPES:  # Paddle has no kernel for these
            return (a.astype("float32") + b.astype("float32")).astype(a.dtype)
        return a + b

    def tracks(self, *arrays: Array) -> bool:
        return paddle.is_grad_enabled() and any(array is not None and not array.stop_gradient for array in arrays)

    def dtype(self, array: Array) -> str:
        return str(array.dtype).removeprefix("paddle.")

    def flaw(self, array: Array) -> str | None:
        return None if array.is_dense() else "is sparse. Pass its values(), or use voxloom.compat.paddle."

    def device(self, array: Array) -> Any:
        return str(array.place)

    def uses_triton(self, array: Array) -> bool:
        return array.place.is_gpu_place() or dispatch.interpreting

    def autocast_dtype(self, array: Array) -> str | None:
        return paddle.get_autocast_dtype() if array.place.is_gpu_place() and paddle.is_autocast_enabled() else None

    def to_buffer(self, array: Array) -> Buffer:
        if self.uses_triton(array):
            return dlpack.as_tensor(array.detach()).contiguous()
        return kernel_view(self._view(array))

    def from_buffer(self, buffer: Buffer, like: Array) -> Array:
        if not isinstance(buffer, np.ndarray):
            return paddle.from_dlpack(dlpack.synchronize(buffer))
        if like.place.is_cpu_place() and buffer.flags.carray and buffer.size:
            return paddle.from_dlpack(buffer)
        return paddle.to_tensor(buffer, place=like.place)

    def to_numpy(self, array: Array) -> np.ndarray:
        return (array.astype("float32") if self.dtype(array) == "bfloat16" else array).numpy()

    def astype(self, array: Array, dtype: str) -> Array:
        return array if self.dtype(array) == dtype else array.astype(dtype)

    def copy(self, array: Array) -> Array:
        return array.detach().clone().contiguous()

    def stop_gradient(self, array: Array) -> Array:
        return array.detach()

    def permute(self, array: Array, axes: Sequence[int]) -> Array:
        return paddle.transpose(array, list(axes))

    def concat(self, arrays: Sequence[Array], axis: int) -> Array:
        return paddle.concat(list(arrays), axis)

    def where(self, condition: Array, a: Array | float, b: Array | float) -> Array:
        like = a if paddle.is_tensor(a) else b
        if paddle.is_tensor(like):  # or Paddle would widen the result to the type of a Python number
            a, b = (x if paddle.is_tensor(x) else paddle.full_like(like, x) for x in (a, b))
        return paddle.where(condition, a, b)


FRAMEWORK = Paddle()
