"""The planner: which rows share a segment?"""

from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from voxloom.frameworks import Array, Op, Spec, framework_of
from voxloom.frameworks.checks import MAX_ROWS
from voxloom.primitives import CSR, Adjacency, spmm
from voxloom.primitives.reduction import reduce_rows
from voxloom.runtime.buffers import cast, copy_as, extremes, full, namespace
from voxloom.runtime.dispatch import KERNELS, Buffer


class Segments(NamedTuple):
    """N rows sorted into M segments, in int32.

    Attributes:
        splits: (M + 1,): segment i holds the rows `order[splits[i]:splits[i + 1]]`, in ascending order.
        order: (N,).
        owners: (N, 1): each row's segment, or -1.
        counts: (M,).
    """

    splits: Array
    order: Array
    owners: Array
    counts: Array

    @property
    def adjacency(self) -> Adjacency:
        """The plan that takes rows to their segments."""
        return Adjacency(CSR(self.splits, self.order), self.owners, CSR(None, self.owners))

    def reduce(self, x: Array, reduce: str) -> Array:
        """(M, C) from (N, C)."""
        return reduce_rows(x, self.adjacency, reduce, self.counts)

    def spread(self, y: Array) -> Array:
        """(N, C) from (M, C): each row gets its segment's values, or 0."""
        return spmm(y, None, Adjacency(CSR(None, self.owners), y, CSR(self.splits, self.order)))


def group_rows(caller: str, index: Array, count: int | None, *, skipping: bool = True) -> Segments:
    """Sort rows by an (N,) integer index, which is checked. With `skipping`, -1 stands for no segment."""
    if count is None and framework_of(index).needs_sizes(index):
        raise ValueError(f"{caller}: count is None, but a traced index cannot tell the number of segments. Pass count.")
    return Segments(*_group(index, caller=caller, count=count, lowest=-1 if skipping else 0))


def _checked_count(caller: str, index: Buffer, count: int | None, lowest: int) -> int:
    if not len(index):
        return count or 0
    low, high = extremes(index)
    if low < lowest:
        cure = "Number the segments from 0" + ", and mark rows to skip with -1" * (lowest < 0)
        raise ValueError(f"{caller}: index holds {low}. {cure}.")
    if count is not None and high >= count:
        raise ValueError(f"{caller}: index reaches {high:,}, but there are {count:,} segments. Ask for more of them.")
    if high >= MAX_ROWS:
        raise ValueError(
            f"{caller}: index reaches {high:,}, and the limit is {MAX_ROWS:,} segments. Number them without gaps."
        )
    return high + 1 if count is None else count


@cache
def _cuda() -> Any:
    return import_module("voxloom.segments.cuda")


def _group_forward(index: Buffer, *, caller: str, count: int | None, lowest: int) -> tuple[Buffer, ...]:
    if "uint" in str(index.dtype):  # PyTorch cannot compare these
        index = cast(index, "float64")
    framework, checked = framework_of(index), count is None
    count = _checked_count(caller, index, None, lowest) if count is None else count
    if framework.capturing(index):  # no value can be read, so what would be refused is skipped
        index = namespace(index).where((index >= 0) & (index < count), index, -1)
    elif framework.uses_triton(index) and (short := _cuda().sort_short_segments(index, count, lowest)):
        return short
    elif not checked:
        _checked_count(caller, index, count, lowest)
    owners = copy_as(index[:, None], "int32")
    splits, order, _ = KERNELS["transpose_csr"](owners, None, full((count, 0), 0, index))
    return splits, order, owners, splits[1:] - splits[:-1]


def _group_shapes(index: Spec, *, caller: str, count: int | None, lowest: int) -> tuple[Spec, Spec, Spec, Spec]:
    splits = Spec((None if count is None else count + 1,), "int32")
    return splits, Spec(index.shape, "int32"), Spec((index.shape[0], 1), "int32"), Spec((count,), "int32")


_group = Op("group_rows", _group_forward, _group_shapes)
