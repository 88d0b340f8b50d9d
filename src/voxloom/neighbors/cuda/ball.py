"""The first points inside a ball. Their order matters and the search stops early, so it is a scan, not a walk."""

import torch
import triton.language as tl

from voxloom.neighbors.cuda.tree import INF, NO_ROW, is_finite
from voxloom.neighbors.cuda.walk import L2, distance_to
from voxloom.runtime.launch import cuda_kernel


def ball_query(
    queries: torch.Tensor,
    points: torch.Tensor,
    spans: torch.Tensor | None,
    *,
    count: int,
    low: float,
    high: float,
    absent: int,
    metric: int,
) -> tuple[torch.Tensor]:
    indices = queries.new_empty((*queries.shape[:-1], count), dtype=torch.int32)
    arguments = queries, points, spans, indices, queries.shape[-2], points.shape[-2], count, low, high, absent
    _scan(queries.numel() // 3, *arguments, METRIC=metric, BLOCK=128, num_warps=1, enable_fp_fusion=False)
    return (indices,)


@cuda_kernel
def _scan(
    queries: tl.tensor,
    points: tl.tensor,
    spans: tl.tensor,
    indices: tl.tensor,
    item_queries: tl.int32,
    size: tl.int32,
    count: tl.int32,
    low: tl.float64,
    high: tl.float64,
    absent: tl.int32,
    METRIC: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Each program owns a query, and packs the hits among BLOCK points at a time. `high` is finite.
    real: tl.constexpr = points.dtype.element_ty
    q, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    query = tl.load(queries + 3 * q), tl.load(queries + 3 * q + 1), tl.load(queries + 3 * q + 2)
    if spans is None:
        first = (tl.program_id(0) // item_queries).to(tl.int64) * size
    else:
        first = tl.load(spans + 2 * q)
        size = (tl.load(spans + 2 * q + 1) - first).to(tl.int32)
    done, found, lowest = tl.zeros((), tl.int32), tl.zeros((), tl.int32), tl.full((), NO_ROW, tl.int32)
    while (done < size) & (found < count):
        row = done + lane
        at, live = points + (first + done) * 3 + lane * 3, row < size
        point = tl.load(at, live, INF), tl.load(at + 1, live, 0), tl.load(at + 2, live, 0)
        distance = distance_to(point, query, METRIC)
        hit = (distance <= tl.full((), high, real)) & ((distance >= tl.full((), low, real)) | (distance == 0))
        if METRIC != L2:  # a maximum would pass over a single NaN
            hit &= is_finite(point[0] - query[0], point[1] - query[1], point[2] - query[2])
        hits = tl.sum(hit.to(tl.int32))
        if hits > 0:
            place = found + tl.cumsum(hit.to(tl.int32), 0) - 1
            tl.store(indices + q * count + place, row, hit & (place < count))
            lowest = tl.minimum(lowest, tl.min(tl.where(hit, row, NO_ROW)))
        done, found = done + BLOCK, found + hits
    for start in range(found, count, BLOCK):
        padding = tl.where(found > 0, lowest, tl.where(start + lane == 0, absent, 0))
        tl.store(indices + q * count + start + lane, padding, start + lane < count)
