"""What a point's neighbours say of it."""

import torch
import triton.language as tl

from voxloom.registration.cuda.formulas import dot, plus, row, tangent_slope
from voxloom.runtime.launch import cdiv, cuda_kernel

_BLOCK = 128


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
