"""The PyTorch adapter."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from voxloom.frameworks.base import Array, Framework
from voxloom.frameworks.op import Op
from voxloom.frameworks.torch.autograd import lasting_copy, record, transformed
from voxloom.frameworks.torch.graphs import caller_is_capturing
from voxloom.frameworks.torch.kernels import run
from voxloom.frameworks.torch.library import NO_TORCHSCRIPT, is_exporting, registered
from voxloom.runtime import dispatch
from voxloom.runtime.dispatch import Buffer, host_buffer
from voxloom.runtime.torch_internals import (
    any_autocast,
    dispatch_modes,
    in_forward_mode,
    in_func_transform,
    is_dynamo_compiling,
    is_jit_tracing,
    is_transforming,
    require,
)

FLOATS = torch.float16, torch.float32, torch.bfloat16, torch.float64
_NAMES = {value: str(value).removeprefix("torch.") for value in vars(torch).values() if isinstance(value, torch.dtype)}


class Torch(Framework):
    name = "PyTorch"

    def apply(self, op: Op, arrays: tuple[Array, ...], options: dict[str, Any]) -> tuple[Array, ...]:
        if in_forward_mode() or in_func_transform():
            # Registered operators would give zero tangents without a word, so these are never compiled.
            if is_dynamo_compiling():
                return torch.compiler.disable(transformed)(op, arrays, options)
            return transformed(op, arrays, options)
        if is_dynamo_compiling() or dispatch_modes():
            return registered(op, arrays, options)
        if is_jit_tracing():
            raise NotImplementedError(NO_TORCHSCRIPT)
        if torch.is_grad_enabled():
            for position in op.wrt:
                if arrays[position] is not None and arrays[position].requires_grad:
                    # A plan that was cached in inference mode cannot be saved for the backward pass as it is.
                    return record(
                        op, options, *[a.clone() if a is not None and a.is_inference() else a for a in arrays]
                    )
            arrays = tuple([array.detach() if array is not None and array.requires_grad else array for array in arrays])
        return run(op, arrays, options)

    def tracks(self, *arrays: Array) -> bool:
        if torch.is_grad_enabled():
            for array in arrays:
                if array is not None and array.requires_grad:
                    return not is_exporting()
        return in_forward_mode() or in_func_transform()

    def dtype(self, array: Array) -> str:
        return _NAMES[array.dtype]

    def flaw(self, array: Array) -> str | None:
        if array.is_nested:
            return "is a nested tensor. Join its parts with torch.cat, and tell them apart with batch."
        return None if array.layout == torch.strided else f"has layout {array.layout}. Call .to_dense() on it."

    def device(self, array: Array) -> Any:
        return array.device

    def uses_triton(self, array: Array) -> bool:
        return array.is_cuda or (dispatch.interpreting and array.is_cpu)

    is_compiling = staticmethod(is_dynamo_compiling)
    is_exporting = staticmethod(is_exporting)

    def require_same_rows(self, array: Array, other: Array, message: str) -> None:
        require(array.shape[0] == other.shape[0], lambda: "voxloom: two arrays differ in their number of rows.")

    def plainly_features_of(self, features: Array, rows: Array) -> bool:
        if (
            type(features) is not torch.Tensor
            or features.layout is not torch.strided
            or features.is_nested
            or is_dynamo_compiling()
        ):
            return False
        shape = features.shape
        return (
            len(shape) == 2
            and shape[0] == rows.shape[0]
            and features.device == rows.device
            and features.dtype in FLOATS
        )

    def launches_eagerly(self, array: Array) -> bool:
        return type(array) is torch.Tensor and self.uses_triton(array) and not is_transforming()

    def capturing(self, array: Array) -> bool:
        return array.is_cuda and not is_dynamo_compiling() and caller_is_capturing()

    def autocast_dtype(self, array: Array) -> str | None:
        if not any_autocast():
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
        if in_func_transform():
            return lasting_copy(array)
        return array.detach().clone(memory_format=torch.contiguous_format)

    def stop_gradient(self, array: Array) -> Array:
        return array.detach()

    def reshape(self, array: Array, shape: Sequence[Any]) -> Array:
        return array.reshape(*shape) if shape else array.reshape(())  # bare integers are parsed faster

    def permute(self, array: Array, axes: Sequence[int]) -> Array:
        return array.permute(*axes)

    def concat(self, arrays: Sequence[Array], axis: int) -> Array:
        return torch.cat(list(arrays), axis)

    def where(self, condition: Array, a: Array | float, b: Array | float) -> Array:
        return torch.where(condition, a, b)


FRAMEWORK = Torch()
