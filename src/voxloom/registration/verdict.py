"""Decides whether a pose can be trusted, and if not, whether the search has one that can.

The share of matched points cannot tell: a wrong pose that lays ground on ground may match more than the right one.
So the evidence is what a wrong pose seldom has, and the more a pose has moved from its start, the more it must show.

1. `is_evident`: the pose has hardly moved, and most of the surfaces fit, whichever way they face. This costs nothing.
2. `Judge.accepts`: it has hardly moved, and its `quality` is good, though the overlap may be small.
3. `Judge.choose`: quality and the votes of matched descriptors set it clearly above every rival that the search finds.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from voxloom.registration import costs, rigid, search
from voxloom.registration.clouds import side_by_side
from voxloom.registration.correspondences import Level, Sample
from voxloom.registration.icp import REACH, Loop, State
from voxloom.registration.options import Robust
from voxloom.registration.pyramid import Pyramid, Surface, from_host, to_host
from voxloom.registration.solver import Constraints
from voxloom.registration.system import Cost

_TINY, _SLIGHT = (3, 0.05), (10, 0.15)  # how far a pose has moved from its start, in degrees and radii
_PARALLEL = 0.85  # the cosine between normals that agree
_FLAWLESS, _GOOD, _FAIR, _HOPELESS = 0.6, 0.55, 0.45, 0.33  # qualities
_LEAST_SCORE, _CLEAR_SCORE = 0.335, 0.53
# The stride of the matches, and how many poses they propose. A glance settles most pairs, which have many votes. In
# a scene that repeats, the right pose may rank low.
_ROUNDS, _MANY_VOTES = ((3, 40), (1, 360)), 200
_RIVALS = 6
_SIGHT = 8  # in voxels: how far a point looks for the other surface


def snug_pairs(sample: Sample, level: Level, radius: float) -> np.ndarray:
    """Which of a level's sampled pairs lie on each other, for a smaller cloud of this radius."""
    distances = sample.distances()
    on_surface = (sample.gaps() < radius / 50) & (distances < max(radius / 12, level.size))
    return on_surface | (distances < 0.5 * radius / math.sqrt(len(level.target)))


def is_evident(sample: Sample, level: Level, radius: float, pose: np.ndarray, constraints: Constraints) -> bool:
    # Points far nearer to their partners than to each other need no surfaces: they may be landmarks, or fill a volume.
    same = sample.distances() < 0.5 * radius / math.sqrt(len(level.target))
    snug = snug_pairs(sample, level, radius) & (same | (sample.cosines > _PARALLEL)) & (abs(sample.contrasts) < 0.1)
    share = _least_share(sample.normals[0].T, snug, sample.source_normals.T, 1.0)
    unrivalled = share > (0.9 if sample.gradients is None else 0.5)  # the search knows nothing of colours
    return share > 0.3 and constraints.is_within(pose, *(REACH if unrivalled else _SLIGHT if share > 0.5 else _TINY))


def _least_share(normals: np.ndarray, weights: np.ndarray, among: np.ndarray, all_weights: np.ndarray | float) -> float:
    """The least share, over all directions, that some normals have of what others put along that direction.

    A direction that next to none of them face counts as met. It is for `degeneracy` to find.
    """
    part, whole = (normals.T * weights) @ normals, (among.T * all_weights) @ among
    floor = np.eye(3) * (0.002 * whole.trace() + 1e-9)
    root = np.linalg.inv(np.linalg.cholesky(whole + floor))
    return float(np.linalg.eigvalsh(root @ (part + floor) @ root.T)[0]) if part.any() else 0.0


