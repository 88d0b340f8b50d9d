"""Fits a plane to each point's neighbours, a block of the tree's slots at a time."""

import numpy as np

from voxloom.neighbors.cpu.nearest import search_range
from voxloom.neighbors.cpu.queries import NO_ORDER, Search
from voxloom.neighbors.normals import RIDGE, SQUARINGS
from voxloom.neighbors.tree import LEAF, SLOT_VALUES
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import parallel

_BLOCK_PAIRS = 2**15
Symmetric = tuple[float, float, float, float, float, float]
"""xx, yy, zz, xy, xz and yz."""


def fit_normals(
    points: np.ndarray,
    viewpoints: np.ndarray | None,
    leaves: np.ndarray,
    boxes: np.ndarray,
    clouds: np.ndarray,
    *,
    k: int,
    limit: float,
) -> tuple[np.ndarray]:
    normals, k = np.empty_like(points), max(min(k, len(points)), 1)
    rows = leaves.view(f"i{leaves.itemsize}").reshape(-1, SLOT_VALUES, LEAF)[:, 3].ravel()
    clouds = clouds.astype(np.int64, copy=False)
    limits = np.array([min(limit, float(np.finfo(points.dtype).max))], points.dtype)
    eyes = np.empty((0, 3)) if viewpoints is None else viewpoints.astype(np.float64, copy=False)
    block = 1 + _BLOCK_PAIRS // k

    def fit(start: int, stop: int) -> None:
        distances, indices = np.empty(block * k, points.dtype), np.empty(block * k, np.int64)
        for first in range(start, stop, block):
            slots = slice(first, min(first + block, stop))
            search = Search(leaves, boxes, clouds, points.take(rows[slots], 0), clouds[slots], NO_ORDER)
            search_range(0, len(search.queries), search, distances, indices, k, limits)
            _fit(points, eyes, rows[slots], indices, k, normals)

    parallel(fit, len(points), grain=1 + 4096 // k)
    return (normals,)


@cpu_inline
def _flattest_direction(covariance: Symmetric) -> tuple[float, float, float]:
    xx, yy, zz, xy, xz, yz = covariance
    scale = 1 / (xx + yy + zz)
    scale = scale if 0 < scale < np.inf else 0.0
    xx, yy, zz = xx * scale + RIDGE, yy * scale + RIDGE, zz * scale + RIDGE
    xy, xz, yz = xy * scale, xz * scale, yz * scale
    xx, yy, zz, xy, xz, yz = (
        *(yy * zz - yz * yz, xx * zz - xz * xz, xx * yy - xy * xy),
        *(xz * yz - xy * zz, xy * yz - xz * yy, xy * xz - xx * yz),
    )
    for _ in range(SQUARINGS):
        scale = 1 / (xx + yy + zz) ** 2
        xx, yy, zz, xy, xz, yz = (
            (xx * xx + xy * xy + xz * xz) * scale,
            (xy * xy + yy * yy + yz * yz) * scale,
            (xz * xz + yz * yz + zz * zz) * scale,
            (xx * xy + xy * yy + xz * yz) * scale,
            (xx * xz + xy * yz + xz * zz) * scale,
            (xy * xz + yy * yz + yz * zz) * scale,
        )
        if xx + yy + zz > 1 - 1e-7:  # the rank was one already
            break
    x, y, z = (xx, xy, xz) if xx > yy and xx > zz else (xy, yy, yz) if yy > zz else (xz, yz, zz)
    scale = 1 / np.sqrt(x * x + y * y + z * z)
    return (x * scale, y * scale, z * scale) if scale < np.inf else (0.0, 0.0, 1.0)


@cpu_kernel
def _fit(
    points: np.ndarray, eyes: np.ndarray, rows: np.ndarray, indices: np.ndarray, k: int, normals: np.ndarray
) -> None:
    for i in range(len(rows)):
        row = np.uintp(rows[i])
        px, py, pz = np.float64(points[row, 0]), np.float64(points[row, 1]), np.float64(points[row, 2])
        count = sx = sy = sz = xx = yy = zz = xy = xz = yz = 0.0
        for at in range(i * k, (i + 1) * k):
            if indices[np.uintp(at)] < 0:
                break
            j = np.uintp(indices[np.uintp(at)])
            x, y, z = points[j, 0] - px, points[j, 1] - py, points[j, 2] - pz
            count, sx, sy, sz = count + 1, sx + x, sy + y, sz + z
            xx, yy, zz, xy, xz, yz = xx + x * x, yy + y * y, zz + z * z, xy + x * y, xz + x * z, yz + y * z
        x, y, z = sx / count, sy / count, sz / count
        x, y, z = _flattest_direction((xx - x * sx, yy - y * sy, zz - z * sz, xy - x * sy, xz - x * sz, yz - y * sz))
        sign = 1.0 if count else np.nan
        if len(eyes):
            eye = rows[i] if len(eyes) > 1 else 0
            if x * (eyes[eye, 0] - px) + y * (eyes[eye, 1] - py) + z * (eyes[eye, 2] - pz) < 0:
                sign = -sign
        normals[row, 0], normals[row, 1], normals[row, 2] = sign * x, sign * y, sign * z
