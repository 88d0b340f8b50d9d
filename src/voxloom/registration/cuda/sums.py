"""What the host reads of the points: sums over matched pairs, and even samples.

A sample takes one launch, where PyTorch's indexing would take many.
"""

import torch
import triton
import triton.language as tl

from voxloom.registration.costs import SLOTS
from voxloom.registration.cuda.formulas import pair_sums, plus, rotated, row
from voxloom.runtime.launch import cdiv, cuda_kernel

_BLOCK = 128


def sum_pairs(
    source: torch.Tensor,
    target: torch.Tensor,
    matches: torch.Tensor,
    *surfaces: torch.Tensor | None,
    method: int,
    kind: int,
    pose: tuple[float, ...],
    pivot: tuple[float, ...],
    settings: tuple[float, ...],
    stride: int,
) -> tuple[torch.Tensor]:
    rows = source.shape[0]
    blocks = cdiv(rows, _BLOCK)
    partial = source.new_empty((SLOTS, blocks), dtype=torch.float64)
    values = partial.new_empty(SLOTS + 2 * cdiv(rows, stride))
    arrays = source, target, matches, *surfaces, partial, values
    _sum_pairs(blocks, *arrays, rows, stride, kind, *pose, *pivot, *settings, METHOD=method, SLOTS=SLOTS, BLOCK=_BLOCK)
    _add_partial_sums(SLOTS, partial, values, blocks, BLOCK=256)
    return (values,)


