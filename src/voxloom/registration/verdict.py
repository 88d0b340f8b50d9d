"""Decides whether a pose can be trusted, and if not, whether the search has one that can.

The further a pose has moved from its start, the less the start vouches for it, and the more it must show:

1. `Judge.is_evident`: it has hardly moved, and most of the surfaces fit, whichever way they face. This costs little.
2. `Judge.accepts`: it has hardly moved, and the surfaces agree well where they meet, though they may overlap little.
3. `Judge.choose`: that agreement, and the votes of matched descriptors, set it above every rival that the search finds.

The thresholds lie between the true poses and the best wrong ones of some 120 pairs of rooms, streets, objects and
aerial scans. `benchmarks.registration_search` shows what a change to them does.
"""

import math
from dataclasses import replace

import numpy as np

from voxloom.registration import search
from voxloom.registration.correspondences import Sample
from voxloom.registration.evidence import PARALLEL, Evidence, Overlay, least_share
from voxloom.registration.icp import REACH
from voxloom.registration.multiscale import coarsened
from voxloom.registration.pyramid import Pyramid
from voxloom.registration.solver import Constraints

_TINY, _SLIGHT = (3, 0.05), (10, 0.15)  # how far a pose has moved from its start, in degrees and radii
_FLAWLESS, _GOOD, _FAIR, _HOPELESS = 0.6, 0.55, 0.45, 0.33  # qualities
_LEAST_SCORE, _CLEAR_SCORE = 0.335, 0.53
# The stride of the matches, and how many poses they propose. The first round settles most pairs, which have many votes.
# In a scene that repeats, the right pose may rank low.
_ROUNDS, _MANY_VOTES = ((3, 40), (1, 360)), 200
_RIVALS = 6  # that a round polishes


