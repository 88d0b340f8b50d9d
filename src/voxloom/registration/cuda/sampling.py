"""Even samples of a cloud, and of matched pairs. Each takes one launch, where PyTorch's indexing would take many."""

import torch
import triton
import triton.language as tl

from voxloom.runtime.launch import cdiv, cuda_kernel

_BLOCK = tl.constexpr(512)


def survey_points(points: torch.Tensor, *, stride: int) -> tuple[torch.Tensor]:
    rows = points.shape[0]
    programs, sampled = cdiv(rows, _BLOCK.value), 3 * cdiv(rows, stride)
    values = points.new_empty(sampled + programs, dtype=torch.float64)
    _survey_points(programs, points, values, rows, stride, sampled)
    return (values,)


def sample_pairs(matches: torch.Tensor, *surfaces: torch.Tensor | None, stride: int) -> tuple[torch.Tensor]:
    count = cdiv(matches.shape[0], stride)
    table = matches.new_empty((13 if surfaces[-1] is None else 21, count), dtype=torch.float64)
    _sample_pairs(cdiv(count, _BLOCK.value), matches, *surfaces, table, count, stride)
    return (table,)


@cuda_kernel
def _survey_points(points: tl.tensor, values: tl.tensor, rows: tl.int32, stride: tl.int32, sampled: tl.int32) -> None:
    # Each program copies the sampled ones among its rows, and writes the largest size of their coordinates.
    i, axis = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)[:, None], tl.arange(0, 4)[None, :]
    live = (i < rows) & (axis < 3)
    found = tl.load(points + i * 3 + axis, live, 0.0).to(tl.float64)
    tl.store(values + i // stride * 3 + axis, found, live & (i % stride == 0))
    tl.store(values + sampled + tl.program_id(0), tl.max(tl.where(found == found, tl.abs(found), float("inf"))))


@triton.jit
def _copy_pair(
    at: tl.tensor, count: tl.tensor, ours: tl.tensor, theirs: tl.tensor, pair: tl.tuple, WIDTH: tl.constexpr
) -> None:
    i, j, live = pair
    for column in tl.static_range(WIDTH):
        tl.store(at + column * count, tl.load(ours + i * WIDTH + column, live), live)
        tl.store(at + (WIDTH + column) * count, tl.load(theirs + j * WIDTH + column, live), live)


@cuda_kernel
def _sample_pairs(
    matches: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    source_normals: tl.tensor,
    target_normals: tl.tensor,
    source_shading: tl.tensor,
    target_shading: tl.tensor,
    table: tl.tensor,
    count: tl.int64,
    stride: tl.int64,
) -> None:
    # A lane owns a column of the table.
    column = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    j = tl.load(matches + column * stride, column < count, -1).to(tl.int64)
    at, pair = table + column, (column * stride, j, j >= 0)
    tl.store(at, j, column < count)
    _copy_pair(at + count, count, source, target, pair, 3)
    _copy_pair(at + 7 * count, count, source_normals, target_normals, pair, 3)
    if source_shading is not None:
        _copy_pair(at + 13 * count, count, source_shading, target_shading, pair, 4)
