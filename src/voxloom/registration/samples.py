"""An even sample of the matched pairs, brought to the host, where judgements about a fit are made."""

import numpy as np

from voxloom.registration.inputs import to_host
from voxloom.registration.schedule import Level
from voxloom.runtime.dispatch import Buffer, Kernel

# sample_pairs(matches, source, target, source_normals, target_normals, source_shading, target_shading, *, stride)
#     -> float64 (13, ceil(N / stride)), or 21 rows unless the shadings are None
# A column for every stride-th source row: its match, and then, unless that is -1, the pair's row of each array.
_sample_pairs = Kernel("sample_pairs", "voxloom.registration.{}.sampling")


class Sample:
    """About `size` of the `count` pairs, in the target's frame. Vectors are stored by component, as (3, n).

    Attributes:
        stride: The sample takes every so-many-th source row.
        points: The moved source points.
        partners: Their target points.
        normals: The source's and the target's, turned to the same side.
        cosines: (n,): of the angle between the two.
        gradients: The source's and the target's colour gradients, if asked for.
        contrasts: (n,): the differences of intensity, or 0.
    """

    def __init__(
        self, level: Level, matches: Buffer, count: int, pose: np.ndarray, colored: bool = False, size: int = 2048
    ) -> None:
        source, target, self.stride = level.source, level.target, count // size | 1
        shading = (source.shading, target.shading) if colored else (None, None)
        surfaces = source.points, target.points, source.normals, target.normals, *shading
        table = to_host(_sample_pairs(matches, *surfaces, stride=self.stride)[0])
        table, rotation = table[1:].compress(table[0] >= 0, 1), pose[:3, :3]
        self.points, self.partners = rotation @ table[:3] + pose[:3, 3:], table[3:6]
        ours, theirs = rotation @ table[6:9], table[9:12]
        cosines = (ours * theirs).sum(0)
        self.normals, self.cosines = (ours * np.copysign(1, cosines), theirs), np.abs(cosines)
        self.gradients = (rotation @ table[12:15], table[16:19]) if colored else None
        self.contrasts = table[19] - table[15] if colored else 0.0

    def __len__(self) -> int:
        return len(self.cosines)

    def gaps(self) -> np.ndarray:
        """The distances along the target's normals."""
        return np.abs(((self.points - self.partners) * self.normals[1]).sum(0))

    def distances(self) -> np.ndarray:
        return np.linalg.norm(self.points - self.partners, axis=0)

    def support(self, size: float) -> float:
        """How much speaks for the pose, at this voxel size. Only comparisons mean anything.

        A wrong pose may match more points than the right one, by laying ground on ground. So only snug pairs
        with parallel normals count, and they count for more when they face three ways and leave few loose ones.
        """
        snug = (self.cosines > 0.95) & (self.distances() < size)
        weights = snug / (1 + (self.gaps() / (0.2 * size)) ** 2 + (self.contrasts / 0.1) ** 2) ** 2
        facing = (self.normals[1] * weights) @ self.normals[1].T + 0.003 * weights.sum() * np.eye(3)
        return float(np.cbrt(np.linalg.det(facing)) * self.stride * weights.sum() / max(len(self), 1))