@dataclass(frozen=True)
class Candidate:
    """A pose and the evidence for it.

    Attributes:
        quality: From 0 to 1, how well the surfaces agree where they meet. True poses of real scans get 0.5 to 0.8.
        overlap: The share of the smaller cloud that lies on the other.
        conflict: How many points lie plainly off the other surface where it is, for each that lies on it.
        votes: How many matched descriptors it brings together.
    """

    pose: np.ndarray
    quality: float
    overlap: float
    conflict: float
    votes: int = 0

    @property
    def score(self) -> float:
        return self.quality * ((self.votes + 10) / 200) ** 0.15 * min(self.overlap / 0.33, 1) ** 0.7

    def beats(self, other: "Candidate") -> bool:
        """Whether the data tell this pose from the other. The weaker the evidence, the wider the margin must be."""
        if other.quality > _FLAWLESS and other.overlap > self.overlap / 2:
            # In a symmetric room, the pose that puts one scanner on the other has the most overlap and votes, right
            # or wrong. So a pose that fits this well must be contradicted.
            return self.score > other.score and other.conflict > self.conflict + 0.01
        return bool(self.score > other.score * np.interp(self.score, (0.52, 0.66), (1.27, 1.15)))


class Judge:
    """Weighs poses for one pair of clouds, on the level that the search uses."""

    def __init__(self, source: Pyramid, target: Pyramid, constraints: Constraints) -> None:
        self._clouds, self._constraints = (source, target), constraints

    @cached_property
    def size(self) -> float:
        return search.voxel_size(*self._clouds)

    @cached_property
    def _surfaces(self) -> list[Surface]:
        side_by_side(lambda cloud: cloud.at(self.size).table, self._clouds)
        return [cloud.at(self.size) for cloud in self._clouds]

    @cached_property
    def _smaller(self) -> int:
        return int(len(self._surfaces[0]) > len(self._surfaces[1]))

    def is_hopeless(self, pose: np.ndarray) -> bool:
        return self.weigh(pose).quality < _HOPELESS

    def accepts(self, pose: np.ndarray, degenerate: bool) -> bool:
        """Whether the surfaces and the start together leave no call to look for rivals."""
        if not self._constraints.is_within(pose, *REACH):
            return False
        found = self.weigh(pose)
        if degenerate or self.distance(pose, self._constraints.init) < 1.5:
            return found.quality > _FAIR and found.overlap > 0.1
        needed = _FAIR if found.overlap > 0.95 else _GOOD
        return found.quality > needed and found.overlap > 0.2 and self._constraints.is_within(pose, *_SLIGHT)

    def choose(self, local: np.ndarray | None, slack: float) -> tuple[np.ndarray | None, str]:
        """Return the one pose that the data bear out, or else None and the reason.

        That is `local` itself, where refinement led from the start, unless the best lies over `slack` from it.
        """
        found: list[Candidate] = []
        for stride, proposals in _ROUNDS:
            matches, known = search.Matches(*self._clouds, self.size, stride), [candidate.pose for candidate in found]
            fresh = self._distinct(known + self._promising(matches, proposals))[len(known) :]
            fresh = [self._polished(pose) for pose in ([] if found or local is None else [local]) + fresh]
            found += map(self.weigh, self._distinct(known + fresh)[len(known) :])
            found = [replace(each, votes=int(matches.votes(each.pose[None])[0])) for each in found]
            # A scene without any conflict may be bare enough to be symmetric, so its rivals are sought in full.
            if any(each.score > _CLEAR_SCORE and each.votes > _MANY_VOTES and each.conflict for each in found):
                break
        if not found:
            return None, "The clouds have too few features in common to suggest a pose."
        best, *rivals = sorted(found, key=lambda candidate: -candidate.score)
        near = local is not None and self._constraints.is_within(found[0].pose, *REACH)
        if near and found[0].quality > _GOOD and not best.beats(found[0]):
            best = found[0]
        else:
            if _LEAST_SCORE - 0.01 < best.score < _CLEAR_SCORE:
                best, *rivals = sorted(self._sharpened([best, *rivals[:2]]), key=lambda candidate: -candidate.score)
            if best.score < _LEAST_SCORE:
                return None, "No pose makes the surfaces agree better than chance would. The clouds may not overlap."
            if not all(map(best.beats, rivals)):
                return None, "Two different poses fit about equally well, as in a scene that is symmetric or repeats."
        if local is not None and self.distance(local, best.pose) < 2:
            close = self.distance(local, best.pose) < max(0.4, slack / self.size)
            if close or self.weigh(local).quality > 0.9 * best.quality:
                return local, ""
        return best.pose, ""

    def weigh(self, pose: np.ndarray) -> Candidate:
        """Pair a sample of each cloud with the nearest points of the other, and ask three things of the pairs."""
        sides = [
            self._paired(side, self._sample(side, pose, 1500), pose) for side in (self._smaller, 1 - self._smaller)
        ]
        ours, theirs = (np.concatenate(part) for part in zip(*sides))
        smaller = np.arange(len(ours)) < len(sides[0][0])
        offsets, normals = (theirs[:, :3] - ours[:, :3]) / self.size, ours[:, 3:6]
        squared, above = _dot(offsets, offsets), np.abs(_dot(offsets, theirs[:, 3:6]))
        distances, gaps = np.sqrt(squared), np.minimum(above, np.abs(_dot(offsets, normals)))
        near = distances < 1.2
        parallel = near & (np.abs(_dot(normals, theirs[:, 3:6])) > _PARALLEL)
        snug = parallel & (gaps < 0.3)
        # A point that hovers over the other surface, or cuts through it, speaks against the pose. One that lies past
        # its edge does not.
        over = squared - above**2 < (0.7 + 0.3 * distances) ** 2
        against = ~snug & over & (distances < 3)
        weights = _flatness(ours)

        # Do the surfaces agree whichever way they face? What finds no partner at all counts a little against.
        facing = _least_share(normals, weights * snug, normals, weights * (snug + 1.0 * against + 0.05 * smaller))
        # Are they as close as their own roughness allows?
        noise = np.minimum(ours[:, 6], theirs[:, 6]) / self.size + 0.02
        close = _least_share(normals, weights * near / (1 + (gaps / noise) ** 2), normals, weights * (near | against))
        # Do their edges and curves lie in the same places?
        bends = np.c_[ours[near, 7], theirs[near, 7]] + 0.001
        alike = bends.min(1).sum() / max(bends.max(1).sum(), 1e-9)
        overlap = np.count_nonzero(smaller & near & (gaps < 0.5)) / len(sides[0][0])
        # What hovers may only be more of a floor or wall that both clouds have, and that one saw further.
        places, planes = (ours[:, :3] - ours[0, :3]) / self.size, np.flatnonzero(snug)[:: snug.sum() // 200 | 1]
        hovering = over & (above > 0.7) & (distances < _SIGHT)
        heights = places[hovering] @ normals[planes].T - _dot(places[planes], normals[planes])
        alone = (np.abs(heights) < 0.4).sum(1) <= 0.04 * len(planes)
        conflict = _flatness(theirs[hovering]) @ alone / max(weights @ near, 1e-9)
        # Clutter passes all three with any other clutter, but its normals are parallel only by chance.
        ordered = np.interp(parallel.sum() / max(near.sum(), 1), (0.2, 0.35), (0, 1))
        return Candidate(pose, ordered * facing**0.25 * close**0.2 * alike**0.55, overlap, conflict)

    def distance(self, a: np.ndarray, b: np.ndarray) -> float:
        """How far apart two poses put the smaller cloud's points, in voxels."""
        places = self._places(np.array([a, b]), 64)[:, :, :3]
        return math.sqrt(np.square(places[0] - places[1]).sum(1).mean()) / self.size

    def _promising(self, matches: search.Matches, proposals: int) -> list[np.ndarray]:
        """The few proposals that are worth polishing, going by their votes and by a glance at how they fit."""
        poses = matches.propose(proposals)
        if not len(poses):
            return []
        if self._constraints.locks:
            poses = np.array([self._constraints.nearest_allowed(pose) for pose in poses])
        poses = np.array(self._distinct(list(poses[np.argsort(-matches.votes(poses), kind="stable")])))
        votes, places = matches.votes(poses), self._places(poses, 192)
        theirs = self._nearest(1 - self._smaller, places[:, :, :3].reshape(-1, 3), 1.5 * self.size).reshape(
            *places.shape[:2], -1
        )
        offsets, normals = theirs[..., :3] - places[..., :3], theirs[..., 3:6]
        snug = (np.abs(_dot(normals, places[..., 3:])) > _PARALLEL) & (_dot(offsets, offsets) < (1.5 * self.size) ** 2)
        snug &= np.abs(_dot(offsets, normals)) < 0.6 * self.size
        fits = np.cbrt(np.linalg.det((normals * snug[..., None]).mT @ normals + 0.1 * np.eye(3)))
        order = np.argsort(-fits * (votes + 10) ** 0.25, kind="stable")[:_RIVALS]
        worth = (fits[order] > 0.6 * fits[order[0]]) | (votes[order] > votes[order[0]] / 3)
        return list(poses[order[worth]])

    def _sharpened(self, candidates: list[Candidate]) -> list[Candidate]:
        """Measure quality again in voxels of half the size. A true pose keeps it, and a likeness of chance fades."""
        finer = Judge(*self._clouds, self._constraints)
        finer.size = self.size / 2
        return [replace(each, quality=finer.weigh(finer._polished(each.pose)).quality) for each in candidates]

    def _polished(self, pose: np.ndarray) -> np.ndarray:
        table, (source, target) = self._sample(0, pose, 800), self._surfaces
        points, normals = (from_host(part, source.points, same_type=True) for part in (table[:, :3], table[:, 3:6]))
        level = Level(Surface(points, normals=normals), target, self.size, 2 * self.size, 2 * self.size)
        loop = Loop(Cost(costs.GICP, Robust(costs.GEMAN_MCCLURE)), 12, None, None)
        return loop.refine(State(pose, robust_scale=self.size / 2), self._constraints, level, 0).pose

    def _distinct(self, poses: list[np.ndarray]) -> list[np.ndarray]:
        """Those of the poses that lie over three voxels from every one kept before."""
        if not len(poses):
            return poses
        places = self._places(np.array(poses), 64)[:, :, :3]
        places = ((places - places[0, 0]) / self.size).reshape(len(poses), -1)
        squares = _dot(places, places)
        alike, kept = squares[:, None] + squares - 2 * places @ places.T < 3 * places.shape[1], []
        for number in range(len(poses)):
            if not alike[number, kept].any():
                kept.append(number)
        return [poses[number] for number in kept]

    def _places(self, poses: np.ndarray, count: int) -> np.ndarray:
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

    def _paired(self, side: int, table: np.ndarray, pose: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows of one side's table and of their partners, in the target's frame."""
        if side == 0:
            table = _moved(pose, table)
            return table, self._nearest(1, table[:, :3], _SIGHT * self.size)
        return table, _moved(
            pose, self._nearest(0, rigid.moved_rows(np.linalg.inv(pose), table[:, :3]), _SIGHT * self.size)
        )

    def _nearest(self, side: int, queries: np.ndarray, reach: float) -> np.ndarray:
        """The rows of a side's table that are nearest, or some row beyond reach."""
        surface = self._surfaces[side]
        return surface.table[
            to_host(surface.nearest(from_host(queries, surface.points, same_type=True), 1, reach))[:, 0].astype(int)
        ]


def _moved(poses: np.ndarray, table: np.ndarray) -> np.ndarray:
    """A table of points, normals and other columns, as one pose or each of several moves it."""
    result = np.empty((*poses.shape[:-2], *table.shape))
    result[..., :3], result[..., 3:6] = rigid.moved_rows(poses, table[:, :3]), table[:, 3:6] @ poses[..., :3, :3].mT
    result[..., 6:] = table[:, 6:]
    return result


def _flatness(table: np.ndarray) -> np.ndarray:
    """A weight for each row. The normals of leaves and edges say little."""
    return np.clip((np.sqrt(1 - table[:, 7] ** 2) - _PARALLEL) / 0.12, 0.02, 1)


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i", a, b)
