"""Stacked batches: items laid end to end, with a count for each."""

import reprlib

from torch import Tensor

from voxloom.frameworks import Framework
from voxloom.frameworks.base import INTEGER_TYPES
from voxloom.frameworks.checks import check_array
from voxloom.runtime.buffers import arange, cast, namespace
from voxloom.runtime.dispatch import Buffer


def check_counts(caller: str, framework: Framework, **counts: Tensor | None) -> None:
    """Require integer vectors of one length."""
    items: int | str = "B"
    for name, vector in counts.items():
        if vector is None:
            raise ValueError(f"{caller}: {name} is None. Pass both {' and '.join(counts)}, or neither.")
        check_array(caller, name, framework, vector, (items,), INTEGER_TYPES)
        items = vector.shape[0]


def stacked_spans(caller: str, points: Buffer, counts: Buffer, queries: Buffer, query_counts: Buffer) -> Buffer:
    """(Q, 2) int64: the rows of `points` at which each query's item starts and stops."""
    for rows, vector in ((len(points), counts.tolist()), (len(queries), query_counts.tolist())):
        if sum(vector) != rows or min(vector, default=0) < 0:
            shown = reprlib.repr(vector)
            raise ValueError(f"{caller}: the counts are {shown}, for {rows} rows. Pass counts that add up to that.")
    xp, counts, query_counts = namespace(points), cast(counts, "int64"), cast(query_counts, "int64")
    stops = counts.cumsum(0)
    items = xp.searchsorted(query_counts.cumsum(0), arange(len(queries), points, "int64"), side="right")
    return xp.stack([stops - counts, stops], 1)[items]
