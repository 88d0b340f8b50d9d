"""Finds the motions that the matched surfaces do not resist.

A twist moves each matched point. What counts is the share of that motion, in squares, that goes along the
surface's normal: 0 for sliding along a corridor, 1/3 for any shift in a cube. A share has no unit and no origin.
Noise in estimated normals would give every twist some share, so the motion along the source's normal is
multiplied by that along the target's: the noise in the two is independent, and averages out.
"""

from dataclasses import dataclass

import numpy as np

from voxloom.frameworks import framework_of
from voxloom.neighbors import PointIndex
from voxloom.registration import costs, rigid
from voxloom.registration.inputs import to_host
from voxloom.registration.samples import Sample
from voxloom.registration.surface import NEIGHBORS, Surface
from voxloom.registration.system import Cost
from voxloom.registration.updates import units

_WEAK_SHARE = 0.005
_DOUBTFUL_SHARE = 0.03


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


def find_weakness(cost: Cost, sample: Sample, target: Surface, pivot: np.ndarray, basis: np.ndarray) -> Weakness:
    """Look for weak twists among combinations of the columns of `basis`."""
    levers, count = sample.points - pivot[:, None], max(len(sample), 1)
    motion, spread = np.eye(6), levers @ levers.T / count
    motion[:3, :3], motion[:3, 3:] = np.eye(3) * spread.trace() - spread, rigid.skew(levers.sum(1) / count)
    motion[3:, :3] = motion[:3, 3:].T
    # A twist that moves no point, such as a line's turn about itself, gets a share of 0, not of 0 / 0.
    sizes, axes = np.linalg.eigh(basis.T @ motion @ basis)
    unit_motions = basis @ axes / np.sqrt(sizes + 1e-9)

    def shares_and_twists(trusted: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        resisted = _agreement(levers, sample.normals[0] * trusted, sample.normals[1]) / count
        if sample.gradients is not None:
            # Colour gradients count as normals do, unless they are so faint that the cost cannot feel them.
            strength = np.square(sample.gradients).sum() / 2 * cost.photometric + 1e-6 * count * cost.geometric
            colors = _agreement(levers, *sample.gradients) * cost.photometric / (strength or 1)
            resisted = resisted * (cost.geometric > 0) + colors
        shares, modes = np.linalg.eigh(unit_motions.T @ resisted @ unit_motions)
        return shares, unit_motions @ modes

    shares, twists = shares_and_twists(1.0)
    if len(sample) and ((shares >= _WEAK_SHARE) & (shares < _DOUBTFUL_SHARE)).any():
        shares, twists = shares_and_twists(_well_sampled(target, sample.partners.T))
    weak = twists[:, shares < _WEAK_SHARE].T
    dual = np.linalg.pinv(unit_motions) if len(weak) else unit_motions.T
    return Weakness(weak, weak @ dual.T @ dual, bool((sizes < 1e-9).any()))


def _well_sampled(target: Surface, points: np.ndarray) -> np.ndarray:
    """Whether the neighbours of each of these target points are close, or else form a flat patch.

    Far from a LiDAR they are neither, but lie along one ring. Normals there are wrong, and alike in both scans.
    """
    glue = framework_of(target.points)
    queries = glue.astype(glue.from_buffer(np.ascontiguousarray(points), target.points), glue.dtype(target.points))
    found = PointIndex(target.points).knn(queries, min(NEIGHBORS, len(target)))
    patches, reach = to_host(target.points[found.indices]), to_host(found.distances[:, -1])
    patches -= patches.mean(1, keepdims=True)
    thickness, width, length = np.linalg.eigvalsh(patches.swapaxes(1, 2) @ patches).T
    return (reach <= 2 * np.quantile(reach, 0.25)) | ((thickness < 0.1 * width) & (width > 0.1 * length))


def _agreement(levers: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The symmetric part of Σ J_oursᵀ J_theirs, where J = [lever × vector, vector]."""
    left, right = (np.array([*costs.cross(levers, vectors), *vectors]) for vectors in (ours, theirs))
    product = left @ right.T
    return (product + product.T) / 2


def name_directions(twists: np.ndarray, pivot: np.ndarray, radius: float) -> np.ndarray:
    """Restate weak twists as unit rows about the origin: first the pure slides, then the turns."""
    if not len(twists):
        return np.zeros((0, 6))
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
