"""Stacked batches, as in mmcv, OpenPCDet and Pointcept: clouds laid end to end, with a count for each."""

import reprlib

import torch
from torch import Tensor

from voxloom.compat._pointnet2 import first_in_balls
from voxloom.frameworks import Op, Spec, common_framework
from voxloom.frameworks.base import FLOAT_TYPES, INTEGER_TYPES
from voxloom.frameworks.checks import check_array
from voxloom.primitives import gather
from voxloom.runtime.buffers import arange, cast, namespace
from voxloom.runtime.dispatch import Buffer


def _check_total(caller: str, counts: list[int], rows: int) -> None:
    if sum(counts) != rows or min(counts, default=0) < 0:
        shown = reprlib.repr(counts)
        raise ValueError(f"{caller}: the clouds' sizes are {shown}, for {rows} rows. Pass sizes that add up to that.")


def stack_batch(caller: str, counts: Tensor, rows: int) -> Tensor:
    """The cloud of each row."""
    _check_total(caller, counts.tolist(), rows)
    return torch.repeat_interleave(counts.long(), output_size=rows)


def ranks(ascending: Tensor) -> Tensor:
    """How many equal values come before each: for a sorted batch, each row's place in its cloud."""
    return torch.arange(len(ascending), device=ascending.device) - torch.searchsorted(ascending, ascending)


def stack_spans(caller: str, points: Tensor, queries: Tensor, **counts: Tensor | None) -> Tensor:
    """(Q, 2) int64: the rows of `points` at which each query's cloud starts and stops. The counts come likewise."""
    framework, clouds = common_framework(caller, points=points, queries=queries, **counts), "B"
    for name, vector in counts.items():
        if vector is None:
            raise ValueError(f"{caller}: {name} is None. Pass both {' and '.join(counts)}, or neither.")
        check_array(caller, name, framework, vector, (clouds,), INTEGER_TYPES)
        clouds = vector.shape[0]  # type: ignore[assignment]
    return _spans(points, queries, *counts.values(), caller=caller)[0]


def _spans_forward(points: Buffer, queries: Buffer, *counts: Buffer, caller: str) -> tuple[Buffer]:
    xp = namespace(points)
    sizes = xp.stack([cast(vector, "int64") for vector in counts])
    for listed, rows in zip(sizes.tolist(), (points, queries)):
        _check_total(caller, listed, len(rows))
    stops, query_stops = sizes.cumsum(1)
    batch = xp.searchsorted(query_stops, arange(len(queries), points, "int64"), side="right")
    return (xp.stack([stops - sizes[0], stops], 1)[batch],)


def _spans_shapes(points: Spec, queries: Spec, counts: Spec, query_counts: Spec, *, caller: str) -> tuple[Spec]:
    return (Spec((queries.shape[0], 2), "int64"),)


_spans = Op("stack_spans", _spans_forward, _spans_shapes, strided=(0, 1))


def stack_neighbors(points: Tensor, queries: Tensor, spans: Tensor, count: int, radius: float, **shape: bool) -> Tensor:
    """(Q, count) int32 rows of the whole stack that `first_in_balls` finds, padded with -1."""
    (places,) = first_in_balls(queries, points, spans, count=count, min_radius=0.0, max_radius=radius, **shape)
    found = places > places[:, :1]  # the padding repeats the first
    found[:, 0] = True
    return (places + spans[:, :1].int()).where(found & (places[:, :1] >= 0), -1)


def stack_group(features: Tensor, indices: Tensor, counts: Tensor | None, index_counts: Tensor | None) -> Tensor:
    """(P, S, C): `features` (N, C) at `indices` (P, S), which count within their cloud. One outside it gives zeros."""
    caller = "grouping_operation"
    framework = common_framework(caller, features=features, indices=indices)
    check_array(caller, "features", framework, features, ("N", "C"), FLOAT_TYPES)
    check_array(caller, "indices", framework, indices, ("P", "S"), INTEGER_TYPES)
    spans = stack_spans(caller, features, indices, features_batch_cnt=counts, indices_batch_cnt=index_counts)
    first, stop = spans.split(1, 1)
    rows = indices.long() + first
    return gather(features, rows.where((rows >= first) & (rows < stop), -1).int().flatten()).unflatten(0, indices.shape)
