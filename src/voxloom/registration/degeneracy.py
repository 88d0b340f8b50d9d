"""Finds the motions that the matched surfaces do not resist.

A twist moves each matched point. What counts is the share of that motion, in squares, that goes along the
surface's normal: 0 for sliding along a corridor, 1/3 for any shift in a cube. A share has no unit and no origin.
Noise in estimated normals would give every twist some share, so the motion along the source's normal is
multiplied by that along the target's: the noise in the two is independent, and averages out.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from voxloom.registration import costs, rigid
from voxloom.registration.correspondences import Level, Sample
from voxloom.registration.icp import Loop, State
from voxloom.registration.options import Robust
from voxloom.registration.solver import Constraints, units
from voxloom.registration.surface import NEIGHBORS, Surface, from_host, to_host
from voxloom.registration.system import Cost

_WEAK_SHARE = 0.005
_DOUBTFUL_SHARE = 0.04
_RING_SHARE = 0.1  # about the most that scan rings fake
_FACING = 0.7  # the least cosine between a slide and a normal that faces it. Rings seldom tilt one so far


@dataclass(frozen=True)
class Weakness:
    """Weak twists about a pivot.

    Attributes:
        twists: (n, 6).
        held: (n, 6): a step that is orthogonal to these rows has no part along the twists.
        collinear: Whether some twist moves no point at all.
    """

    twists: np.ndarray
    held: np.ndarray
    collinear: bool


def correct_slides(sample: Sample, constraints: Constraints) -> tuple[np.ndarray, np.ndarray]:
    """Where little resists a slide, let the surfaces that face it decide how far the pose goes along it.

    A scanner's rings move with it, and so hold the pose at no motion against the few real features, such as pillars.
    Returns the pose, and (n, 6): the slides along which it has been moved.
    """
    pose, twists = sample.pose, np.eye(6)
    if len(sample) < 100 or sample.plane is not None or sample.gradients is not None:
        return pose, twists[:0]
    (ours, theirs), free = sample.normals, [axis not in constraints.locks for axis in range(3, 6)]
    agreement = (ours @ theirs.T + theirs @ ours.T) / (2 * len(sample))
    shares, slides = np.linalg.eigh(np.where(np.outer(free, free), agreement, np.eye(3)))
    twists[3:, 3:] = slides.T
    corrected = []
    for row, share in enumerate(shares.tolist(), 3):
        if _WEAK_SHARE <= share < _RING_SHARE:
            only = replace(constraints, held=np.delete(twists, row, 0))
            if (slid := _slide_to_features(sample.level, pose, twists[row, 3:], only)) is not None:
                pose = slid
                corrected.append(row)
    return pose, twists[corrected]


def _slide_to_features(level: Level, pose: np.ndarray, slide: np.ndarray, only: Constraints) -> np.ndarray | None:
    """Register the surfaces that face a slide, along it alone. Returns None unless that plainly mends their fit."""
    source, target = level.source.facing(slide @ pose[:3, :3], _FACING), level.target.facing(slide, _FACING)
    if min(len(source), len(target)) < 30:
        return None
    features = Level(source, target, level.size, level.max_distance, max(level.first_distance, 3 * level.max_distance))
    loop = Loop(Cost(costs.POINT_TO_PLANE, Robust(costs.GEMAN_MCCLURE)), max_iterations=20)
    slid = loop.refine(State(pose), only, features).pose
    before, after = features.sample(pose), features.sample(slid)
    if after.count < 30 or abs(slide @ (slid - pose)[:3, 3]) < 0.7 * np.median(after.gaps):
        return None
    fits = [each.stride * np.maximum(level.size - each.gaps, 0).sum() for each in (before, after)]
    return slid if fits[1] > fits[0] else None


def find_weakness(cost: Cost, sample: Sample, pivot: np.ndarray, basis: np.ndarray) -> Weakness | None:
    """The weak twists among combinations of the columns of `basis`. A small sample will do to rule them out."""
    if not (_analyse(cost, sample, pivot, basis)[0] < _DOUBTFUL_SHARE).any():
        return None
    sample = sample.resized(3072)
    shares, weakness = _analyse(cost, sample, pivot, basis)
    if len(sample) and sample.plane is None and ((shares >= _WEAK_SHARE) & (shares < _RING_SHARE)).any():
        trusted = _well_sampled(sample.level.target, sample.partners.T, sample.normals[1].T)
        weakness = _analyse(cost, sample, pivot, basis, trusted)[1]
    return weakness


def slide_was_needed(method: int, level: Level, slid: np.ndarray, held: np.ndarray) -> bool:
    """Whether a pose that kept off the weak twists fits plainly worse, as it does where a few posts fix the pose."""
    free, bound = (
        Sample(level, level.match(pose, math.inf), len(level.source), pose, size=8192) for pose in (slid, held)
    )
    if method == costs.POINT_TO_POINT:  # which needs no surfaces, and serves for flat scans and landmarks too
        ours, theirs = (np.quantile(sample.distances, (0.5, 0.7)) for sample in (free, bound))
        return bool((theirs > 2 * ours + 1e-3 * level.size).any())

    def mended(after: Sample, before: Sample) -> int:
        # A point that only hangs over the end of a surface is not off it.
        off = before.gaps > np.maximum(level.size, 0.7 * before.distances)
        return int(np.count_nonzero(off & (after.gaps < 0.5 * level.size)))

    return mended(free, bound) >= 10 + 3 * mended(bound, free)


def _analyse(
    cost: Cost, sample: Sample, pivot: np.ndarray, basis: np.ndarray, trusted: np.ndarray | float = 1.0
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
    weak = modes[:, shares < _WEAK_SHARE].T
    if not len(weak):
        return shares, None
    return shares, Weakness(weak @ unit_motions.T, weak @ np.linalg.pinv(unit_motions), bool((sizes < 1e-9).any()))


def _collinear(points: np.ndarray) -> bool:
    offsets = points - points[:, :1]
    (xx, xy, xz), (_, yy, yz), (_, _, zz) = (offsets @ offsets.T).tolist()
    return xx * yy + xx * zz + yy * zz - xy * xy - xz * xz - yz * yz <= 1e-10 * (xx + yy + zz) ** 2


def _well_sampled(surface: Surface, points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Whether each point's neighbours are close or form a flat patch, and three times as many face the same way.

    Far from a LiDAR, or in a corner, they lie along one ring. Normals there are wrong, and alike in both scans.
    """
    rows = surface.nearest(from_host(points, surface.points, same_type=True), min(3 * NEIGHBORS, len(surface)))
    patches = to_host(surface.points[rows]) - points[:, None]
    reach = np.linalg.norm(patches[:, :NEIGHBORS][:, -1], axis=1)
    near, wide = (
        part.swapaxes(-1, -2) @ part - np.einsum("ij,ik->ijk", *[np.ones(part.shape[1]) @ part] * 2) / part.shape[1]
        for part in (patches[:, :NEIGHBORS], patches)
    )
    thickness, width, length = np.linalg.eigvalsh(near).T
    flat = (thickness < 0.1 * width) & (width > 0.1 * length)
    cosines = (np.linalg.eigh(wide)[1][:, :, 0] * normals).sum(1)
    return ((reach <= 2 * np.quantile(reach, 0.25)) | flat) & (np.abs(cosines) > 0.95)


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
