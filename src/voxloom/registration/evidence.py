"""Measures how well two clouds bear a pose out.

The share of matched points cannot tell: a wrong pose that lays ground on ground may match more than the right one. So
these measures look for what a wrong pose seldom has. Lengths are in voxels of the level that the search uses.
"""

import math
from dataclasses import dataclass

import numpy as np

from voxloom.registration import costs, rigid
from voxloom.registration.correspondences import Level
from voxloom.registration.icp import Loop, State
from voxloom.registration.options import Robust
from voxloom.registration.pyramid import Pyramid
from voxloom.registration.solver import Constraints
from voxloom.registration.surface import Surface, from_host, side_by_side, to_host
from voxloom.registration.system import Cost

PARALLEL = 0.85
"""The least cosine between normals that agree."""

_SIGHT = 8  # how far a point looks for the other surface


@dataclass(frozen=True)
class Evidence:
    """What speaks for a pose, and against it.

    Attributes:
        quality: From 0 to 1, how well the surfaces agree where they meet. True poses of real scans get 0.45 to 0.8.
        overlap: The share of the smaller cloud that lies on the other.
        conflict: How many points stand where the other cloud saw a bare surface, for each that lies on it.
        votes: How many matched descriptors it brings together.
    """

    pose: np.ndarray
    quality: float
    overlap: float
    conflict: float
    votes: int = 0


def least_share(normals: np.ndarray, weights: np.ndarray, among: np.ndarray, all_weights: np.ndarray | float) -> float:
    """The least share, over all directions, that some normals have of what others put along that direction.

    A direction that next to none of them face counts as met. It is for `degeneracy` to find.
    """
    part, whole = (normals.T * weights) @ normals, (among.T * all_weights) @ among
    floor = np.eye(3) * (0.002 * whole.trace() + 1e-9)
    root = np.linalg.inv(np.linalg.cholesky(whole + floor))
    return float(np.linalg.eigvalsh(root @ (part + floor) @ root.T)[0]) if part.any() else 0.0