@cuda_kernel
def _sum_pairs(
    source: tl.tensor, target: tl.tensor, matches: tl.tensor,
    source_normals: tl.tensor, target_normals: tl.tensor, source_colors: tl.tensor, target_colors: tl.tensor,
    partial: tl.tensor, values: tl.tensor, rows: tl.int32, stride: tl.int32, kind: tl.int32,
    r00: tl.float64, r01: tl.float64, r02: tl.float64, tx: tl.float64,
    r10: tl.float64, r11: tl.float64, r12: tl.float64, ty: tl.float64,
    r20: tl.float64, r21: tl.float64, r22: tl.float64, tz: tl.float64,
    cx: tl.float64, cy: tl.float64, cz: tl.float64,
    squared_scale: tl.float64, squared_color_scale: tl.float64, shape: tl.float64,
    geometric: tl.float64, photometric: tl.float64, epsilon: tl.float64,
    METHOD: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # A lane takes one source row, in float64. Each program owns one column of partial (SLOTS, programs).
    program = tl.program_id(0)
    i = program * BLOCK + tl.arange(0, BLOCK)
    j = tl.load(matches + i, i < rows, -1)
    live = j >= 0
    rotation = ((r00, r01, r02), (r10, r11, r12), (r20, r21, r22))
    p = plus(rotated(rotation, row(source, i, live, 3)), 1.0, (tx, ty, tz))
    zero = tl.zeros((BLOCK,), tl.float64)
    n = (zero, zero, zero)
    m, h, contrast = n, n, zero
    if target_normals is not None:
        n = row(target_normals, j, live, 3)
    if source_normals is not None:
        m = rotated(rotation, row(source_normals, i, live, 3))
    if target_colors is not None:
        h = row(target_colors, j, live, 4)
        contrast = tl.load(target_colors + j.to(tl.int64) * 4 + 3, live, 0.0).to(tl.float64)
        contrast -= tl.load(source_colors + i.to(tl.int64) * 4 + 3, live, 0.0).to(tl.float64)
    a, d = plus(p, -1.0, (cx, cy, cz)), plus(p, -1.0, row(target, j, live, 3))
    settings = (squared_scale, squared_color_scale, shape, geometric, photometric, epsilon)
    sums, error, color_error = pair_sums(METHOD, kind, settings, a, d, n, m, h, contrast)
    for slot in tl.static_range(SLOTS):
        tl.store(partial + slot * tl.num_programs(0) + program, tl.sum(tl.where(live, sums[slot], 0.0)))
    sampled, at = (i < rows) & (i % stride == 0), values + SLOTS + i // stride * 2
    tl.store(at, tl.where(live, error, -1.0), sampled)
    tl.store(at + 1, tl.where(live, color_error, -1.0), sampled)


@cuda_kernel
def _add_partial_sums(partial: tl.tensor, values: tl.tensor, blocks: tl.int32, BLOCK: tl.constexpr) -> None:
    # values[slot] = sum of partial[slot], a program per slot.
    slot, total = tl.program_id(0), tl.zeros((BLOCK,), tl.float64)
    for first in range(0, blocks, BLOCK):
        block = first + tl.arange(0, BLOCK)
        total += tl.load(partial + slot * blocks + block, block < blocks, 0.0)
    tl.store(values + slot, tl.sum(total))


_SAMPLES = tl.constexpr(512)


def survey_points(points: torch.Tensor, *, stride: int) -> tuple[torch.Tensor]:
    rows = points.shape[0]
    programs, sampled = cdiv(rows, _SAMPLES.value), 3 * cdiv(rows, stride)
    values = points.new_empty(sampled + programs, dtype=torch.float64)
    _survey_points(programs, points, values, rows, stride, sampled)
    return (values,)


def sample_pairs(matches: torch.Tensor, *surfaces: torch.Tensor | None, stride: int) -> tuple[torch.Tensor]:
    count = cdiv(matches.shape[0], stride)
    table = matches.new_empty((13 if surfaces[-1] is None else 21, count), dtype=torch.float64)
    _sample_pairs(cdiv(count, _SAMPLES.value), matches, *surfaces, table, count, stride)
    return (table,)


@cuda_kernel
def _survey_points(points: tl.tensor, values: tl.tensor, rows: tl.int32, stride: tl.int32, sampled: tl.int32) -> None:
    # Each program copies the sampled ones among its rows, and writes the largest size of their coordinates.
    i, axis = tl.program_id(0).to(tl.int64) * _SAMPLES + tl.arange(0, _SAMPLES)[:, None], tl.arange(0, 4)[None, :]
    live = (i < rows) & (axis < 3)
    found = tl.load(points + i * 3 + axis, live, 0.0).to(tl.float64)
    tl.store(values + i // stride * 3 + axis, found, live & (i % stride == 0))
    tl.store(values + sampled + tl.program_id(0), tl.max(tl.where(found == found, tl.abs(found), float("inf"))))


@triton.jit
def _copy_pair(
    at: tl.tensor, count: tl.tensor, ours: tl.tensor, theirs: tl.tensor, pair: tl.tuple, WIDTH: tl.constexpr
) -> None:
    i, j, sampled = pair
    for column in tl.static_range(WIDTH):
        tl.store(at + column * count, tl.load(ours + i * WIDTH + column, sampled), sampled)
        tl.store(at + (WIDTH + column) * count, tl.load(theirs + j * WIDTH + column, j >= 0), j >= 0)


@cuda_kernel
def _sample_pairs(
    matches: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    source_normals: tl.tensor,
    target_normals: tl.tensor,
    source_colors: tl.tensor,
    target_colors: tl.tensor,
    table: tl.tensor,
    count: tl.int64,
    stride: tl.int64,
) -> None:
    # A lane owns a column of the table.
    column = tl.program_id(0) * _SAMPLES + tl.arange(0, _SAMPLES)
    j = tl.load(matches + column * stride, column < count, -1).to(tl.int64)
    at, pair = table + column, (column * stride, j, column < count)
    tl.store(at, j, column < count)
    _copy_pair(at + count, count, source, target, pair, 3)
    _copy_pair(at + 7 * count, count, source_normals, target_normals, pair, 3)
    if source_colors is not None:
        _copy_pair(at + 13 * count, count, source_colors, target_colors, pair, 4)
