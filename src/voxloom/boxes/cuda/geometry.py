"""Boxes as the CUDA kernels read them, in the boxes' own type.

A *frame* is (x, y, z, half_x, half_y, half_z, cos, sin). Its x is NaN for a box that is absent, is not finite or has a
negative size. The compiler may fuse no multiply-adds: they would leave equal boxes at a slight angle to each other.
"""

import triton
import triton.language as tl

from voxloom.boxes import arguments

SINGLE, DOUBLE = tl.constexpr(arguments.ROUNDING[4]), tl.constexpr(arguments.ROUNDING[8])
WORD = tl.constexpr(32)


@triton.jit
def load_frame(boxes: tl.tensor, row: tl.tensor, present: tl.tensor, BEV: tl.constexpr) -> tl.tuple:
    at = boxes + row.to(tl.int64) * 7
    x, y, yaw = tl.load(at, present, 0), tl.load(at + 1, present, 0), tl.load(at + 6, present, 0)
    half_x, half_y = tl.load(at + 3, present, 0) * 0.5, tl.load(at + 4, present, 0) * 0.5
    if BEV:
        z, half_z = tl.zeros_like(x), tl.zeros_like(x) + 0.5
    else:
        z, half_z = tl.load(at + 2, present, 0), tl.load(at + 5, present, 0) * 0.5
    finite = tl.abs(x + y + z + half_x + half_y + half_z + yaw) < float("inf")
    sound = present & finite & (half_x >= 0) & (half_y >= 0) & (half_z >= 0)
    return tl.where(sound, x, float("nan")), y, z, half_x, half_y, half_z, tl.cos(yaw), tl.sin(yaw)


@triton.jit
def _rounding(value: tl.tensor) -> tl.tensor:
    return tl.full((), DOUBLE if value.dtype == tl.float64 else SINGLE, value.dtype)


@triton.jit
def _in_frame(frame: tl.tuple, x: tl.tensor, y: tl.tensor) -> tl.tuple:
    dx, dy = x - frame[0], y - frame[1]
    return tl.fma(dx, frame[6], dy * frame[7]), tl.fma(dy, frame[6], dx * -frame[7])


@triton.jit
def holds(frame: tl.tuple, x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    """Whether a point lies in a box, or on it."""
    along, across = _in_frame(frame, x, y)
    slack = (frame[3] + frame[4]) * _rounding(x)
    within = (tl.abs(along) <= frame[3] + slack) & (tl.abs(across) <= frame[4] + slack)
    return within & (tl.abs(z - frame[2]) <= frame[5] * (1 + _rounding(x)))


@triton.jit
def near_bits(frame: tl.tuple, boxes: tl.tensor, rows: tl.tensor, present: tl.tensor) -> tl.tensor:
    """A word for each frame, whose bit k says that the circle around it meets that around the box in rows[k].

    `rows` and `present` are (WORD, 1). Few pairs pass, and this takes no sine and a twentieth of the work of `overlap`.
    """
    at = boxes + rows.to(tl.int64) * 7
    dx, dy = tl.load(at, present, float("nan")) - frame[0][None, :], tl.load(at + 1, present, 0) - frame[1][None, :]
    length, width = tl.load(at + 3, present, 0), tl.load(at + 4, present, 0)
    radius = tl.sqrt(frame[3] * frame[3] + frame[4] * frame[4]) * 1.001
    reach = tl.sqrt(length * length + width * width) * 0.5005 + radius[None, :]
    return tl.sum((dx * dx + dy * dy <= reach * reach).to(tl.int32) << tl.arange(0, WORD)[:, None], 0)


@triton.jit
def any_bits(words: tl.tensor) -> tl.tensor:
    return tl.max((words != 0).to(tl.int32)) > 0


@triton.jit
def _clamp(value: tl.tensor, half: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, -half), half)


@triton.jit
def _edge_area(x: tl.tensor, y: tl.tensor, dx: tl.tensor, dy: tl.tensor, a: tl.tuple) -> tl.tensor:
    """∫ clamp(x) d clamp(y) along the edge from (x - dx, y - dy) to (x + dx, y + dy), clamped into a."""
    y0, y1, slope = _clamp(y - dy, a[4]), _clamp(y + dy, a[4]), dx / tl.where(dy == 0, 1, dy)
    x0, x1 = x + _clamp((y0 - y) * slope, tl.abs(dx)), x + _clamp((y1 - y) * slope, tl.abs(dx))
    c0, c1 = _clamp(x0, a[3]), _clamp(x1, a[3])
    inside = (c1 - c0) / tl.where(c0 == c1, 1, x1 - x0)
    return tl.where(y0 == y1, 0, (y1 - y0) * (c0 + c1 + inside * (x0 + x1 - c0 - c1)) * 0.5)


@triton.jit
def overlap(a: tl.tuple, b: tl.tuple, IOU: tl.constexpr) -> tl.tensor:
    """The volume that two boxes share, or its ratio to their union."""
    x, y = _in_frame(a, b[0], b[1])
    cos, sin = b[6] * a[6] + b[7] * a[7], b[7] * a[6] - b[6] * a[7]
    rise, c, s, nearly = tl.abs(b[2] - a[2]), tl.abs(cos), tl.abs(sin), 1 - _rounding(x)
    meet = (  # no face of either box separates them
        (rise < (a[5] + b[5]) * nearly)
        & (tl.abs(x) < (a[3] + c * b[3] + s * b[4]) * nearly)
        & (tl.abs(y) < (a[4] + s * b[3] + c * b[4]) * nearly)
        & (tl.abs(x * cos + y * sin) < (b[3] + c * a[3] + s * a[4]) * nearly)
        & (tl.abs(y * cos - x * sin) < (b[4] + s * a[3] + c * a[4]) * nearly)
    )
    ux, uy, vx, vy = b[3] * cos, b[3] * sin, -b[4] * sin, b[4] * cos
    area = _edge_area(x + ux, y + uy, vx, vy, a) + _edge_area(x - ux, y - uy, -vx, -vy, a)
    area += _edge_area(x + vx, y + vy, -ux, -uy, a) + _edge_area(x - vx, y - vy, ux, uy, a)
    height = tl.minimum(a[5] + b[5] - rise, 2 * tl.minimum(a[5], b[5]))
    volume_a, volume_b = 8 * a[3] * a[4] * a[5], 8 * b[3] * b[4] * b[5]
    value = tl.minimum(area * height, tl.minimum(volume_a, volume_b))
    if IOU:  # a plain float32 quotient is approximate, and could cross a threshold that it equals
        union = volume_a + volume_b - value
        value = tl.div_rn(value, union) if value.dtype == tl.float32 else value / union
    return tl.where(meet & (value > 0), value, 0)
