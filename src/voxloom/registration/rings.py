"""Keeps a LiDAR's scan rings from deciding a pose.

Where a point's neighbours lie along one ring, its normal is wrong, and alike in both scans. Rings move with the
scanner, so they pull the pose towards no motion. That matters along a slide that little else resists, as in a corridor.
"""

from dataclasses import dataclass, replace

import numpy as np

from voxloom.registration import costs
from voxloom.registration.correspondences import Level, Sample
from voxloom.registration.icp import Loop, State
from voxloom.registration.options import Robust
from voxloom.registration.solver import Constraints
from voxloom.registration.surface import NEIGHBORS, Surface, from_host, to_host
from voxloom.registration.system import Cost

FAKED_SHARES = (0.005, 0.1)
"""The shares of resistance, as `degeneracy` measures it, that may be the work of rings."""

_FACING = 0.7  # the least cosine between a slide and the normal of a feature
_SAMPLES = 512
_FEW_FEATURES = 30


@dataclass(frozen=True)
class Correction:
    """What the features, which are the well sampled points that face a weak slide, make of a pose.

    Attributes:
        slides: (n, 6): the twists along which they have moved it.
        featureless: Whether some weak slide has next to none.
    """

    pose: np.ndarray
    slides: np.ndarray
    featureless: bool = False


def correct_slides(sample: Sample, constraints: Constraints) -> Correction:
    """Where little resists a slide, let features such as pillars decide how far the pose goes along it."""
    pose, level, twists = sample.pose, sample.level, np.eye(6)
    # Rings can lock only scans that are taken from nearly one place, and those match nearly everywhere.
    apart = sample.count < max(100, 0.7 * len(level.source))
    if apart or sample.plane is not None or sample.gradients is not None:
        return Correction(pose, twists[:0])
    (ours, theirs), free = sample.normals, [axis not in constraints.locks for axis in range(3, 6)]
    agreement = (ours @ theirs.T + theirs @ ours.T) / (2 * len(sample))
    shares, slides = np.linalg.eigh(np.where(np.outer(free, free), agreement, np.eye(3)))
    twists[3:, 3:], corrected, featureless = slides.T, [], False
    for row in 3 + np.flatnonzero((shares >= FAKED_SHARES[0]) & (shares < FAKED_SHARES[1])):
        slide, only = twists[row, 3:], replace(constraints, held=np.delete(twists, row, 0))
        features, count = _features(level.source, slide @ pose[:3, :3])
        if count < _FEW_FEATURES:
            featureless = True
        elif (slid := _slide(replace(level, source=features), pose, slide, only)) is not None:
            pose = slid
            corrected.append(row)
    return Correction(pose, twists[corrected], featureless)


def _features(surface: Surface, slide: np.ndarray) -> tuple[Surface, int]:
    """An even sample of the features, and about how many there are in all."""
    facing = surface.facing(slide, _FACING)
    if not len(facing):
        return facing, 0
    stride = len(facing) // _SAMPLES + 1
    trusted = well_sampled(surface, to_host(facing.points[::stride]), to_host(facing.normals[::stride]))
    return facing[from_host(stride * np.flatnonzero(trusted), surface.points)], stride * int(trusted.sum())


def _slide(level: Level, pose: np.ndarray, slide: np.ndarray, only: Constraints) -> np.ndarray | None:
    """Register the features along a slide alone. Returns None unless that plainly mends their fit."""
    target = level.target.facing(slide, _FACING)
    if not len(target):
        return None
    level = replace(level, target=target, first_distance=max(level.first_distance, 3 * level.max_distance))
    loop = Loop(Cost(costs.POINT_TO_PLANE, Robust(costs.GEMAN_MCCLURE)), max_iterations=20)
    slid = loop.refine(State(pose), only, level).pose
    before, after = level.sample(pose), level.sample(slid)
    if len(after) < max(10, len(level.source) / 3):
        return None
    gap = np.median(after.gaps)
    if gap > 0.4 * level.size or abs(slide @ (slid - pose)[:3, 3]) < 1.25 * gap:
        return None
    fits = [np.maximum(level.size - each.gaps, 0).sum() for each in (before, after)]
    return slid if fits[1] > fits[0] else None


def well_sampled(surface: Surface, points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Whether each point's neighbours are close or form a flat patch, and three times as many face the same way."""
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
