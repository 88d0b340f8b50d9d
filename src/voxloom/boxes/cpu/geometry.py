"""Boxes as the CPU kernels read them. All arithmetic is float64."""

import numpy as np

from voxloom.runtime.jit import cpu_inline, cpu_kernel

X, Y, Z, HALF_X, HALF_Y, HALF_Z, COS, SIN = range(8)
"""The columns of a table of frames. X is NaN for a box that is not finite or has a negative size."""


def frames_of(boxes: np.ndarray, bev: bool = False) -> np.ndarray:
    """(N, 8) frames of (N, 7) boxes. With `bev`, all have z = 0 and height 1."""
    frames = np.empty((len(boxes), 8))
    _fill_frames(boxes.astype(np.float64, copy=False), bev, frames)
    return frames


def labels_of(batch: np.ndarray | None, count: int) -> np.ndarray:
    return np.zeros(count, np.int64) if batch is None else batch.astype(np.int64, copy=False)


@cpu_kernel
def _fill_frames(boxes: np.ndarray, bev: bool, frames: np.ndarray) -> None:
    for i in range(len(boxes)):
        x, y, length, width, yaw = boxes[i, 0], boxes[i, 1], boxes[i, 3], boxes[i, 4], boxes[i, 6]
        z, height = (0.0, 1.0) if bev else (boxes[i, 2], boxes[i, 5])
        sound = np.isfinite(x + y + z + length + width + height + yaw) and length >= 0 and width >= 0 and height >= 0
        frames[i, X], frames[i, Y], frames[i, Z] = x if sound else np.nan, y, z
        frames[i, HALF_X], frames[i, HALF_Y], frames[i, HALF_Z] = length / 2, width / 2, height / 2
        frames[i, COS], frames[i, SIN] = np.cos(yaw), np.sin(yaw)


@cpu_inline
def _in_frame(frames: np.ndarray, i: int, x: float, y: float) -> tuple[float, float]:
    dx, dy = x - frames[i, X], y - frames[i, Y]
    return dx * frames[i, COS] + dy * frames[i, SIN], dy * frames[i, COS] - dx * frames[i, SIN]


@cpu_inline
def holds(frames: np.ndarray, i: int, x: float, y: float, z: float, rounding: float) -> bool:
    """Whether a point lies in box i, or on it."""
    along, across = _in_frame(frames, i, x, y)
    slack = (frames[i, HALF_X] + frames[i, HALF_Y]) * rounding
    within = (abs(along) <= frames[i, HALF_X] + slack) & (abs(across) <= frames[i, HALF_Y] + slack)
    return within & (abs(z - frames[i, Z]) <= frames[i, HALF_Z] * (1 + rounding))


@cpu_inline
def _clamp(value: float, half: float) -> float:
    return min(max(value, -half), half)


@cpu_inline
def _edge_area(x: float, y: float, dx: float, dy: float, half_x: float, half_y: float) -> float:
    """∫ clamp(x) d clamp(y) along the edge from (x - dx, y - dy) to (x + dx, y + dy)."""
    y0, y1 = _clamp(y - dy, half_y), _clamp(y + dy, half_y)
    if y0 == y1:
        return 0.0
    x0, x1 = x + dx * _clamp((y0 - y) / dy, 1.0), x + dx * _clamp((y1 - y) / dy, 1.0)
    c0, c1 = _clamp(x0, half_x), _clamp(x1, half_x)
    inside = 0.0 if c0 == c1 else (c1 - c0) / (x1 - x0)
    return (y1 - y0) * (c0 + c1 + inside * (x0 + x1 - c0 - c1)) / 2


@cpu_inline
def overlap(a: np.ndarray, i: int, b: np.ndarray, j: int, iou: bool, rounding: float) -> float:
    """The volume that frames a[i] and b[j] share, or its ratio to their union."""
    ax, ay, az, bx, by, bz = a[i, HALF_X], a[i, HALF_Y], a[i, HALF_Z], b[j, HALF_X], b[j, HALF_Y], b[j, HALF_Z]
    x, y = _in_frame(a, i, b[j, X], b[j, Y])
    cos, sin = b[j, COS] * a[i, COS] + b[j, SIN] * a[i, SIN], b[j, SIN] * a[i, COS] - b[j, COS] * a[i, SIN]
    rise, c, s, nearly = abs(b[j, Z] - a[i, Z]), abs(cos), abs(sin), 1 - rounding
    if not (  # a face of either box separates them
        (rise < (az + bz) * nearly)
        & (abs(x) < (ax + c * bx + s * by) * nearly)
        & (abs(y) < (ay + s * bx + c * by) * nearly)
        & (abs(x * cos + y * sin) < (bx + c * ax + s * ay) * nearly)
        & (abs(y * cos - x * sin) < (by + s * ax + c * ay) * nearly)
    ):
        return 0.0
    ux, uy, vx, vy = bx * cos, bx * sin, -by * sin, by * cos
    area = _edge_area(x + ux, y + uy, vx, vy, ax, ay) + _edge_area(x - ux, y - uy, -vx, -vy, ax, ay)
    area += _edge_area(x + vx, y + vy, -ux, -uy, ax, ay) + _edge_area(x - vx, y - vy, ux, uy, ax, ay)
    volume_a, volume_b = 8 * ax * ay * az, 8 * bx * by * bz
    shared = min(area * min(az + bz - rise, 2 * min(az, bz)), min(volume_a, volume_b))
    value = shared / (volume_a + volume_b - shared) if iou else shared
    return value if value > 0 else 0.0
