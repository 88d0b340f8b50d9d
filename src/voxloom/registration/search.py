"""Proposes poses from any start: match descriptors, find the matches that agree, and fit a pose to each such group.

Most matches are wrong, often 99 in 100. But two right ones keep the distance between their points and the angles of
their normals, and so are joined in a graph of compatibility. Two wrong ones may be joined by chance, yet seldom have
many neighbours in common. That second-order count (Chen et al., SC²-PCR, 2022) picks out the groups.
"""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from voxloom.registration import rigid
from voxloom.registration.features import BINS, describe, nearest_features
from voxloom.registration.pyramid import BASE_RUNG, Pyramid
from voxloom.registration.surface import from_host, to_host
from voxloom.runtime.dispatch import Kernel

# consistent_matches(matches float32 (12, K), *, slack, partners) -> int32 (K, partners), for K >= partners
# A match is a column: a source point, its normal, a target point, its normal. Two are compatible if they lie over 2
# apart, those two distances differ by under 1, and each unsigned cosine among their normals and the line between them
# by under `slack`. If match j is compatible with i, and with s others that are, it ranks (s + 1) * K - 1 - j for i.
# Each row holds its highest ranks, highest first, and then zeros.
_consistent_matches = Kernel("consistent_matches", "voxloom.registration.{}.consensus")

_MATCHES = 2048
_VOXELS = (300, 3800, 1_600_000)  # the least and the best for the smaller cloud, and the most for the larger
_STEPS = 3  # sizes to an octave. They are the same for all clouds, so that one cloud's descriptors serve many pairs
_TOLERANCE = 1.1  # in voxels
_SLACK = 0.3
_PARTNERS = 8


def voxel_size(*clouds: Pyramid) -> float:
    """The size at which clouds are described and judged: a few thousand voxels for the smallest."""
    least, best, most = _VOXELS
    step = round(_STEPS * math.log2(min(_size_for(cloud, best) for cloud in clouds)))
    while True:
        counts = [len(cloud.at(2 ** (step / _STEPS))) for cloud in clouds]
        sparse = any(count > 0.75 * len(cloud) for count, cloud in zip(counts, clouds))
        if min(counts) < least or not (sparse or max(counts) > most):
            return 2 ** (step / _STEPS)
        step += max(int(_STEPS * math.log(min(max(counts) / most, min(counts) / least), 4)), 1)


def _size_for(cloud: Pyramid, voxels: int) -> float:
    rungs = range(1, BASE_RUNG + 1)
    counts = np.log([len(cloud.rung(rung)) + rung / 100 for rung in rungs])
    rung = np.interp(min(math.log(voxels), counts[-1] - 0.3), np.maximum.accumulate(counts), rungs)
    return cloud.radius / 3 / 2 ** float(rung)