def snug_pairs(sample: Sample, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Which sampled pairs lie on each other, for a smaller cloud of this radius; and which are one and the same point.

    Those lie far nearer to each other than to their neighbours, and need no surface, as landmarks have none.
    """
    level = sample.level
    same = sample.distances < 0.5 * radius / math.sqrt(len(level.target))
    return same | (sample.gaps < radius / 50) & (sample.distances < max(radius / 12, level.size)), same


def score(found: Evidence) -> float:
    """Quality, raised a little by votes, and lowered for an overlap so small that chance could account for it."""
    return found.quality * ((found.votes + 10) / 200) ** 0.15 * min(found.overlap / 0.33, 1) ** 0.7


def beats(one: Evidence, other: Evidence) -> bool:
    """Whether the data tell one pose from the other. The weaker the evidence, the wider the margin must be."""
    if other.quality > _FLAWLESS and other.overlap > one.overlap / 2:
        # In a symmetric room, the pose that puts one scanner on the other has the most overlap and votes, right or
        # wrong. So a pose that fits this well must be contradicted.
        return score(one) > score(other) and other.conflict > one.conflict + 0.01
    return bool(score(one) > score(other) * np.interp(score(one), (0.52, 0.66), (1.27, 1.15)))


class Judge:
    """Judges poses for one pair of clouds, and one start."""

    def __init__(self, source: Pyramid, target: Pyramid, constraints: Constraints) -> None:
        self._clouds, self._constraints = (source, target), constraints
        self._radius = min(source.radius, target.radius)
        self._overlay: Overlay | None = None

    @property
    def overlay(self) -> Overlay:
        if self._overlay is None:
            self._overlay = Overlay(*self._clouds, search.voxel_size(*self._clouds))
        return self._overlay

    def is_hopeless(self, sample: Sample) -> bool:
        return not self._fits(sample) and self.overlay.weigh(sample.pose).quality < _HOPELESS

    def is_evident(self, sample: Sample) -> bool:
        """Whether the pairs that ICP ended on settle the matter.

        In voxels not much larger than the noise, normals disagree even where the points lie on each other. Such a
        level gets a second look in larger voxels.
        """
        if self._fits(sample):
            return True
        touching = np.count_nonzero(snug_pairs(sample, self._radius)[0]) / sample.source_normals.shape[1]
        if touching < 0.5 or not self._constraints.is_within(sample.pose, *_SLIGHT):
            return False
        coarse = coarsened(*self._clouds, sample.level)
        return coarse is not sample.level and self._fits(coarse.sample(sample.pose))

    def _fits(self, sample: Sample) -> bool:
        snug, same = snug_pairs(sample, self._radius)
        snug &= (same | (sample.cosines > PARALLEL)) & (abs(sample.contrasts) < 0.1)
        share = least_share(sample.normals[0].T, snug, sample.source_normals.T, 1.0)
        unrivalled = share > (0.9 if sample.gradients is None else 0.5)  # the search knows nothing of colours
        limits = REACH if unrivalled else _SLIGHT if share > 0.5 else _TINY
        return share > 0.3 and self._constraints.is_within(sample.pose, *limits)

    def accepts(self, pose: np.ndarray, degenerate: bool) -> bool:
        """Whether the surfaces and the start together leave no call to look for rivals."""
        if not self._constraints.is_within(pose, *REACH):
            return False
        found = self.overlay.weigh(pose)
        if degenerate or self.overlay.distance(pose, self._constraints.init) < 1.5:
            return found.quality > _FAIR and found.overlap > 0.1
        needed = _FAIR if found.overlap > 0.95 else _GOOD
        return found.quality > needed and found.overlap > 0.2 and self._constraints.is_within(pose, *_SLIGHT)

    def choose(self, local: np.ndarray | None, slack: float) -> tuple[np.ndarray | None, str]:
        """Return the one pose that the data bear out, or else None and the reason.

        That is `local` itself, where refinement led from the start, if the best is no better or lies within `slack`.
        """
        found = self._candidates(local)
        if not found:
            return None, "The clouds have too few features in common to suggest a pose."
        best, *rivals = sorted(found, key=score, reverse=True)
        near = local is not None and self._constraints.is_within(found[0].pose, *REACH)
        if near and found[0].quality > _FLAWLESS and found[0].overlap > 0.2 and not beats(best, found[0]):
            best = found[0]
        else:
            if _LEAST_SCORE < score(best) < _CLEAR_SCORE:
                best, *rivals = sorted(self._sharpened([best, *rivals[:2]]), key=score, reverse=True)
            if score(best) <= _LEAST_SCORE:
                return None, "No pose makes the surfaces agree better than chance would. The clouds may not overlap."
            if not all(beats(best, rival) for rival in rivals):
                return None, "Two different poses fit about equally well, as in a scene that is symmetric or repeats."
        if local is not None and (apart := self.overlay.distance(local, best.pose)) < 2:
            close = apart < max(0.4, slack / self.overlay.size)
            if close or self.overlay.weigh(local).quality > 0.9 * best.quality:
                return local, ""
        return best.pose, ""

    def _candidates(self, local: np.ndarray | None) -> list[Evidence]:
        """The evidence for distinct, polished poses: the local one first, and then the search's."""
        overlay, found = self.overlay, []
        if local is not None:
            found.append(overlay.weigh(overlay.polish(local, self._constraints)))
        for stride, proposals in _ROUNDS:
            matches, known = search.Matches(*self._clouds, overlay.size, stride), [each.pose for each in found]
            poses = overlay.distinct(known, self._promising(matches, proposals))
            found += map(overlay.weigh, overlay.distinct(known, [overlay.polish(p, self._constraints) for p in poses]))
            found = [replace(each, votes=int(matches.votes(each.pose[None])[0])) for each in found]
            # A scene without any conflict may be bare enough to be symmetric, so its rivals are sought in full.
            if any(score(each) > _CLEAR_SCORE and each.votes > _MANY_VOTES and each.conflict for each in found):
                break
        return found

    def _promising(self, matches: search.Matches, proposals: int) -> list[np.ndarray]:
        """The few proposals that are worth polishing, going by their votes and by a glance at how they fit."""
        poses = matches.propose(proposals)
        if not len(poses):
            return []
        if self._constraints.locks:
            poses = np.array([self._constraints.nearest_allowed(pose) for pose in poses])
        poses = np.array(self.overlay.distinct([], list(poses[np.argsort(-matches.votes(poses), kind="stable")])))
        votes, fits = matches.votes(poses), self.overlay.glance(poses)
        order = np.argsort(-fits * (votes + 10) ** 0.25, kind="stable")[:_RIVALS]
        worth = (fits[order] > 0.6 * fits[order[0]]) | (votes[order] > votes[order[0]] / 3)
        return list(poses[order[worth]])

    def _sharpened(self, found: list[Evidence]) -> list[Evidence]:
        """Measure quality again in voxels of half the size. A true pose keeps it, and a likeness of chance fades."""
        finer = Overlay(*self._clouds, self.overlay.size / 2)
        return [
            replace(each, quality=finer.weigh(finer.polish(each.pose, self._constraints)).quality) for each in found
        ]
