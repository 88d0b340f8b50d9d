"""Stands in for `cumm.tensorview`, whose tensors carry NumPy arrays to and from spconv's voxelisers."""

import numpy as np

from voxloom.compat.cumm.tensorview import gemm

__all__ = ["Tensor", "from_numpy", "gemm"]


class Tensor:
    """An array in host memory. `np.asarray` unwraps it without a copy."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return (np.array if copy else np.asarray)(self._array, dtype)

    @property
    def shape(self) -> list[int]:
        return list(self._array.shape)

    @property
    def ndim(self) -> int:
        return self._array.ndim

    def dim(self, axis: int) -> int:
        return self._array.shape[axis]

    def empty(self) -> bool:
        return self._array.size == 0

    def cpu(self) -> "Tensor":
        return self

    def clone(self) -> "Tensor":
        return Tensor(self.numpy())

    def numpy(self) -> np.ndarray:
        """A copy of the values."""
        return self._array.copy()

    def numpy_view(self) -> np.ndarray:
        return self._array


def from_numpy(array: np.ndarray) -> Tensor:
    """Wrap an array without copying it."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy: array is of type {type(array).__name__}. Pass a NumPy array.")
    return Tensor(array)
