"""The NumPy adapter."""

from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from voxloom.frameworks.base import FLOAT_TYPES, HALF_TYPES, Array, Framework
from voxloom.frameworks.op import Op
from voxloom.runtime.dispatch import Buffer


@cache
def _name(dtype: np.dtype) -> str:
    return dtype.name  # takes microseconds


def kernel_view(array: np.ndarray, strided: bool = False) -> np.ndarray:
    """Return the array in the one form that CPU kernels are compiled for, copying only if need be."""
    if _name(array.dtype) in HALF_TYPES:
        return np.asarray(array, np.float32, order="C")
    flags = array.flags
    if type(array) is np.ndarray and array.dtype.isnative and (flags.carray or (strided and flags.behaved)):
        return array
    if not flags.c_contiguous and array.ndim == 2 and array.strides[1] == array.itemsize:
        # As for scan[:, :3]. NumPy copies short rows more than twice as fast if each is one item.
        array = np.asarray(array).view(f"V{array.shape[1] * array.itemsize}").copy().view(array.dtype)
    array = np.require(array, array.dtype.newbyteorder("="), ["C", "A", "E"])  # type: ignore[list-item]
    if array.flags.writeable:
        return array
    # No kernel writes to its inputs, but Numba would compile a second time for a read-only array.
    interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


class NumPy(Framework):
    name = "NumPy"

    def apply(self, op: Op, arrays: tuple[Array, ...], options: dict[str, Any]) -> tuple[Array, ...]:
        buffers, widened = [], False
        for position, array in enumerate(arrays[: op.arity]):
            buffer = None if array is None else kernel_view(array, position in op.strided)
            widened |= buffer is not array
            buffers.append(buffer)
        results = op.forward(*buffers, **options)
        return op.narrow(self, results, arrays, options) if widened else results

    def tracks(self, *arrays: Array) -> bool:
        return False

    def dtype(self, array: Array) -> str:
        return _name(array.dtype)

    def flaw(self, array: Array) -> str | None:
        if type(array) is np.ndarray or not np.ma.is_masked(array):
            return None
        return "has masked entries, and the mask would be ignored. Drop those rows, or call .filled() on it."

    def device(self, array: Array) -> Any:
        return "cpu"

    def uses_triton(self, array: Array) -> bool:
        return False

    def to_buffer(self, array: Array) -> Buffer:
        return kernel_view(array)

    def from_buffer(self, buffer: Buffer, like: Array) -> Array:
        return buffer

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def astype(self, array: Array, dtype: str) -> Array:
        return array.astype(dtype, copy=False)

    def copy(self, array: Array) -> Array:
        return np.array(array, order="C")

    def plainly_features_of(self, features: Array, rows: Array) -> bool:
        plain = type(features) is np.ndarray and features.ndim == 2
        return plain and len(features) == len(rows) and _name(features.dtype) in FLOAT_TYPES

    def protected(self, array: Array) -> Array:
        view = array.view()
        view.flags.writeable = False
        return view

    def stop_gradient(self, array: Array) -> Array:
        return array

    def permute(self, array: Array, axes: Sequence[int]) -> Array:
        return array.transpose(axes)

    def concat(self, arrays: Sequence[Array], axis: int) -> Array:
        return np.concatenate(arrays, axis)

    def where(self, condition: Array, a: Array | float, b: Array | float) -> Array:
        return np.where(condition, a, b)


FRAMEWORK = NumPy()
