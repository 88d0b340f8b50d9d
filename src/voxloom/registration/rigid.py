"""Rigid motions on the host, in float64.

A twist is six numbers, a rotation vector and then a translation, and turns about a pivot.
"""

import math
from typing import Any

import numpy as np

from voxloom.frameworks.lookup import find_framework
from voxloom.registration.costs import dot


def host_array(caller: str, name: str, value: Any, wanted: str) -> np.ndarray:
    """Nested lists or an array of any framework, as a new float64 array; `wanted` says in words what it should be."""
    framework = find_framework(value)
    try:
        return np.asarray(value if framework is None else framework.to_numpy(value)).astype(float, casting="same_kind")
    except (TypeError, ValueError):
        raise TypeError(f"{caller}: {name} is {value!r}. Pass {wanted}.") from None


def as_pose(caller: str, name: str, value: Any, anchor: np.ndarray) -> np.ndarray:
    """Return a 4 x 4 argument as an exactly rigid matrix that sends the point `anchor` to the same place."""
    if value is None:
        return np.eye(4)
    pose = host_array(caller, name, value, "a 4 x 4 matrix of real numbers")
    if pose.shape != (4, 4):
        raise ValueError(f"{caller}: {name} has shape {pose.shape}. Pass a 4 x 4 matrix.")
    if not np.isfinite(pose).all():
        raise ValueError(f"{caller}: {name} holds NaN or inf. Pass a rigid transform.")
    if np.abs(pose[3] - (0, 0, 0, 1)).max() > 1e-9:
        raise ValueError(
            f"{caller}: the last row of {name} is {pose[3].tolist()}, not [0, 0, 0, 1]. "
            "If it holds the translation, transpose the matrix."
        )
    left, stretch, right = np.linalg.svd(pose[:3, :3])
    error = np.abs(stretch - 1).max()
    if error > 1e-3:
        raise ValueError(
            f"{caller}: {name} scales or shears by {error:.2g}, and the limit is 0.001. "
            "Pass a rigid transform, and apply any scale to the points."
        )
    if np.linalg.det(pose[:3, :3]) < 0:
        raise ValueError(f"{caller}: {name} mirrors space (its determinant is negative). Pass a rigid transform.")
    if error > 1e-14:
        pose = placed(left @ right, anchor, moved(pose, anchor))
    pose[3] = 0, 0, 0, 1
    return pose


def moved(pose: np.ndarray, point: np.ndarray) -> np.ndarray:
    position = point.tolist()
    return np.array([dot(row, position) + row[3] for row in pose.tolist()[:3]])


def moved_rows(poses: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The points (N, 3) as each of the poses (..., 4, 4) moves them."""
    return points @ poses[..., :3, :3].swapaxes(-1, -2) + poses[..., None, :3, 3]


def angle_between(a: np.ndarray, b: np.ndarray) -> float:
    """Of the rotation that takes one pose to the other, in radians."""
    return math.acos(min(max(((a[:3, :3] * b[:3, :3]).sum() - 1) / 2, -1), 1))


def placed(rotation: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """The pose with this rotation that sends the point `start` to `end`."""
    rows, origin = rotation.tolist(), start.tolist()
    return np.array([*([*row, to - dot(row, origin)] for row, to in zip(rows, end.tolist())), [0.0, 0.0, 0.0, 1.0]])


def fit(source: np.ndarray, target: np.ndarray, weights: np.ndarray | None = None, scaling: bool = False) -> np.ndarray:
    """The least-squares poses (..., 4, 4) between matched points (..., K, 3), given weights (..., K). None mirrors.

    This is Kabsch's method, or with `scaling`, Umeyama's.
    """
    shares = np.ones(source.shape[:-1]) if weights is None else weights
    shares = (shares / shares.sum(-1, keepdims=True))[..., None, :]
    ours, theirs = source - source[..., :1, :], target - target[..., :1, :]  # for precision at map coordinates
    start, end = shares @ ours, shares @ theirs
    products = (theirs[..., None] * ours[..., None, :]).reshape(*ours.shape[:-1], 9)
    covariance = (shares @ products).reshape(*shares.shape[:-2], 3, 3) - end.swapaxes(-1, -2) * start
    left, _, right = np.linalg.svd(covariance)
    left[..., 2] *= np.sign(np.linalg.det(left @ right))[..., None]
    linear = left @ right
    if scaling:
        variance = shares @ np.square(ours - start).sum(-1, keepdims=True)
        linear *= (linear * covariance).sum((-2, -1), keepdims=True) / variance.clip(1e-300)
    poses = np.zeros((*linear.shape[:-2], 4, 4))
    poses[..., :3, :3], poses[..., 3, 3] = linear, 1
    poses[..., :3, 3] = (end + target[..., :1, :] - moved_rows(poses, start + source[..., :1, :]))[..., 0, :]
    return poses


def skew(v: np.ndarray) -> np.ndarray:
    """The matrix of the cross product with v."""
    x, y, z = v.tolist()
    return np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])


def shift_pivot(offset: np.ndarray) -> np.ndarray:
    """The 6 x 6 matrix that restates a twist about a pivot which lies `offset` from the present one."""
    matrix = np.eye(6)
    matrix[3:, :3] = skew(-offset)
    return matrix


def from_rotation_vector(vector: np.ndarray) -> np.ndarray:
    x, y, z = vector.tolist()
    half = math.hypot(x, y, z) / 2
    w, factor = math.cos(half), math.sin(half) / (2 * half) if half else 0.5
    x, y, z = x * factor, y * factor, z * factor
    return np.array(
        [
            [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
            [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
            [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
        ]
    )


def to_rotation_vector(rotation: np.ndarray) -> np.ndarray:
    """The inverse of `from_rotation_vector`, for turns of less than 180°."""
    sines = (rotation - rotation.T)[(2, 0, 1), (1, 2, 0)] / 2
    sine = math.hypot(*sines)
    return sines * (math.atan2(sine, (rotation.trace() - 1) / 2) / sine if sine else 1.0)


def from_euler(angles: np.ndarray) -> np.ndarray:
    """Rz(yaw) Ry(pitch) Rx(roll), given (roll, pitch, yaw)."""
    roll, pitch, yaw = map(from_rotation_vector, np.diag(angles))
    return yaw @ pitch @ roll


def to_euler(rotation: np.ndarray) -> np.ndarray:
    pitch = math.atan2(-rotation[2, 0], math.hypot(rotation[0, 0], rotation[1, 0]))
    return np.array([math.atan2(rotation[2, 1], rotation[2, 2]), pitch, math.atan2(rotation[1, 0], rotation[0, 0])])
