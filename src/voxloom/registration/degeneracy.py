"""Finds the motions that the matched surfaces do not resist.

A twist moves each matched point. What counts is the share of that motion, in squares, that goes along the
surface's normal: 0 for sliding along a corridor, 1/3 for any shift in a cube. A share has no unit and no origin.
Noise in estimated normals would give every twist some share, so the motion along the source's normal is
multiplied by that along the target's: the noise in the two is independent, and averages out.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from voxloom.registration import costs, rigid, rings
from voxloom.registration.correspondences import Level, Sample
from voxloom.registration.solver import units
from voxloom.registration.surface import NEIGHBORS, from_host
from voxloom.registration.system import Cost

_WEAK_SHARE = 0.005
_LEAKED_SHARE = 0.012  # about the most that scan rings fake with points that pass for well sampled
_DOUBTFUL_SHARE = 0.04


@dataclass(frozen=True)
class Weakness:
    """Weak twists about a pivot.

    Attributes:
        twists: (n, 6).
        held: (n, 6): a step that is orthogonal to these rows has no part along the twists.
        certain: Whether a slide along them is wrong however well it fits: some twist moves no point at all, or scan
            rings decide where it ends.
    """

    twists: np.ndarray
    held: np.ndarray
    certain: bool


def find_weakness(
    cost: Cost, sample: Sample, pivot: np.ndarray, basis: np.ndarray, featureless: bool
) -> Weakness | None:
    """The weak twists among combinations of the columns of `basis`. A small sample will do to rule them out.

    If some slide is `featureless`, a twist is also weak if badly sampled points give it much of a small share.
    """
    if not featureless and not (_analyse(cost, sample, pivot, basis)[0] < _DOUBTFUL_SHARE).any():
        return None
    sample, (least, most) = sample.resized(3072), rings.FAKED_SHARES
    shares, weakness = _analyse(cost, sample, pivot, basis)
    if not len(sample) or sample.plane is not None or not ((shares >= least) & (shares < most)).any():
        return weakness
    trusted = rings.well_sampled(sample.level.target, sample.partners.T, sample.normals[1].T)
    weak_share = min(0.6 * shares[0], _LEAKED_SHARE)
    if featureless and weak_share > _WEAK_SHARE and trusted.mean() > 0.65:  # among trees, few points pass anyway
        weakness = _analyse(cost, sample, pivot, basis, trusted, weak_share)[1]
        return weakness and replace(weakness, certain=True)
    return _analyse(cost, sample, pivot, basis, trusted)[1]


def slide_was_needed(method: int, level: Level, slid: np.ndarray, held: np.ndarray) -> bool:
    """Whether a pose that kept off the weak twists fits plainly worse, as it does where a few posts fix the pose."""
    free, bound = (
        Sample(level, level.match(pose, math.inf), len(level.source), pose, size=8192) for pose in (slid, held)
    )
    if method == costs.POINT_TO_POINT:  # which needs no surfaces, and serves for flat scans and landmarks too
        ours, theirs = (np.quantile(sample.distances, (0.5, 0.7)) for sample in (free, bound))
        return bool((theirs > 2 * ours + 1e-3 * level.size).any())

    moved = np.linalg.norm(free.points - bound.points, axis=0) > level.size  # and has not just changed its partner

    def mended(after: Sample, before: Sample) -> int:
        # A point that only hangs over the end of a surface is not off it.
        off = before.gaps > np.maximum(level.size, 0.7 * before.distances)
        places = after.partners.T[moved & off & (after.gaps < 0.5 * level.size)]
        # If most of them have few neighbours, it is distant scan rings that have met.
        queries = from_host(places, level.target.points, same_type=True)
        rows = level.target.nearest(queries, NEIGHBORS, 2 * level.max_distance)
        return len(places) if 2 * (rows[:, -1] >= 0).sum() > len(places) else 0

    return mended(free, bound) >= 10 + 3 * mended(bound, free)


def _analyse(
    cost: Cost,
    sample: Sample,
    pivot: np.ndarray,
    basis: np.ndarray,
    trusted: np.ndarray | float = 1.0,
    weak_share: float = _WEAK_SHARE,
) -> tuple[np.ndarray, Weakness | None]:
    """Return the shares of a full set of twists, and those that are weak."""
    levers, count = sample.points - pivot[:, None], max(len(sample), 1)
    if len(sample) and _collinear(sample.partners):  # turning about the target changes nothing either
        levers = sample.partners - pivot[:, None]
    motion, spread = np.eye(6), levers @ levers.T / count
    motion[:3, :3], motion[:3, 3:] = np.eye(3) * spread.trace() - spread, rigid.skew(levers.sum(1) / count)
    motion[3:, :3] = motion[:3, 3:].T
    # A twist that moves no point, such as a line's turn about itself, gets a share of 0, not of 0 / 0.
    sizes, axes = np.linalg.eigh(basis.T @ motion @ basis)
    unit_motions = basis @ axes / np.sqrt(sizes + 1e-9)

    resisted = _agreement(levers, sample.normals[0] * trusted, sample.normals[1]) / count
    if sample.plane is not None and cost.method in (costs.GICP, costs.POINT_TO_POINT):  # which pull along walls too
        across = np.broadcast_to(sample.plane[:, None], levers.shape)
        resisted += _agreement(levers, across, across) / count
    if sample.gradients is not None:
        # Colour gradients count as normals do, unless they are so faint that the cost cannot feel them.
        strength = np.square(sample.gradients).sum() / 2 * cost.photometric + 1e-6 * count * cost.geometric
        colors = _agreement(levers, *sample.gradients) * cost.photometric / (strength or 1)
        resisted = resisted * (cost.geometric > 0) + colors
    shares, modes = np.linalg.eigh(unit_motions.T @ resisted @ unit_motions)
    weak = modes[:, shares < weak_share].T
    if not len(weak):
        return shares, None
    return shares, Weakness(weak @ unit_motions.T, weak @ np.linalg.pinv(unit_motions), bool((sizes < 1e-9).any()))


def _collinear(points: np.ndarray) -> bool:
    offsets = points - points[:, :1]
    (xx, xy, xz), (_, yy, yz), (_, _, zz) = (offsets @ offsets.T).tolist()
    return xx * yy + xx * zz + yy * zz - xy * xy - xz * xz - yz * yz <= 1e-10 * (xx + yy + zz) ** 2


def _agreement(levers: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The symmetric part of Σ J_oursᵀ J_theirs, where J = [lever × vector, vector]."""
    left, right = (np.array([*costs.cross(levers, vectors), *vectors]) for vectors in (ours, theirs))
    product = left @ right.T
    return (product + product.T) / 2


