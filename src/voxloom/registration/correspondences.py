"""Pairs of points: found by nearest neighbours, and sampled for the host to judge."""

from dataclasses import dataclass, field

import numpy as np

from voxloom.registration.surface import Surface, to_host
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


@dataclass
class Level:
    """Two surfaces, and the lengths that go with them.

    Attributes:
        size: The voxel size, or about the spacing of the points where they are all kept.
        max_distance: The longest match.
        first_distance: The longest match to begin with, which shrinks to `max_distance` as the clouds close in.
        last: Whether smaller voxels would show no more.
        least_scale: An automatic robust scale narrows no further.
    """

    source: Surface
    target: Surface
    size: float
    max_distance: float
    first_distance: float
    last: bool = False
    least_scale: float = 0.0
    match: Matcher = field(init=False)

    def __post_init__(self) -> None:
        self.match = Matcher(self.source, self.target)

    def sample(self, pose: np.ndarray, colored: bool = False) -> "Sample":
        matches = self.match(pose, self.max_distance**2)
        return Sample(self, matches, int((matches >= 0).sum()), pose, colored)


# sample_pairs(matches, source, target, source_normals, target_normals, source_colors, target_colors, *, stride)
#     -> float64 (13, ceil(N / stride)), or 21 rows unless the colors are None
# A column for every stride-th source row: its match, and then the pair's row of each array. Without a match, the
# target's rows hold anything.
_sample_pairs = Kernel("sample_pairs", "voxloom.registration.{}.sums")


class Sample:
    """About `size` of the `count` pairs that a level has at a pose, in the target's frame. Vectors are (3, n).

    Attributes:
        stride: The sample takes every so-many-th source row.
        points: The moved source points.
        partners: Their target points.
        normals: The source's and the target's, turned to the same side.
        cosines: (n,): of the angle between the two.
        gaps: (n,): the distances along the target's normals.
        distances: (n,): between the points and their partners.
        source_normals: The normals of all the sampled source rows, with a match or without.
        plane: The normal of the target's plane if both clouds are 2-D scans, or None.
        gradients: The source's and the target's colour gradients, if asked for.
        contrasts: (n,): the differences of intensity, or 0.
    """

    def __init__(
        self, level: Level, matches: Buffer, count: int, pose: np.ndarray, colored: bool = False, size: int = 2048
    ) -> None:
        self.level, self.matches, self.count, self.pose = level, matches, count, pose
        source, target, self.stride = level.source, level.target, count // size | 1
        colors = (source.color_gradients, target.color_gradients) if colored else (None, None)
        surfaces = source.points, target.points, source.normals, target.normals, *colors
        table = to_host(_sample_pairs(matches, *surfaces, stride=self.stride)[0])
        rotation = pose[:3, :3]
        self.plane = None if source.plane is None else target.plane
        self.source_normals, table = rotation @ table[7:10], table[1:].compress(table[0] >= 0, 1)
        self.points, self.partners = rotation @ table[:3] + pose[:3, 3:], table[3:6]
        ours, theirs = rotation @ table[6:9], table[9:12]
        cosines = (ours * theirs).sum(0)
        self.normals, self.cosines = (ours * np.copysign(1, cosines), theirs), np.abs(cosines)
        offsets = self.points - self.partners
        self.gaps, self.distances = np.abs((offsets * theirs).sum(0)), np.sqrt((offsets * offsets).sum(0))
        self.gradients = (rotation @ table[12:15], table[16:19]) if colored else None
        self.contrasts = table[19] - table[15] if colored else 0.0

    def __len__(self) -> int:
        return len(self.cosines)

    def resized(self, size: int) -> "Sample":
        return Sample(self.level, self.matches, self.count, self.pose, self.gradients is not None, size)

    def support(self) -> float:
        """How much speaks for the pose. Only comparisons mean anything.

        A wrong pose may match more points than the right one, by laying ground on ground. So only snug pairs
        with parallel normals count, and they count for more when they face three ways and leave few loose ones.
        """
        size = self.level.size
        snug = (self.cosines > 0.95) & (self.distances < size)
        weights = snug / (1 + (self.gaps / (0.2 * size)) ** 2 + (self.contrasts / 0.1) ** 2) ** 2
        facing = (self.normals[1] * weights) @ self.normals[1].T + 0.003 * weights.sum() * np.eye(3)
        return float(np.cbrt(np.linalg.det(facing)) * self.stride * weights.sum() / max(len(self), 1))
