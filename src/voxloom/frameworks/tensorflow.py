"""The TensorFlow adapter. Operators run at once on eager tensors, and as Python callbacks in a graph.

TensorFlow moves tensors between devices by itself, and keeps int32 ones on the host. So that a plan always meets the
back end that made it, the process decides: kernels run on a GPU if TensorFlow can see one.
"""

import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.record import could_possibly_record

from voxloom.frameworks import dlpack
from voxloom.frameworks.base import FLOAT_TYPES, Array, Framework
from voxloom.frameworks.numpy import FRAMEWORK as HOST
from voxloom.frameworks.op import Call, Op
from voxloom.runtime import dispatch
from voxloom.runtime.dispatch import Buffer

_ALIGNMENT = 64  # TensorFlow's CPU kernels abort on anything less
_NO_XLA = "voxloom's operators cannot run under XLA. Pass jit_compile=False to tf.function or to Model.compile."
_NO_SAVING = (
    "voxloom's operators cannot be stored in a SavedModel: their kernels are launched from Python. "
    "Save the weights, or a .keras file, and run the model where voxloom is installed."
)


@cache
def _sees_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))


@cache
def _load_triton() -> None:
    """TensorFlow exports its LLVM to the whole process, and Triton crashes on loading unless it keeps to its own."""
    dlpack.cuda_torch()
    flags = sys.getdlopenflags()
    sys.setdlopenflags(flags | os.RTLD_DEEPBIND)
    try:
        import_module("voxloom.runtime.launch")
    finally:
        sys.setdlopenflags(flags)


def _on_gpu() -> bool:
    if dispatch.interpreting or _sees_gpu():
        _load_triton()
        return True
    return False


def _to_torch(tensor: Array, place: str = "") -> Buffer:
    """An eager tensor as a PyTorch one, on the GPU called `place`, or else the first."""
    device = "cpu" if dispatch.interpreting else f"cuda:{tf.DeviceSpec.from_string(place).device_index or 0}"
    if 0 in tensor.shape:
        torch = dlpack.cuda_torch()
        return torch.empty(tuple(tensor.shape), dtype=getattr(torch, tensor.dtype.name), device=device)
    return dlpack.as_tensor(tf.experimental.dlpack.to_dlpack(tensor)).to(device)  # to_dlpack waits for the device


def _to_tensorflow(buffer: Buffer) -> Array:
    """A finished buffer as an eager tensor."""
    if isinstance(buffer, np.ndarray):
        shareable = buffer.size and buffer.flags.carray and buffer.dtype.kind in "fi"
        if not shareable or buffer.ctypes.data % _ALIGNMENT:
            return tf.convert_to_tensor(buffer)
    elif not buffer.numel():
        return tf.zeros(tuple(buffer.shape), str(buffer.dtype).removeprefix("torch."))
    elif buffer.is_cuda and str(buffer.dtype) == "torch.int32":
        return _to_tensorflow(buffer.numpy(force=True))  # TensorFlow's own int32 kernels read host memory
    return tf.experimental.dlpack.from_dlpack(buffer.__dlpack__())


def _run(op: Op, tensors: Sequence[Array], options: dict[str, Any]) -> tuple[Array, ...]:
    if _on_gpu():
        place = next((t.device for t in tensors if t is not None and "GPU" in t.device), "")
        results = dlpack.run_on_gpu(op, tensors, options, lambda tensor: _to_torch(tensor, place))
    else:
        results = HOST.apply(op, tuple(t if t is None else np.asarray(t) for t in tensors[: op.arity]), options)
    return tuple(map(_to_tensorflow, results))


def _checks() -> list[Any]:
    """The current graph's latest assertion, if any. Kernels trust their sizes, and so must wait for it."""
    return getattr(tf.compat.v1.get_default_graph(), "_voxloom_checks", [])


def _stage(op: Op, tensors: Sequence[Array], options: dict[str, Any]) -> tuple[Array, ...]:
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise NotImplementedError(_NO_XLA)
    graph, tensors, specs = tf.compat.v1.get_default_graph(), tensors[: op.arity], op.specs(FRAMEWORK, tensors, options)
    if graph.building_function:
        graph.mark_as_unsaveable(_NO_SAVING)
    absent, on_gpu = [tensor is None for tensor in tensors], _on_gpu()

    def callback(*values: Any) -> Sequence[Any]:
        remaining = iter(values)
        arrays = tuple(None if missing else next(remaining) for missing in absent)
        if on_gpu:
            return _run(op, arrays, options)
        return HOST.apply(op, tuple(array if array is None else np.asarray(array) for array in arrays), options)

    inputs, types = [tf.stop_gradient(t) for t in tensors if t is not None], [tf.as_dtype(s.dtype) for s in specs]
    with tf.control_dependencies(_checks()):
        if on_gpu:
            results = tf.py_function(callback, inputs, types, name=f"voxloom_{op.name}")
        else:
            results = tf.numpy_function(callback, inputs, types, stateful=False, name=f"voxloom_{op.name}")
    for result, spec in zip(results, specs):
        result.set_shape(spec.shape)
    return tuple(results)


def _compute(op: Op, tensors: Sequence[Array], options: dict[str, Any]) -> tuple[Array, ...]:
    return (_run if tf.executing_eagerly() else _stage)(op, tensors, options)


