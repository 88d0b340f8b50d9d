"""What a point's neighbours say of it."""

import torch
import triton
import triton.language as tl

from voxloom.registration.cuda.formulas import cross, dot, plus, row, tangent_slope
from voxloom.registration.features import ANGLE_BORDERS, BINS
from voxloom.runtime.launch import cdiv, cuda_kernel

_BLOCK = 128
_EDGES = tl.constexpr(32)


def color_gradients(
    points: torch.Tensor, normals: torch.Tensor, intensities: torch.Tensor, neighbors: torch.Tensor, *, ridge: float
) -> tuple[torch.Tensor]:
    rows, k = neighbors.shape
    colors = points.new_empty((rows, 4))
    _color_gradients(cdiv(rows, _BLOCK), points, normals, intensities, neighbors, colors, rows, k, ridge, BLOCK=_BLOCK)
    return (colors,)


@cuda_kernel
def _color_gradients(
    points: tl.tensor,
    normals: tl.tensor,
    intensities: tl.tensor,
    neighbors: tl.tensor,
    colors: tl.tensor,
    rows: tl.int32,
    k: tl.int32,
    ridge: tl.float64,
    BLOCK: tl.constexpr,
) -> None:
    # A lane fits one point's gradient to its neighbours (N, k), in float64, and writes its row of colors (N, 4).
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = i < rows
    q, n, intensity = row(points, i, live, 3), row(normals, i, live, 3), tl.load(intensities + i, live, 0.0)
    zero, count = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.int32)
    x, y, z, b = (zero, zero, zero), (zero, zero, zero), (zero, zero, zero), (zero, zero, zero)
    for column in range(k):
        j = tl.load(neighbors + i * k + column, live, -1)
        count += (j >= 0).to(tl.int32)
        j = tl.where(j >= 0, j, i)  # a point adds nothing to its own fit
        offset = plus(row(points, j, live, 3), -1.0, q)
        t = plus(offset, -dot(offset, n), n)
        x, y, z = plus(x, t[0], t), plus(y, t[1], t), plus(z, t[2], t)
        b = plus(b, tl.load(intensities + j, live, 0.0).to(tl.float64) - intensity.to(tl.float64), t)
    slope = tangent_slope(n, x, y, z, b, ridge)
    for axis in tl.static_range(3):
        tl.store(colors + i * 4 + axis, tl.where(count >= 4, slope[axis], 0.0), live)
    tl.store(colors + i * 4 + 3, intensity, live)


def spfh(
    points: torch.Tensor, normals: torch.Tensor, neighbors: torch.Tensor, splits: torch.Tensor
) -> tuple[torch.Tensor]:
    histograms = points.new_empty((points.shape[0], 33))
    _spfh(points.shape[0], points, normals, neighbors, splits, histograms, BORDERS=ANGLE_BORDERS, num_warps=1)
    return (histograms,)


@triton.jit
def _bin(cosine: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum((5.5 * (cosine + 1)).to(tl.int32), 0), 10)


