"""Convolution: an implicit GEMM over tiles of output rows that use the same few taps."""

import math
from functools import lru_cache

import torch
import triton
import triton.language as tl

from voxloom.primitives.cuda import tiles
from voxloom.primitives.cuda.bits import bit_count, lowest_bit
from voxloom.primitives.cuda.schedule import STRIP, schedule_taps, strip_count
from voxloom.runtime.launch import Launcher, cdiv, cuda_kernel, next_power_of_2


def conv(
    x: torch.Tensor,
    weight: torch.Tensor,
    table: torch.Tensor,
    schedule: torch.Tensor | None,
    bias: torch.Tensor | None = None,
    mean: torch.Tensor | None = None,
    variance: torch.Tensor | None = None,
    scale: torch.Tensor | None = None,
    shift: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    *,
    groups: int,
    mirror: bool,
    eps: float = 0.0,
    relu: bool = False,
) -> tuple[torch.Tensor]:
    shape, strides, rows, dtype = weight.shape, weight.stride(), table.shape[1], x.dtype
    taps, c_in, channels = shape
    y = x.new_empty(rows, channels)
    if c_in == 1 and channels == groups:
        width = min(next_power_of_2(channels), 128)
        height = min(2048 // width, 256)
        grid = cdiv(rows, height), cdiv(channels, width)
        scalars = eps, int(relu), rows, taps, channels, strides[0], strides[2], int(mirror)
        constants = {"M": height, "N": width, "ALIGN": math.gcd(channels, 8), "SUM": tiles.sum_type(dtype)}
        pointers = x, weight, table, bias, mean, variance, scale, shift, residual, y
        _depthwise(grid, *pointers, *scalars, **constants)
        return (y,)
    if (strides[2] != 1 and strides[1] != 1) or c_in * strides[1] + channels * strides[2] >= 2**31:
        weight = weight.clone(memory_format=torch.contiguous_format)
        strides = weight.stride()
    launch, height, columns, max_unscheduled, sizes = _layout(
        shape, strides, groups, dtype, tiles.precision(dtype), x.get_device()
    )
    if schedule is None and rows > max_unscheduled:
        (schedule,) = schedule_taps(table, lean=True)
    form = 0 if schedule is None else 2 if schedule.numel() > (taps + 1) * rows else 1
    arrays = x, weight, table, table if schedule is None else schedule, bias, mean, variance, scale, shift, residual, y
    launch(-(-rows // height) * columns, *arrays, eps, int(relu), int(mirror), form, rows, *sizes)
    return (y,)


@lru_cache(maxsize=1024)
def _layout(
    shape: torch.Size, strides: tuple[int, ...], groups: int, dtype: torch.dtype, precision: str, device: int
) -> tuple[Launcher, int, int, float, tuple[int, ...]]:
    """What a launch owes to the layer alone.

    Returns:
        The kernel, its tile's height, its programs per tile of rows, the most rows for which making a schedule
        would cost more than visiting every tap, and its last arguments.
    """
    taps, c_in, channels = shape
    c_out, by_input = channels // groups, strides[2] == 1
    pitch = strides[1 if by_input else 2]
    precision = tiles.supported(precision, device)
    tile = tiles.conv_tile(c_in, c_out, dtype, precision, device)
    launch = _implicit_gemm.variant(
        M=tile.m,
        N=tile.n,
        K=tile.k,
        WORDS=cdiv(taps, 32),
        BY_INPUT=by_input,
        WHOLE_STEPS=c_in % tile.k == 0,
        ALIGN=math.gcd(c_in, c_out, strides[0], pitch, 8),
        PRECISION=precision,
        SUM=tiles.sum_type(dtype),
        num_warps=tile.warps,
        num_stages=2 * tile.buffers - 1,  # Triton shares the stages between the links and the rows they name
    )
    products = 1.5e10 if dtype.itemsize == 2 else 1.5e9  # about as many as take the time of a schedule
    max_unscheduled = (
        math.inf if taps == 1 else 0 if taps >= 32 else products / (taps * max(c_in, 32) * max(channels, 32))
    )
    if taps > 1 and device >= 0:
        # A small scan needs no schedule. Compile one now, so that a larger scan does not have to.
        unlinked = torch.full((taps, 1), -1, dtype=torch.int32, device=torch.device("cuda", device))
        schedule_taps(unlinked, lean=True)
    columns = groups * cdiv(c_out, tile.n)
    sizes = taps, c_in, c_out, groups, strides[0], pitch
    return launch, tile.m, columns, max_unscheduled, sizes


@triton.jit
def aligned(size: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    # Changes nothing, but shows the compiler that a size is a multiple of ALIGN, so that it loads whole vectors.
    return size // ALIGN * ALIGN


@triton.jit
def wrapped(channel: tl.tensor, count: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    # Channels past the last read others again. What they sum is never stored, and the loop is spared a mask.
    return tl.max_contiguous(tl.multiple_of(channel % count, ALIGN), ALIGN)


@triton.jit
def row_offsets(row: tl.tensor, channels: tl.tensor) -> tl.tensor:
    # A column of 64-bit offsets. Unsigned factors take one instruction.
    return (row.to(tl.uint32).to(tl.int64) * channels.to(tl.uint32).to(tl.int64))[:, None]


@triton.jit
def _epilogue(
    sums: tl.tensor,
    offsets: tl.tensor,
    real: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    eps: tl.tensor,
    relu: tl.tensor,
) -> None:
    # Takes the last steps, and writes the `real` rows, which start at `offsets`, in the columns that are `inside`.
    mask = real[:, None] & inside[None, :]
    if bias is not None:
        sums += tl.load(bias + column, inside, 0.0).to(sums.dtype)[None, :]
    if mean is not None:
        spread = tl.load(variance + column, inside, 1.0).to(sums.dtype) + tl.full((), eps, sums.dtype)
        gain = tl.load(scale + column, inside, 0.0).to(sums.dtype) / tl.sqrt(spread)
        offset = tl.load(shift + column, inside, 0.0).to(sums.dtype)
        offset -= tl.load(mean + column, inside, 0.0).to(sums.dtype) * gain
        sums = sums * gain[None, :] + offset[None, :]
    if residual is not None:
        sums += tl.load((residual + offsets)[:, None] + column[None, :], mask, 0.0).to(sums.dtype)
    sums = tl.maximum(sums, tl.where(relu != 0, 0.0, float("-inf")).to(sums.dtype), tl.PropagateNan.ALL)
    tl.store((y + offsets)[:, None] + column[None, :], sums.to(y.dtype.element_ty), mask)


@cuda_kernel
def _implicit_gemm(
    x: tl.tensor,
    weight: tl.tensor,
    table: tl.pi32_t,
    schedule: tl.pi32_t,
    bias: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    eps: tl.float64,
    relu: tl.int32,
    mirror: tl.int32,
    form: tl.int32,
    rows: tl.int32,
    taps: tl.int32,
    c_in: tl.int32,
    c_out: tl.int32,
    groups: tl.int32,
    tap_stride: tl.int64,
    pitch: tl.int32,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    WORDS: tl.constexpr,
    BY_INPUT: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    # y[i] = Σ over taps t of x[table[t, i]] @ weight[t]; each group maps `c_in` channels to `c_out`.
    # A program owns M places of the schedule and N channels, and visits only the taps that its strips use.
    # The schedule's `form` is 2, or 1 if it is lean. With 0 there is none, and every tap is visited.
    # A tap's weights lie in rows `pitch` apart: one per input channel if BY_INPUT, else one per output channel.
    c_in, c_out = aligned(c_in, ALIGN), aligned(c_out, ALIGN)
    tap_stride, pitch = aligned(tap_stride, ALIGN), aligned(pitch, ALIGN)
    panels, places = tl.cdiv(c_out, N), rows.to(tl.int64)
    tile, panel = tl.program_id(0) // (groups * panels), tl.program_id(0) % (groups * panels)
    group, n = panel // panels, panel % panels * N + tl.arange(0, N)
    place, k, column = tile * M + tl.arange(0, M), tl.arange(0, K), group * c_out + wrapped(n, c_out, ALIGN)
    real, place = place < rows, tl.minimum(place, rows - 1)
    i = tl.where(form != 0, tl.load(schedule + place, form != 0, 0), place)
    links = tl.where(form == 2, schedule + places + WORDS * strip_count(rows) + place, table + i)
    x += group * c_in
    block = k[:, None] * pitch + column[None, :] if BY_INPUT else k[:, None] + column[None, :] * pitch
    sums = tl.zeros((M, N), SUM)
    for word in range(WORDS):
        strips = schedule + places + word * strip_count(rows) + tile * M // STRIP
        left = tl.load(strips, form != 0, ~(-1 << taps % 32))
        for strip in tl.static_range(1, M // STRIP):
            left |= tl.load(strips + strip, form != 0, 0)
        first = 0
        for _ in range(bit_count(left) * tl.cdiv(c_in, K)):
            tap, start = 32 * word + lowest_bit(left), first * K
            j, tap = tl.load(links + tap * places), tl.where(mirror != 0, taps - 1 - tap, tap)
            inputs = (x + start + k)[None, :] + row_offsets(j, groups * c_in)
            weights = weight + (tap * tap_stride + (start * pitch if BY_INPUT else start)) + block
            if WHOLE_STEPS:
                a, b = tl.load(inputs, (j >= 0)[:, None], 0.0), tl.load(weights)
            else:
                within = start + k < c_in
                a = tl.load(inputs, (j >= 0)[:, None] & within[None, :], 0.0)
                b = tl.load(weights, within[:, None], 0.0)
            more = start + K < c_in
            first, left = tl.where(more, first + 1, 0), tl.where(more, left, left & (left - 1))
            sums = tl.dot(a, b, sums, input_precision=PRECISION, out_dtype=SUM)
    offsets, column = i.to(tl.int64) * (groups * c_out), group * c_out + n
    _epilogue(sums, offsets, real, column, n < c_out, bias, mean, variance, scale, shift, residual, y, eps, relu)


@cuda_kernel
def _depthwise(
    x: tl.tensor,
    weight: tl.tensor,
    table: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    eps: tl.float64,
    relu: tl.int32,
    rows: tl.int64,
    taps: tl.int32,
    channels: tl.int64,
    tap_stride: tl.int64,
    channel_stride: tl.int64,
    mirror: tl.int32,
    M: tl.constexpr,
    N: tl.constexpr,
    ALIGN: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    # y[i, c] = Σ over taps t of x[table[t, i], c] · weight[t, c]
    channels = aligned(channels, ALIGN)
    i, c = tl.program_id(0) * M + tl.arange(0, M), tl.program_id(1) * N + tl.arange(0, N)
    real, inside = i < rows, c < channels
    sums = tl.zeros((M, N), SUM)
    for tap in tl.range(taps, loop_unroll_factor=3):
        j = tl.load(table + tap * rows + i, real, -1)[:, None]
        w = tl.load(weight + tl.where(mirror != 0, taps - 1 - tap, tap) * tap_stride + c * channel_stride, inside, 0.0)
        values = tl.load(x + j * channels + c[None, :], (j >= 0) & inside[None, :], 0.0)
        sums += tl.where(j >= 0, values.to(SUM) * w.to(SUM)[None, :], 0.0)
    _epilogue(sums, i * channels, real, c, inside, bias, mean, variance, scale, shift, residual, y, eps, relu)