class Matches:
    """The least flat points of the smaller cloud, each paired with the point of the other that looks most like it.

    With a `stride`, only every so-many-th is taken, and stands for that many.
    """

    def __init__(self, source: Pyramid, target: Pyramid, size: float, stride: int = 1) -> None:
        swapped = len(source.at(size)) > len(target.at(size))
        smaller, larger = (target, source) if swapped else (source, target)
        descriptors = describe(smaller, size)
        flatness = np.square(to_host(descriptors[:, BINS[0] + BINS[1] :: sum(BINS)])).sum(1)
        rows = np.sort(np.argsort(flatness, kind="stable")[:_MATCHES])
        self._stride = min(stride, max(stride * len(rows) // _MATCHES, 1))
        rows = rows[:: self._stride]
        found = nearest_features(descriptors[from_host(rows, descriptors)], describe(larger, size))
        ours, theirs = smaller.at(size).table[rows, :6], larger.at(size).table[to_host(found).astype(int), :6]
        if swapped:
            ours, theirs = theirs, ours
        # Lengths here are in tolerances, from the two centres.
        self._centers, self._unit, self._like = (source.center, target.center), _TOLERANCE * size, descriptors
        p, q = (ours[:, :3] - source.center) / self._unit, (theirs[:, :3] - target.center) / self._unit
        self._table = np.c_[p, ours[:, 3:], q, theirs[:, 3:]]
        self._terms = np.c_[_outer(q, p), p, q, np.ones(len(p)), (p * p + q * q).sum(1)].T
        self._turns = _outer(theirs[:, 3:], ours[:, 3:])

    def propose(self, most: int) -> np.ndarray:
        """(H, 4, 4): a pose for each of the strongest groups of matches. Some may be much the same."""
        count, p, q = len(self._table), self._table[:, :3], self._table[:, 6:9]
        if count < _PARTNERS:
            return np.zeros((0, 4, 4))
        table = from_host(self._table.T.astype(np.float32, order="C"), self._like)
        ranks = to_host(_consistent_matches(table, slack=_SLACK, partners=_PARTNERS)[0]).astype(int)
        shared, partners = ranks // count, count - 1 - ranks % count
        # A match whose best partner is stronger belongs to that one's group, so a large group takes few seeds.
        scores = shared.sum(1) - np.arange(count) / count
        seeds = np.flatnonzero((shared[:, 1] > 0) & (scores >= scores[partners[:, 0]]))
        seeds = seeds[np.argsort(-scores[seeds])[:most]]
        groups = np.c_[seeds, partners[seeds]]
        poses = rigid.fit(p[groups], q[groups], np.c_[shared[seeds, 0], shared[seeds]] ** 2.0)
        for _ in range(2):
            poses = rigid.fit(p, q, self._weights(poses) + 1e-9)
        poses[:, :3, 3] = poses[:, :3, 3] * self._unit + self._centers[1] - poses[:, :3, :3] @ self._centers[0]
        return poses

    def votes(self, poses: np.ndarray) -> np.ndarray:
        """(H,): how many matches each of the poses (H, 4, 4) brings together."""
        poses = poses.copy()
        poses[:, :3, 3] = (poses[:, :3, 3] + poses[:, :3, :3] @ self._centers[0] - self._centers[1]) / self._unit
        return np.count_nonzero(self._weights(poses), 1) * self._stride

    def _weights(self, poses: np.ndarray) -> np.ndarray:
        # 1 - |R p + t - q|² / 4, multiplied out, is one product of a row for the pose and a column for the match.
        turns, shifts = poses[:, :3, :3].reshape(-1, 9), poses[:, :3, 3]
        back = (shifts[:, None] @ poses[:, :3, :3])[:, 0]
        rows = np.c_[-2 * turns, 2 * back, -2 * shifts, (shifts * shifts).sum(1) - 4, np.ones(len(poses))]
        weights = (rows / -4) @ self._terms
        poses_in, matches_in = np.nonzero(weights > 0)
        parallel = np.abs((turns[poses_in] * self._turns[matches_in]).sum(1)) > 0.7
        weights[poses_in, matches_in] *= parallel
        return weights.clip(0, out=weights)


def _outer(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a[:, :, None] * b[:, None]).reshape(-1, 9)


def affinities(clouds: Sequence[Pyramid]) -> np.ndarray:
    """(n, n): how likely each two clouds are to overlap, in any frames. Only the order of the values means anything.

    It is the most votes for any pose among a few matches, at a small part of the cost of a search.
    """
    sizes = {number: voxel_size(cloud) for number, cloud in enumerate(clouds) if len(cloud)}
    scores = np.zeros((len(clouds), len(clouds)))
    for i, j in combinations(sizes, 2):
        size = voxel_size(clouds[i], clouds[j]) if sizes[i] != sizes[j] else sizes[i]
        matches = Matches(clouds[i], clouds[j], size, stride=5)
        scores[i, j] = scores[j, i] = matches.votes(matches.propose(4)).max(initial=0)
    return scores
