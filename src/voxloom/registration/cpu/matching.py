"""Matching each moved source point to its nearest target point."""

import numpy as np

from voxloom.neighbors.cpu.walk import nearest_one
from voxloom.registration.cpu.formulas import dot, plus, rotated, row, unpack_pose
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel

_NO_GUESSES = np.empty(0, np.int32)


def match_points(
    source: np.ndarray,
    target: np.ndarray,
    leaves: np.ndarray,
    boxes: np.ndarray,
    guesses: np.ndarray | None,
    *,
    pose: tuple[float, ...],
    limit: float,
) -> tuple[np.ndarray]:
    matches = np.empty(len(source), np.int32)
    guesses = _NO_GUESSES if guesses is None else guesses
    parallel(_match_points, len(source), source, target, leaves, boxes, guesses, pose, limit, matches, grain=1024)
    return (matches,)


@cpu_kernel
def _match_points(
    start: int,
    stop: int,
    source: np.ndarray,
    target: np.ndarray,
    leaves: np.ndarray,
    boxes: np.ndarray,
    guesses: np.ndarray,
    pose: tuple[float, ...],
    limit: float,
    matches: np.ndarray,
) -> None:
    real, (rotation, translation) = target.dtype.type, unpack_pose(pose)
    for i in range(start, stop):
        p = plus(translation, 1.0, rotated(rotation, row(source, i)))
        x, y, z, bound = real(p[0]), real(p[1]), real(p[2]), limit
        if len(guesses) and guesses[i] >= 0:
            d = plus(row(target, np.intp(guesses[i])), -1.0, (np.float64(x), np.float64(y), np.float64(z)))
            bound = min(bound, dot(d, d) * 1.00001)  # the margin covers the search's own rounding
        matches[i] = nearest_one(leaves, boxes, x, y, z, bound, np.int64(-1))[1]
