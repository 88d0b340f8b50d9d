"""From the normal equations to a step: a twist about the system's pivot."""

import math

import numpy as np

from voxloom.registration import costs, rigid
from voxloom.registration.system import System

_DAMPING = 1e-12 * np.eye(6)


def units(radius: float) -> np.ndarray:
    """The twist components that each move a cloud of this radius by about one unit of length."""
    return np.array([1 / radius] * 3 + [1.0] * 3)


def gauss_newton(system: System, basis: np.ndarray) -> np.ndarray:
    """The best twist among combinations of the columns of `basis`; of equally good ones, the shortest."""
    matrix = basis.T.dot(system.matrix).dot(basis)
    size, free = sum(matrix.diagonal().tolist()), len(matrix)
    if not size > 0:
        return np.zeros(6)
    return basis.dot(np.linalg.solve(-size * _DAMPING[:free, :free] - matrix, system.gradient.dot(basis)))


def best_rotation(system: System, scaling: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The point-to-point step in closed form (Kabsch, or with `scaling` Umeyama): a matrix, and the pivot's shift."""
    matrix = system.matrix
    total = matrix[3, 3]
    mean, shift = matrix[(2, 0, 1), (4, 5, 3)] / total, system.gradient[3:] / total
    spread = np.eye(3) * matrix[:3, :3].trace() / 2 - matrix[:3, :3]  # Σ w a aᵀ
    covariance = spread - system.moments - total * np.outer(mean - shift, mean)
    left, _, right = np.linalg.svd(covariance)
    left[:, 2] *= np.sign(np.linalg.det(left @ right))
    rotation = left @ right
    if scaling and (variance := spread.trace() - total * mean @ mean) > 1e-12 * spread.trace():
        rotation *= (rotation * covariance).sum() / variance
    return rotation, mean - shift - rotation @ mean


def symmetric_rotation(system: System, twist: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rusinkiewicz's step from the Gauss-Newton twist: each cloud turns half way, about its matched mean."""
    mean, shift = system.moments[:2] / system.count
    slide = twist[3:] + rigid.skew(twist[:3]) @ (mean - shift / 2) + shift
    tangent = math.hypot(*twist[:3]) / 2
    angle = math.atan(tangent)
    half = rigid.from_rotation_vector(twist[:3] * (angle / tangent / 2 if tangent else 0))
    rotation = half @ half
    return rotation, mean - shift + math.cos(angle) * (half @ slide) - rotation @ mean


def free_step(method: int, system: System, basis: np.ndarray) -> np.ndarray:
    """The method's own step, where no direction is held."""
    if method == costs.POINT_TO_POINT:
        rotation, shift = best_rotation(system)
    elif method == costs.SYMMETRIC:
        rotation, shift = symmetric_rotation(system, gauss_newton(system, basis))
    else:
        return gauss_newton(system, basis)
    return np.concatenate([rigid.to_rotation_vector(rotation), shift])


def euler_step(method: int, system: System, twist: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """The method's own step as Euler angles about `origin` and a translation, given the Gauss-Newton twist."""
    offset = origin - system.pivot
    if method in (costs.POINT_TO_POINT, costs.SYMMETRIC) and system.weighty:
        rotation, shift = symmetric_rotation(system, twist) if method == costs.SYMMETRIC else best_rotation(system)
        return np.concatenate([rigid.to_euler(rotation), shift + rotation @ offset - offset])
    return rigid.shift_pivot(offset) @ twist