def _record(op: Op, tensors: Sequence[Array], options: dict[str, Any]) -> tuple[Array, ...]:
    places = [place for place, tensor in enumerate(tensors) if tensor is not None]
    rest: list[Array] = []

    @tf.custom_gradient
    def function(*present: Array) -> tuple[Array, Any]:
        inputs = list(map(dict(zip(places, present)).get, range(len(tensors))))
        outputs = _compute(op, inputs, options)
        rest[:] = outputs[1:]
        call = Call(inputs, [output if place in op.keeps else None for place, output in enumerate(outputs)], options)

        def vjp(gradient: Array) -> list[Array]:
            needed = [inputs[place] is not None for place in op.wrt]
            gradients = dict(zip(op.wrt, op.vjp(call, tf.convert_to_tensor(gradient), needed)))  # type: ignore[misc]
            return [gradients.get(place) for place in places]

        return outputs[0], vjp

    return function(*[tensors[place] for place in places]), *rest


def _in_graph_of(*tensors: Array, constant: bool = False) -> Any:
    """A context in which results live as long as these tensors, and so can be cached with them.

    Eager tensors give eager ones, and a graph's stay in it, out of any branch or loop. Nothing moves that may have a
    gradient, unless the work is `constant`.
    """
    if tf.executing_eagerly() or (not constant and FRAMEWORK.tracks(*tensors)):
        return nullcontext()
    graphs = {tensor.graph for tensor in tensors if tf.is_symbolic_tensor(tensor)}
    if not graphs:
        return tf.init_scope()
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function and graph not in graphs:
        graph = graph.outer_graph
    outer = graph in graphs and graph is not tf.compat.v1.get_default_graph()
    return graph.as_default() if outer else nullcontext()


def _tensor(array: Array) -> Array:
    """Read a variable, which also makes a tape watch it."""
    return array if array is None or isinstance(array, tf.Tensor) else tf.convert_to_tensor(array)


def _eager(array: Array) -> Array:
    tensor = _tensor(array)
    if tf.is_symbolic_tensor(tensor):
        raise TypeError("This voxloom function reads its arrays' values. Call it outside tf.function.")
    return tensor


class TensorFlow(Framework):
    name = "TensorFlow"

    def apply(self, op: Op, arrays: tuple[Array, ...], options: dict[str, Any]) -> tuple[Array, ...]:
        tensors = [_tensor(array) for array in arrays]
        if self.tracks(*[tensors[place] for place in op.wrt]):
            return _record(op, tensors, options)
        with _in_graph_of(*tensors, constant=True):
            return _compute(op, tensors, options)

    def tracks(self, *arrays: Array) -> bool:
        if tf.executing_eagerly() and not could_possibly_record():
            return False
        return any(array is not None and self.dtype(array) in FLOAT_TYPES for array in arrays)

    def dtype(self, array: Array) -> str:
        return tf.as_dtype(array.dtype).name

    def device(self, array: Array) -> Any:
        return None

    def uses_triton(self, array: Array) -> bool:
        return _on_gpu()

    def to_buffer(self, array: Array) -> Buffer:
        if not _on_gpu():
            return HOST.to_buffer(np.asarray(_eager(array)))
        # A copy, as nothing tells TensorFlow when PyTorch has finished with its memory.
        tensor = _eager(array)
        return dlpack.synchronize(_to_torch(tensor, tensor.device).clone())

    def from_buffer(self, buffer: Buffer, like: Array) -> Array:
        ready = buffer.copy() if isinstance(buffer, np.ndarray) else dlpack.synchronize(buffer.contiguous())
        with _in_graph_of():
            return _to_tensorflow(ready)

    def to_numpy(self, array: Array) -> np.ndarray:
        values = _eager(array).numpy()
        return np.asarray(values, np.float32 if array.dtype == tf.bfloat16 else None)

    def astype(self, array: Array, dtype: str) -> Array:
        tensor = _tensor(array)
        if tensor.dtype.name == dtype:
            return tensor
        with _in_graph_of(tensor):
            return tf.cast(tensor, dtype)

    def copy(self, array: Array) -> Array:
        return self.stop_gradient(array)

    def stop_gradient(self, array: Array) -> Array:
        tensor = _tensor(array)
        return tf.stop_gradient(tensor) if self.tracks(tensor) else tensor

    def permute(self, array: Array, axes: Sequence[int]) -> Array:
        tensor = _tensor(array)
        with _in_graph_of(tensor):
            return tf.transpose(tensor, axes)

    def concat(self, arrays: Sequence[Array], axis: int) -> Array:
        return tf.concat(list(arrays), axis)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        dtype = next((value.dtype for value in (a, b) if tf.is_tensor(value)), None)
        return tf.where(condition, tf.convert_to_tensor(a, dtype), tf.convert_to_tensor(b, dtype))

    def reshape(self, array: Array, shape: Sequence[Any]) -> Array:
        return tf.reshape(array, list(shape))

    def sum(self, array: Array, axis: int) -> Array:
        return tf.reduce_sum(array, axis)

    def rows(self, array: Array) -> Any:
        return tf.shape(array)[0] if array.shape[0] is None else array.shape[0]

    def require_same_rows(self, array: Array, other: Array, message: str) -> None:
        with _in_graph_of(array, other, constant=True), tf.control_dependencies(_checks()):
            check = tf.debugging.Assert(tf.equal(self.rows(array), self.rows(other)), [message])
            tf.compat.v1.get_default_graph()._voxloom_checks = [check]


FRAMEWORK = TensorFlow()
