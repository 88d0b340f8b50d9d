"""Finds each moved source point's nearest target point."""

import numpy as np

from voxloom.registration.surface import Surface
from voxloom.runtime.dispatch import Buffer, Kernel

# match_points(source_leaves, target_leaves, target_boxes, notes, *, rows, pose, limit) -> (int32 (rows,), notes)
# The lowest of the target's rows that are nearest to each moved source point, or -1 if the squared distance exceeds
# `limit`. `notes` is None, or what the last call on these clouds returned: scratch memory, perhaps empty, that a kernel
# may overwrite. It speeds up a search, and never changes its result.
_match_points = Kernel("match_points", "voxloom.registration.{}.matching")

_LARGEST = {4: float(np.finfo(np.float32).max), 8: float(np.finfo(np.float64).max)}


class Matcher:
    """Matches two surfaces at one pose after another. Threads cannot share it."""

    def __init__(self, source: Surface, target: Surface) -> None:
        self._source, self._target, self._notes = source, target, None

    def __call__(self, pose: np.ndarray, limit: float) -> Buffer:
        """Each source point's target row, or -1 past the squared distance `limit`."""
        source, (leaves, boxes, _) = self._source, self._target.tree
        options = {"pose": tuple(pose[:3].ravel().tolist()), "limit": min(limit, _LARGEST[leaves.itemsize])}
        matches, self._notes = _match_points(source.tree[0], leaves, boxes, self._notes, rows=len(source), **options)
        return matches
