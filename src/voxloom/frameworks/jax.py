"""The JAX adapter. Operators run at once on concrete arrays, and bind one primitive on traced ones."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray, Tracer
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive, set_current_trace
from jax.interpreters import ad, batching, mlir

from voxloom.frameworks import dlpack
from voxloom.frameworks.base import FLOAT_TYPES, Array, Framework, Spec
from voxloom.frameworks.numpy import FRAMEWORK as HOST
from voxloom.frameworks.op import Call, Op
from voxloom.runtime import dispatch
from voxloom.runtime.dispatch import Buffer

# Its parameters are `op`, `options` as pairs, and `given`: for each of the operator's inputs, whether it is not None.
_primitive = Primitive("voxloom")
_primitive.multiple_results = True


def _with_nones(values: Sequence[Any], given: Sequence[bool]) -> list[Any]:
    remaining = iter(values)
    return [next(remaining) if present else None for present in given]


def _on_gpu(array: Array) -> bool:
    return dispatch.interpreting or next(iter(array.devices())).platform == "gpu"


def _to_jax(buffer: Buffer, like: Array) -> Array:
    """A finished buffer as a concrete array, even while tracing. Without 64-bit types, it is narrowed."""
    with jax.ensure_compile_time_eval():
        if not isinstance(buffer, np.ndarray):
            name = str(buffer.dtype).removeprefix("torch.")
            if (narrow := jax.dtypes.canonicalize_dtype(jnp.dtype(name)).name) != name:
                buffer = dlpack.synchronize(buffer.to(getattr(dlpack.cuda_torch(), narrow)))
            if buffer.numel():
                return jax.dlpack.from_dlpack(buffer)
            buffer = np.empty(buffer.shape, jnp.dtype(narrow))
        pinned = not isinstance(like, Tracer) and like.committed and len(like.devices()) == 1
        return jax.device_put(buffer, like.device if pinned else None, may_alias=True)


def _to_torch(array: Array) -> Buffer:
    if array.size:
        return dlpack.as_tensor(array)
    torch, device = dlpack.cuda_torch(), "cpu" if dispatch.interpreting else array.device.local_hardware_id
    return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device=device)


def _run(op: Op, arrays: Sequence[Array], options: dict[str, Any]) -> tuple[Array, ...]:
    arrays = arrays[: op.arity]
    first = next((array for array in arrays if array is not None and array.committed), arrays[0])
    if _on_gpu(first):
        with jax.ensure_compile_time_eval():
            moved = [a if a is None or a.device == first.device else jax.device_put(a, first.device) for a in arrays]
        results = dlpack.run_on_gpu(op, moved, options, _to_torch)
    else:
        results = HOST.apply(op, tuple(array if array is None else np.asarray(array) for array in arrays), options)
    return tuple(_to_jax(result, first) for result in results)


@_primitive.def_impl
def _evaluate(*arrays: Array, op: Op, options: Any, given: Sequence[bool]) -> Sequence[Array]:
    return _run(op, _with_nones([jnp.asarray(array) for array in arrays], given), dict(options))


@_primitive.def_abstract_eval
def _describe(*values: Any, op: Op, options: Any, given: Sequence[bool]) -> list[ShapedArray]:
    specs = _with_nones([Spec(value.shape, value.dtype.name) for value in values], given)
    results = op.shapes(*specs[: op.arity], **dict(options))
    if any(size is None for result in results for size in result.shape):
        raise ValueError(
            f"voxloom's {op.name.removesuffix('_unindexed')} step has a result whose size depends on the data, which "
            "jax.jit and jax.vmap cannot trace. Make that call outside them and pass its result in. For a strided "
            "convolution or pool, call sites.downsample(...) beforehand, or give it a capacity."
        )
    return [ShapedArray(shape, jax.dtypes.canonicalize_dtype(jnp.dtype(dtype))) for shape, dtype in results]


def _on_host(op: Op, options: Any, context: Any, outputs: Sequence[Any], *buffers: Any) -> None:
    arrays = tuple(buffer if buffer is None else np.asarray(buffer) for buffer in buffers)
    for output, result in zip(outputs, HOST.apply(op, arrays, dict(options))):
        np.asarray(output)[...] = result


def _on_device(op: Op, options: Any, context: Any, outputs: Sequence[Any], *buffers: Any) -> None:
    """Queue the kernels on XLA's own stream, which orders them with no wait."""
    torch = dlpack.cuda_torch()
    from voxloom.frameworks.torch.kernels import run

    filled = [buffer for buffer in (*outputs, *buffers) if buffer is not None and 0 not in buffer.shape]
    views = {id(buffer): torch.from_dlpack(buffer.__dlpack__()) for buffer in filled}
    if not views:
        return
    device = views[id(filled[0])].device

    def view(buffer: Any) -> Buffer:
        if id(buffer) in views:
            return views[id(buffer)]
        return torch.empty(buffer.shape, dtype=getattr(torch, buffer.dtype.name), device=device)

    stream = torch.cuda.ExternalStream(context.stream, device) if device.type == "cuda" else None
    with torch.cuda.stream(stream):
        results = run(op, [buffer if buffer is None else view(buffer) for buffer in buffers], dict(options))
        for output, result in zip(outputs, results):
            view(output).copy_(result)


