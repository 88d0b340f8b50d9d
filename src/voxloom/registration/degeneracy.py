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
from voxloom.registration.solver import units
from voxloom.registration.surface import NEIGHBORS, Surface, from_host, to_host
from voxloom.registration.system import Cost, System
from voxloom.runtime.dispatch import Buffer

_WEAK_SHARE = 0.005
_DOUBTFUL_SHARE = 0.04
_RING_SHARE = 0.1  # about the most that scan rings fake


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


def without_rings(level: Level, sample: Sample) -> Level | None:
    """The level without the source's badly sampled points, if little but those resists some slide.

    They move with the scanner, and so hold the pose at no motion against the few real features, such as pillars.
    """
    if len(sample) < 100 or sample.plane is not None or sample.gradients is not None:
        return None
    ours, theirs = sample.normals
    shares, slides = np.linalg.eigh((ours @ theirs.T + theirs @ ours.T) / (2 * len(sample)))
    if not _WEAK_SHARE <= shares[0] < _RING_SHARE:
        return None
    resistance = (slides[:, 0] @ ours) * (slides[:, 0] @ theirs)
    most = np.argsort(-resistance)[:24]
    rows = np.r_[most, : len(sample) : len(sample) // 40]
    trusted = _well_sampled(level.target, sample.partners.T[rows], theirs.T[rows])
    # Among trees few points pass, and rings are not why.
    if trusted[24:].mean() < 0.65 or resistance[most] @ trusted[:24] > 0.4 * resistance[most].sum():
        return None
    source, rows = level.source, np.arange(0, len(level.source), len(level.source) // 8192 | 1)
    points, normals = (to_host(part[from_host(rows, part)]) for part in (source.points, source.normals))
    kept = from_host(rows[_well_sampled(source, points, normals)], source.points)
    cleaned = Surface(source.points[kept], normals=source.normals[kept]) if len(kept) else source
    return replace(level, source=cleaned, first_distance=max(level.first_distance, 3 * level.max_distance))


def is_doubtful(cost: Cost, sample: Sample, pivot: np.ndarray, basis: np.ndarray) -> bool:
    """Whether some combination of the twists in the columns of `basis` may be weak. A small sample will do."""
    return bool((_analyse(cost, sample, pivot, basis)[0] < _DOUBTFUL_SHARE).any())


def find_weakness(
    cost: Cost, level: Level, matches: Buffer, pose: np.ndarray, system: System, basis: np.ndarray
) -> Weakness | None:
    """Look closely for weak twists."""
    sample = Sample(level, matches, system.count, pose, cost.method == costs.COLORED, 3072)
    shares, weakness = _analyse(cost, sample, system.pivot, basis)
    if len(sample) and sample.plane is None and ((shares >= _WEAK_SHARE) & (shares < _RING_SHARE)).any():
        shares, weakness = _analyse(
            cost, sample, system.pivot, basis, _well_sampled(level.target, sample.partners.T, sample.normals[1].T)
        )
    return weakness


def slide_was_needed(method: int, level: Level, slid: np.ndarray, held: np.ndarray) -> bool:
    """Whether a pose that kept off the weak twists fits plainly worse, as it does where a few posts fix the pose."""
    free, bound = (
        Sample(level, level.match(pose, math.inf), len(level.source), pose, size=8192) for pose in (slid, held)
    )
    if method == costs.POINT_TO_POINT:  # which needs no surfaces, and serves for flat scans and landmarks too
        ours, theirs = (np.quantile(sample.distances(), (0.5, 0.7)) for sample in (free, bound))
        return bool((theirs > 2 * ours + 1e-3 * level.size).any())

    def mended(after: Sample, before: Sample) -> int:
        # A point that only hangs over the end of a surface is not off it.
        off = before.gaps() > np.maximum(level.size, 0.7 * before.distances())
        return int(np.count_nonzero(off & (after.gaps() < 0.5 * level.size)))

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