@triton.jit
def _choose(flags: tl.tensor, a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return tl.where(flags, a[0], b[0]), tl.where(flags, a[1], b[1]), tl.where(flags, a[2], b[2])


@cuda_kernel
def _spfh(
    points: tl.tensor,
    normals: tl.tensor,
    neighbors: tl.tensor,
    splits: tl.tensor,
    histograms: tl.tensor,
    BORDERS: tl.constexpr,
) -> None:
    # A program owns a point's row of histograms (N, 33), and a lane takes a neighbour, in float64.
    # The Darboux frame (u, v, w) stands on whichever of the two normals is nearer to the line between the points.
    i, bins = tl.program_id(0).to(tl.int64), tl.arange(0, 64)
    start, stop, counts = tl.load(splits + i) + 1, tl.load(splits + i + 1), tl.zeros((64,), tl.int32)
    for first in range(start, stop, _EDGES):
        edge = first + tl.arange(0, _EDGES)
        live = edge < stop
        j, here = tl.load(neighbors + edge, live, 0), tl.zeros((_EDGES,), tl.int64) + i
        d = plus(row(points, j, live, 3), -1.0, row(points, here, live, 3))
        ours, theirs = row(normals, here, live, 3), row(normals, j, live, 3)
        swap = tl.abs(dot(ours, d)) < tl.abs(dot(theirs, d))
        d, u, n = _choose(swap, plus(d, -2.0, d), d), _choose(swap, theirs, ours), _choose(swap, ours, theirs)
        v = cross(d, u)
        framed = dot(v, v) > 0
        length, distance = tl.sqrt(tl.where(framed, dot(v, v), 1.0)), tl.sqrt(tl.where(framed, dot(d, d), 1.0))
        x, y = dot(u, n) * length, dot(cross(u, v), n)
        steps, hypotenuse = tl.zeros((_EDGES,), tl.int32), tl.sqrt(x * x + y * y)
        for border in tl.static_range(5):
            steps += (x < BORDERS[border] * hypotenuse).to(tl.int32)
        theta = tl.where(framed, tl.where(y < 0, 5 - steps, 5 + steps), 5)
        alpha, phi = _bin(dot(v, n) / length), tl.where(framed, _bin(dot(u, d) / distance), 5)
        hits = (theta[:, None] == bins[None, :]) | (alpha[:, None] + 11 == bins[None, :])
        counts += tl.sum(((hits | (phi[:, None] + 22 == bins[None, :])) & live[:, None]).to(tl.int32), 0)
    tl.store(histograms + i * 33 + bins, counts.to(tl.float64) * 100 / tl.maximum(stop - start, 1), bins < 33)


def shell_histograms(*arrays: torch.Tensor, radius: float) -> tuple[torch.Tensor]:
    histograms = arrays[0].new_empty((arrays[0].shape[0], 48), dtype=torch.float32)
    _shell_histograms(histograms.shape[0], *arrays, histograms, radius, BINS=BINS, num_warps=1)
    return (histograms,)


@triton.jit
def _narrow(a: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return (a[0] * factor).to(tl.float32), (a[1] * factor).to(tl.float32), (a[2] * factor).to(tl.float32)


@triton.jit
def _hat(x: tl.tensor) -> tl.tensor:
    return tl.maximum(1 - tl.abs(x), 0.0)


@cuda_kernel
def _shell_histograms(
    points: tl.tensor,
    normals: tl.tensor,
    others: tl.tensor,
    other_normals: tl.tensor,
    neighbors: tl.tensor,
    splits: tl.tensor,
    histograms: tl.tensor,
    radius: tl.float64,
    BINS: tl.constexpr,
) -> None:
    # A program owns a point's row of histograms (N, 48). Its tiles are neighbours by bins. Offsets are in radii.
    i, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, _EDGES)[:, None]
    start, stop = tl.load(splits + i), tl.load(splits + i + 1)
    p, n = row(points, i + 0 * lanes, lanes >= 0, 3), _narrow(row(normals, i + 0 * lanes, lanes >= 0, 3), 1.0)
    height = tl.zeros((_EDGES, 1), tl.float32)
    for first in range(start, stop, _EDGES):
        live = first + lanes < stop
        d = _narrow(plus(row(others, tl.load(neighbors + first + lanes, live, 0), live, 3), -1.0, p), 1 / radius)
        height += tl.where(live, dot(d, n) * (1 - dot(d, d)), 0.0)
    n = _narrow(n, tl.where(tl.sum(height) < 0, -1.0, 1.0))

    bins = tl.arange(0, 16)[None, :]
    second, third = bins >= BINS[0], bins >= BINS[0] + BINS[1]
    counts = tl.where(third, BINS[2], tl.where(second, BINS[1], BINS[0])).to(tl.float32)
    places = (bins - tl.where(third, BINS[0] + BINS[1], tl.where(second, BINS[0], 0))).to(tl.float32)
    inner = tl.zeros((_EDGES, 16), tl.float32)
    middle, outer, total = inner, inner, tl.zeros((_EDGES, 1), tl.float32)
    for first in range(start, stop, _EDGES):
        live = first + lanes < stop
        j = tl.load(neighbors + first + lanes, live, 0)
        d = _narrow(_choose(live, plus(row(others, j, live, 3), -1.0, p), plus(p, -1.0, p)), 1 / radius)
        m = _narrow(row(other_normals, j, live, 3), 1.0)
        length, cosine = tl.sqrt(tl.maximum(dot(d, d), 1e-12)), dot(n, m)
        angle = tl.where(second, tl.abs(dot(d, m)) / length, (dot(d, n) / length + 0.6) * 0.625)
        angle = tl.where(third, tl.sqrt(tl.maximum(1 - cosine * cosine, 1e-12)), angle)
        weight = tl.where(live, tl.maximum(tl.minimum(4 - 4 * length, 1.0), 0.0), 0.0)
        shares = _hat(tl.minimum(tl.maximum(angle * counts - 0.5, 0.0), counts - 1) - places) * weight
        depth = tl.minimum(tl.maximum((length - 0.25) / 0.3, 0.0), 2.0)
        inner += shares * _hat(depth)
        middle += shares * _hat(depth - 1)
        outer += shares * _hat(depth - 2)
        total += 3 * weight
    at, whole = histograms + i * 48 + tl.arange(0, 16), tl.sum(total) + 1e-6
    tl.store(at, tl.sqrt(tl.sum(inner, 0) / whole))
    tl.store(at + 16, tl.sqrt(tl.sum(middle, 0) / whole))
    tl.store(at + 32, tl.sqrt(tl.sum(outer, 0) / whole))