def _lower(on_gpu: bool, *arrays: Array, op: Op, options: Any, given: Sequence[bool]) -> Sequence[Array]:
    callback = partial(_on_device if on_gpu or dispatch.interpreting else _on_host, op, options)
    results = _describe(*arrays, op=op, options=options, given=given)
    return buffer_callback(callback, results)(*_with_nones(arrays, given)[: op.arity])


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, op: Op, options: Any, given: Any) -> tuple[Any, Any]:
    inputs, tangents = _with_nones([_as_array(primal) for primal in primals], given), _with_nones(tangents, given)
    outputs = op(*inputs, **dict(options))
    results = [ad.Zero(jax.typeof(output).to_tangent_aval()) for output in outputs]
    moving = [None if tangents[p] is None or type(tangents[p]) is ad.Zero else _as_array(tangents[p]) for p in op.wrt]
    if any(tangent is not None for tangent in moving):
        results[0] = op.jvp(Call(inputs, outputs, dict(options)), moving)
    return outputs, results


def _transpose(cotangents: Sequence[Any], *values: Any, op: Op, options: Any, given: Sequence[bool]) -> list[Array]:
    """Reverse mode: an operator that has been given a tangent is linear in it, so its transpose is its `vjp`."""
    results = [None] * len(given)
    if type(cotangents[0]) is not ad.Zero:
        linear = _with_nones([ad.is_undefined_primal(value) for value in values], given)
        known = [jnp.zeros(v.aval.shape, v.aval.dtype) if ad.is_undefined_primal(v) else _as_array(v) for v in values]
        call = Call(_with_nones(known, given), [None] * len(cotangents), dict(options))
        gradients = op.vjp(call, _as_array(cotangents[0]), [bool(linear[p]) for p in op.wrt])  # type: ignore[misc]
        for position, gradient in zip(op.wrt, gradients):
            results[position] = gradient if linear[position] else None
    return [result for result, present in zip(results, given) if present]


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], **parameters: Any) -> tuple[Any, Any]:
    def one(items: Sequence[Array]) -> Sequence[Array]:
        return _primitive.bind(*[a if item is None else item for a, item in zip(arrays, items)], **parameters)

    results = jax.lax.map(one, [axis if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(arrays, axes)])
    return results, [0] * len(results)


def _as_array(value: Any) -> Array:
    """JAX hands its rules whatever the caller gave it, which may be a NumPy array."""
    if isinstance(value, jax.Array):
        return value
    with jax.ensure_compile_time_eval():
        return jnp.asarray(value)


mlir.register_lowering(_primitive, mlir.lower_fun(partial(_lower, False)), "cpu")
mlir.register_lowering(_primitive, mlir.lower_fun(partial(_lower, True)), "cuda")
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch


class Jax(Framework):
    name = "JAX"

    def apply(self, op: Op, arrays: tuple[Array, ...], options: dict[str, Any]) -> tuple[Array, ...]:
        if not self.needs_sizes(*arrays):
            return _run(op, arrays, options)
        present, given = [array for array in arrays if array is not None], tuple(array is not None for array in arrays)
        with _in_trace_of(*arrays):
            return tuple(_primitive.bind(*present, op=op, options=tuple(options.items()), given=given))

    def tracks(self, *arrays: Array) -> bool:
        return any(isinstance(array, Tracer) and array.dtype.name in FLOAT_TYPES for array in arrays)

    def needs_sizes(self, *arrays: Array) -> bool:
        return any(isinstance(array, Tracer) for array in arrays)

    def dtype(self, array: Array) -> str:
        return array.dtype.name

    def device(self, array: Array) -> Any:
        return None if isinstance(array, Tracer) or not array.committed else array.devices()

    def uses_triton(self, array: Array) -> bool:
        return not isinstance(array, Tracer) and _on_gpu(array)

    def to_buffer(self, array: Array) -> Buffer:
        array = _concrete(array)
        # A copy, as nothing tells JAX when PyTorch has finished with its memory.
        return dlpack.synchronize(_to_torch(array).clone()) if _on_gpu(array) else HOST.to_buffer(np.asarray(array))

    def from_buffer(self, buffer: Buffer, like: Array) -> Array:
        return _to_jax(buffer if isinstance(buffer, np.ndarray) else dlpack.synchronize(buffer.contiguous()), like)

    def to_numpy(self, array: Array) -> np.ndarray:
        values = np.asarray(_concrete(array))
        return values.astype(np.float32) if array.dtype == jnp.bfloat16 else values

    def astype(self, array: Array, dtype: str) -> Array:
        wanted = jax.dtypes.canonicalize_dtype(jnp.dtype(dtype))
        if array.dtype == wanted:
            return array
        with _in_trace_of(array):
            return array.astype(wanted)

    def copy(self, array: Array) -> Array:
        return self.stop_gradient(array)

    def stop_gradient(self, array: Array) -> Array:
        return jax.lax.stop_gradient(array) if self.tracks(array) else array

    def permute(self, array: Array, axes: Sequence[int]) -> Array:
        with _in_trace_of(array):
            return array.transpose(axes)

    def concat(self, arrays: Sequence[Array], axis: int) -> Array:
        with _in_trace_of(*arrays):
            return jnp.concatenate(arrays, axis)

    def where(self, condition: Array, a: Array | float, b: Array | float) -> Array:
        return jnp.where(condition, a, b)


def _in_trace_of(*arrays: Array) -> Any:
    """A context in which results live as long as these arrays, and so can be cached with them.

    Concrete arrays give concrete ones. Traced integers stay in their own trace, out of a `scan` or `checkpoint` in it.
    """
    traces = {array._trace for array in arrays if isinstance(array, Tracer)}
    if not traces:
        return jax.ensure_compile_time_eval()
    return set_current_trace(*traces) if len(traces) == 1 and not FRAMEWORK.tracks(*arrays) else nullcontext()


def _concrete(array: Array) -> Array:
    array = FRAMEWORK.stop_gradient(array)
    if isinstance(array, Tracer):
        raise TypeError("This voxloom function reads its arrays' values. Call it outside jax.jit and jax.vmap.")
    return array


FRAMEWORK = Jax()