def name_directions(twists: np.ndarray, pivot: np.ndarray, radius: float) -> np.ndarray:
    """Restate weak twists as unit rows about the origin: first the pure slides, then the turns."""
    scale = units(radius)
    span = np.linalg.svd(twists / scale, full_matrices=False)[2]
    mixing, turning, _ = np.linalg.svd(span[:, :3])
    count = np.count_nonzero(turning > 0.1)  # a turn about an axis ten radii away passes for a slide
    rows = mixing.T @ span * scale
    slides = _aligned(rows[count:], slice(3, 6))
    slides[:, :3] = 0
    slides /= np.linalg.norm(slides, axis=1, keepdims=True)
    turns = _aligned(rows[:count], slice(0, 3)) @ rigid.shift_pivot(-pivot).T
    turns -= turns @ np.linalg.pinv(slides) @ slides
    return np.concatenate([slides, turns / np.linalg.norm(turns, axis=1, keepdims=True)]) + 0.0


def _aligned(rows: np.ndarray, part: slice) -> np.ndarray:
    """Mix the rows so that these three columns of them are orthonormal, and lie as near to the axes as they can."""
    if not len(rows):
        return rows
    span = np.linalg.svd(rows[:, part], full_matrices=False)[2]
    axes = np.sort(np.argsort(-(span**2).sum(0))[: len(rows)])
    left, _, right = np.linalg.svd(span[:, axes].T)
    return left @ right @ span @ np.linalg.pinv(rows[:, part]) @ rows
