"""From the normal equations to a step, a twist about the system's pivot, within the motions that are allowed."""

import math
from dataclasses import dataclass
from operator import mul

import numpy as np

from voxloom.registration import costs, rigid
from voxloom.registration.system import System

_DAMPING = 1e-12 * np.eye(6)
_PATIENCE = 12  # steps, after which even a slight reversal is taken for part of a cycle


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
    if method in (costs.POINT_TO_POINT, costs.SYMMETRIC) and system.has_weight:
        rotation, shift = symmetric_rotation(system, twist) if method == costs.SYMMETRIC else best_rotation(system)
        return np.concatenate([rigid.to_euler(rotation), shift + rotation @ offset - offset])
    return rigid.shift_pivot(offset) @ twist


class BarzilaiBorwein:
    """Sets the length of each step from how the one before changed the proposal (Barzilai and Borwein).

    That hurries steps that creep one way. Matches that flip back and forth would keep the pose doing so
    for ever, so each reversal also lowers the largest gain allowed.
    """

    def __init__(self) -> None:
        self._previous, self._gain, self._ceiling, self._steps = [0.0] * 6, 1.0, 3.0, 0

    def step(self, proposal: list[float], max_distance: float) -> list[float]:
        before, along = (sum(map(mul, self._previous, other)) for other in (self._previous, proposal))
        self._steps += 1
        if along < (-0.5 * before if self._steps <= _PATIENCE else 0):
            self._ceiling /= 2
        if before:
            gain = self._gain * before / (before - along) if along < before else 1.5 * self._gain
            self._gain = min(gain, self._ceiling)
        length = self._gain * math.hypot(*proposal)
        if length > max_distance:  # no match says anything of what lies beyond
            self._gain *= max_distance / length
        self._previous = proposal
        return [self._gain * part for part in proposal]


@dataclass(frozen=True)
class Constraints:
    """Twists turn about the place that the pose gives to `center`, the source's centre.

    Attributes:
        init: The starting pose. A locked translation keeps its value there, and a locked angle stays 0
            in the rotation Rz(yaw) Ry(pitch) Rx(roll) that is applied after it.
        held: (n, 6), or None: every step has a zero dot product with each of these rows.
    """

    init: np.ndarray
    center: np.ndarray
    radius: float
    locks: tuple[int, ...] = ()
    held: np.ndarray | None = None

    @property
    def complete(self) -> bool:
        return not self.locks and self.held is None

    def is_within(self, pose: np.ndarray, degrees: float, radii: float) -> bool:
        """Whether a pose has turned, and moved the centre, by less than this from `init`."""
        shift = math.dist(rigid.moved(pose, self.center), rigid.moved(self.init, self.center))
        return shift < radii * self.radius and rigid.angle_between(pose, self.init) < math.radians(degrees)

    def basis(self, pose: np.ndarray) -> np.ndarray:
        """(6, n): twists that span the allowed steps, each moving the cloud by about a unit of length."""
        scale = units(self.radius)
        if self.complete:
            return np.diag(scale)
        # The rates of the three angles and the three translations, as functions of the twist.
        _, pitch, yaw = self._angles(pose)
        rates = rigid.shift_pivot(-pose[:3, :3] @ self.center)
        axes = np.column_stack([rigid.from_euler(np.array([0, pitch, yaw]))[:, :2], (0, 0, 1)])
        rates[:3, :3] = np.linalg.pinv(axes)
        rows = np.concatenate([rates[list(self.locks)], np.zeros((0, 6)) if self.held is None else self.held]) * scale
        _, sizes, directions = np.linalg.svd(rows / np.linalg.norm(rows, axis=1, keepdims=True))
        return (directions[np.count_nonzero(sizes > 1e-12) :] * scale).T

    def advance(self, pose: np.ndarray, pivot: np.ndarray, twist: np.ndarray) -> np.ndarray:
        """Apply a step, and undo what its curvature adds along the locked axes."""
        rotation = rigid.from_rotation_vector(twist[:3]).dot(pose[:3, :3])
        if turns := [axis for axis in self.locks if axis < 3]:
            angles = self._angles(rotation)
            angles[turns] = 0
            rotation = rigid.from_euler(angles) @ self.init[:3, :3]
        pose = rigid.placed(rotation, self.center, pivot + twist[3:])
        if shifts := [axis - 3 for axis in self.locks if axis >= 3]:
            pose[shifts, 3] = self.init[shifts, 3]
        return pose

    def nearest_allowed(self, pose: np.ndarray) -> np.ndarray:
        return self.advance(pose, rigid.moved(pose, self.center), np.zeros(6))

    def _angles(self, pose: np.ndarray) -> np.ndarray:
        return rigid.to_euler(pose[:3, :3] @ self.init[:3, :3].T)