class Overlay:
    """Source and target at one voxel size, to be laid on each other. Side 0 is the source, and 1 the target."""

    def __init__(self, source: Pyramid, target: Pyramid, size: float) -> None:
        self._clouds, self.size = (source, target), size
        side_by_side(lambda cloud: cloud.at(size).table, self._clouds, source.points)
        self._surfaces = source.at(size), target.at(size)
        self._smaller = int(len(self._surfaces[0]) > len(self._surfaces[1]))

    def weigh(self, pose: np.ndarray) -> Evidence:
        """Pair a sample of each cloud with the nearest points of the other, and question the pairs."""
        sides = [self._pairs(side, pose) for side in (self._smaller, 1 - self._smaller)]
        ours, theirs = (np.concatenate(part) for part in zip(*sides))
        smaller = np.arange(len(ours)) < len(sides[0][0])
        offsets, normals, weights = (theirs[:, :3] - ours[:, :3]) / self.size, ours[:, 3:6], _flatness(ours)
        squared, heights = _dot(offsets, offsets), np.abs(_dot(offsets, theirs[:, 3:6]))
        distances, gaps = np.sqrt(squared), np.minimum(heights, np.abs(_dot(offsets, normals)))
        near = distances < 1.2
        parallel = near & (np.abs(_dot(normals, theirs[:, 3:6])) > PARALLEL)
        snug = parallel & (gaps < 0.3)
        # A point that hovers over the other surface, or cuts through it, speaks against the pose. One that lies past
        # its edge does not.
        over = (squared - heights**2 < (0.7 + 0.3 * distances) ** 2) & (distances < _SIGHT)
        against = ~snug & over & (distances < 3)

        # Do the surfaces agree whichever way they face? What finds no partner at all counts a little against.
        facing = least_share(normals, weights * snug, normals, weights * (snug + 1.0 * against + 0.05 * smaller))
        # Are they as close as their own roughness allows?
        noise = np.minimum(ours[:, 6], theirs[:, 6]) / self.size + 0.02
        close = least_share(normals, weights * near / (1 + (gaps / noise) ** 2), normals, weights * (near | against))
        # Do their edges and curves lie in the same places?
        bends = ours[near, 7] + 0.001, theirs[near, 7] + 0.001
        alike = np.minimum(*bends).sum() / max(np.maximum(*bends).sum(), 1e-9)
        # Clutter passes all three with any other clutter, but its normals are parallel only by chance.
        ordered = np.interp(parallel.sum() / max(near.sum(), 1), (0.2, 0.35), (0, 1))

        hovering = over & (heights > 0.7)
        apart = ~self._on_shared_planes(ours[hovering, :3], ours[snug])
        return Evidence(
            pose,
            quality=ordered * facing**0.25 * close**0.2 * alike**0.55,
            overlap=np.count_nonzero(smaller & near & (gaps < 0.5)) / len(sides[0][0]),
            conflict=_flatness(theirs[hovering]) @ apart / max(weights @ near, 1e-9),
        )

    def glance(self, poses: np.ndarray) -> np.ndarray:
        """(H,): how well each of many rough poses fits, counting surfaces for more if they face three ways."""
        ours = self._placed(poses, 192)
        theirs = self._nearest(1 - self._smaller, ours[..., :3].reshape(-1, 3), 1.5).reshape(*ours.shape[:2], -1)
        offsets, normals = (theirs[..., :3] - ours[..., :3]) / self.size, theirs[..., 3:6]
        snug = (_dot(offsets, offsets) < 1.5**2) & (np.abs(_dot(offsets, normals)) < 0.6)
        snug &= np.abs(_dot(normals, ours[..., 3:])) > PARALLEL
        return np.cbrt(np.linalg.det((normals * snug[..., None]).swapaxes(1, 2) @ normals + 0.1 * np.eye(3)))

    def polish(self, pose: np.ndarray, constraints: Constraints) -> np.ndarray:
        """A few steps of GICP on a sample, from a pose that is good to a voxel or two."""
        table, (source, target) = self._sample(0, pose, 800), self._surfaces
        points, normals = (from_host(part, source.points, same_type=True) for part in (table[:, :3], table[:, 3:6]))
        level = Level(Surface(points, normals=normals), target, self.size, 2 * self.size, 2 * self.size)
        loop = Loop(Cost(costs.GICP, Robust(costs.GEMAN_MCCLURE)), max_iterations=12)
        return loop.refine(State(pose, robust_scale=self.size / 2), constraints, level).pose

    def distance(self, a: np.ndarray, b: np.ndarray) -> float:
        """The root mean square distance between where two poses put the smaller cloud."""
        here, there = self._placed(np.array([a, b]), 64)[..., :3]
        return math.sqrt(_dot(here - there, here - there).mean()) / self.size

    def distinct(self, known: list[np.ndarray], poses: list[np.ndarray]) -> list[np.ndarray]:
        """Those of the poses that lie over three voxels from the known ones, and from all that were kept before."""
        if not poses:
            return []
        places = self._placed(np.array(known + poses), 64)[..., :3]
        places = ((places - places[0, 0]) / self.size).reshape(len(places), -1)
        squares, kept = _dot(places, places), list(range(len(known)))
        alike = squares[:, None] + squares - 2 * places @ places.T < 3**2 * places.shape[1] / 3
        for number in range(len(known), len(places)):
            if not alike[number, kept].any():
                kept.append(number)
        return [poses[number - len(known)] for number in kept[len(known) :]]

    def _on_shared_planes(self, points: np.ndarray, shared: np.ndarray) -> np.ndarray:
        """Which points are only more of a floor or wall that both clouds have, and that one of them saw further."""
        origin, shared = shared[:1, :3].sum(0), shared[:: len(shared) // 200 | 1]
        heights = (points - origin) @ shared[:, 3:6].T - _dot(shared[:, :3] - origin, shared[:, 3:6])
        return (np.abs(heights) < 0.4 * self.size).sum(1) > 0.04 * len(shared)

    def _placed(self, poses: np.ndarray, count: int) -> np.ndarray:
        """(H, count, 6): where each pose puts some points and normals of the smaller cloud, in the other's frame."""
        table = self._surfaces[self._smaller].table
        return _moved(np.linalg.inv(poses) if self._smaller else poses, table[:: len(table) // count | 1, :6])

    def _sample(self, side: int, pose: np.ndarray, count: int) -> np.ndarray:
        """An even sample of one side's table. Of a cloud much larger than the other, only the part around that."""
        table, other = self._surfaces[side].table, self._clouds[1 - side]
        if self._clouds[side].radius > 1.5 * other.radius:
            offsets = table[:, :3] - rigid.moved(pose if side else np.linalg.inv(pose), other.center)
            squares = _dot(offsets, offsets)
            table = table[squares <= max((2 * other.radius) ** 2, squares.min())]
        return table[:: len(table) // count | 1]

    def _pairs(self, side: int, pose: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows of one side's table and of their partners, in the target's frame."""
        table = self._sample(side, pose, 1500)
        if side == 0:
            table = _moved(pose, table)
            return table, self._nearest(1, table[:, :3], _SIGHT)
        return table, _moved(pose, self._nearest(0, rigid.moved_rows(np.linalg.inv(pose), table[:, :3]), _SIGHT))

    def _nearest(self, side: int, queries: np.ndarray, reach: float) -> np.ndarray:
        """The rows of a side's table that are nearest, or where none is within reach, any row."""
        surface = self._surfaces[side]
        rows = surface.nearest(from_host(queries, surface.points, same_type=True), 1, reach * self.size)
        return surface.table[to_host(rows)[:, 0].astype(int)]


def _moved(poses: np.ndarray, table: np.ndarray) -> np.ndarray:
    """A table of points, normals and other columns, as one pose or each of several moves it."""
    result = np.empty((*poses.shape[:-2], *table.shape))
    result[..., :3], result[..., 6:] = rigid.moved_rows(poses, table[:, :3]), table[:, 6:]
    result[..., 3:6] = table[:, 3:6] @ poses[..., :3, :3].swapaxes(-1, -2)
    return result


def _flatness(table: np.ndarray) -> np.ndarray:
    """A weight for each row. The normals of leaves and edges say little."""
    return np.clip((np.sqrt(1 - table[:, 7] ** 2) - PARALLEL) / 0.12, 0.02, 1)


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i", a, b)
