"""What an adapter must offer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from voxloom.runtime.dispatch import Buffer

if TYPE_CHECKING:
    from voxloom.frameworks.op import Op

Array: TypeAlias = Any
"""An array of any supported framework."""

HALF_TYPES = ("float16", "bfloat16")
FLOAT_TYPES = ("float32", "float64", *HALF_TYPES)
INTEGER_TYPES = ("int64", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64")


def compute_dtype(*dtypes: str) -> str:
    """The type in which floats of these types are measured, weighted and summed. Half types widen to float32."""
    return "float64" if "float64" in dtypes else "float32"


class Spec(NamedTuple):
    """The shape and element type of an array. A size is None where only the data can tell it."""

    shape: tuple[Any, ...]
    dtype: str


class Framework(ABC):
    """Runs operators on one framework's arrays, and offers the few array functions that glue them together.

    Arithmetic, comparisons and plain slices are spelled alike everywhere, and so are absent.
    Element types go by their NumPy names.
    """

    name: str

    @abstractmethod
    def apply(self, op: "Op", arrays: tuple[Array, ...], options: dict[str, Any]) -> tuple[Array, ...]:
        """Run an operator, and record it for differentiation."""

    @abstractmethod
    def tracks(self, *arrays: Array) -> bool:
        """Whether a derivative may be asked for through any of these arrays (None is allowed)."""

    @abstractmethod
    def dtype(self, array: Array) -> str: ...

    @abstractmethod
    def device(self, array: Array) -> Any:
        """Where an array lies, as a value that compares equal and prints well; None if the framework will move it."""

    @abstractmethod
    def uses_triton(self, array: Array) -> bool:
        """Whether operators on this array reach the CUDA kernels."""

    @abstractmethod
    def to_buffer(self, array: Array) -> Buffer:
        """A contiguous buffer with the array's values and no gradient. The CPU widens half types."""

    @abstractmethod
    def from_buffer(self, buffer: Buffer, like: Array) -> Array:
        """A buffer, or any NumPy array, as an array on the device of `like`."""

    @abstractmethod
    def to_numpy(self, array: Array) -> np.ndarray: ...

    @abstractmethod
    def astype(self, array: Array, dtype: str) -> Array: ...

    @abstractmethod
    def copy(self, array: Array) -> Array:
        """An array without gradient that later edits of `array` cannot reach."""

    @abstractmethod
    def stop_gradient(self, array: Array) -> Array: ...

    @abstractmethod
    def permute(self, array: Array, axes: Sequence[int]) -> Array: ...

    @abstractmethod
    def concat(self, arrays: Sequence[Array], axis: int) -> Array: ...

    @abstractmethod
    def where(self, condition: Array, a: Array | float, b: Array | float) -> Array: ...

    def flaw(self, array: Array) -> str | None:
        """Why this is no plain dense array, and the cure; None if it is one."""
        return None

    def widened(self, array: Array) -> Array:
        """An array of floats in its `compute_dtype`."""
        return self.astype(array, compute_dtype(self.dtype(array)))

    def reshape(self, array: Array, shape: Sequence[Any]) -> Array:
        return array.reshape(shape)

    def sum(self, array: Array, axis: int) -> Array:
        return array.sum(axis)

    def rows(self, array: Array) -> Any:
        """The length of the first axis, in a form that `reshape` takes even while tracing."""
        return array.shape[0]

    @staticmethod
    def is_compiling() -> bool:
        """Whether a compiler is tracing, under which an int may stand for a size that cannot be compared yet."""
        return False

    @staticmethod
    def is_exporting() -> bool:
        """Whether calls are being recorded for a file: for inference alone, on a device that is not known yet."""
        return False

    def require_same_rows(self, array: Array, other: Array, message: str) -> None:
        """Have a traced function fail, before any later operator runs, if two row counts turn out to differ."""
        raise NotImplementedError(f"{self.name} arrays must have a known number of rows.")

    def autocast_dtype(self, array: Array) -> str | None:
        """The type that mixed precision asks matrix products on this array to use, if any."""
        return None

    def needs_sizes(self, *arrays: Array) -> bool:
        """Whether an operator on these arrays must know the size of its results before it sees the data."""
        return False

    def plainly_features_of(self, features: Array, rows: Array) -> bool:
        """A short cut past the checks: whether this is a plain matrix of floats that goes with another array's rows."""
        return False

    def launches_eagerly(self, array: Array) -> bool:
        """Whether plain calls launch the CUDA kernels on this array, so that work may be left for a later call."""
        return False

    def capturing(self, array: Array) -> bool:
        """Whether the caller is recording a CUDA graph, during which kernels do not run and no value can be read."""
        return False

    def protected(self, array: Array) -> Array:
        """An array's values, in a form through which the caller cannot change it."""
        return self.copy(array)

    def spec(self, array: Array) -> Spec | None:
        return None if array is None else Spec(tuple(array.shape), self.dtype(array))
