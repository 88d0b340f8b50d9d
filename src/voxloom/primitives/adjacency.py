"""Adjacency: for each output row, the list of input rows that feed it."""

from typing import Any, NamedTuple

from voxloom.frameworks import Array, Op, Spec
from voxloom.runtime.dispatch import Kernel


class CSR(NamedTuple):
    """One direction of a plan, in int32.

    Attributes:
        splits: (M + 1,): row i owns `columns[splits[i]:splits[i + 1]]`. None if all rows are as long.
        columns: (E,) input rows, or (M, width) without `splits`. Entries of -1 are skipped, and so
            are any past the last split.
        edge_ids: (E,): where each edge's weight lies. None if at the edge's own position.
    """

    splits: Array
    columns: Array
    edge_ids: Array = None


NO_CSR = CSR(None, None)


def output_rows(splits: Spec | None, columns: Spec) -> Any:
    """The number of lists, for a shape rule."""
    if splits is None:
        return columns.shape[0]
    return None if splits.shape[0] is None else splits.shape[0] - 1


def edge_count(columns: Spec) -> Any:
    """The number of edges, for a shape rule."""
    if any(size is None for size in columns.shape):
        return None
    return columns.shape[0] * columns.shape[1] if len(columns.shape) == 2 else columns.shape[0]


def _reversed_shapes(columns: Spec, splits: Spec | None, source: Spec) -> tuple[Spec, Spec, Spec]:
    rows, edges = source.shape[0], Spec((edge_count(columns),), "int32")
    return Spec((None if rows is None else rows + 1,), "int32"), edges, edges


# Returns the fields of a CSR. Each reversed list is in ascending order of edge.
_reverse = Op(
    "transpose_csr", Kernel("transpose_csr", "voxloom.primitives.{}.adjacency"), _reversed_shapes, strided=(2,)
)


class Adjacency:
    """A plan of lists. Its indices are trusted: whoever takes them from a user checks them first.

    Args:
        forward: The lists, without edge_ids.
        source: Any array with a row per input.
        backward: The reversed lists, where they come for free. Without edge_ids, they serve no weights.
    """

    def __init__(self, forward: CSR, source: Array, backward: CSR | None = None) -> None:
        self.forward = forward
        self.source = source
        self._backward = backward

    @property
    def backward(self) -> CSR:
        """For each input row, the output rows that it feeds."""
        if self._backward is None:
            self._backward = CSR(*_reverse(self.forward.columns, self.forward.splits, self.source))
        return self._backward
