"""Which motions a registration may make: all but the locked axes, and the directions found to be weak."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from voxloom.frameworks.checks import check_choice
from voxloom.registration import rigid
from voxloom.registration.updates import units

AXES = ("roll", "pitch", "yaw", "x", "y", "z")


def as_locks(caller: str, lock: Any) -> tuple[int, ...]:
    """The positions in a twist of the named axes."""
    names = [lock] if isinstance(lock, str) or not hasattr(lock, "__iter__") else list(lock)
    for name in names:
        check_choice(caller, "an axis in lock", name, AXES)
    return tuple(sorted({AXES.index(name) for name in names}))


@dataclass(frozen=True)
class Freedom:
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

    def _angles(self, pose: np.ndarray) -> np.ndarray:
        return rigid.to_euler(pose[:3, :3] @ self.init[:3, :3].T)
