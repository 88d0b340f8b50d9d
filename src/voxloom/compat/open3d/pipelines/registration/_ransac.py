"""RANSAC, a batch of samples at a time."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxloom.compat.open3d import _icp
from voxloom.compat.open3d.pipelines.registration._calls import RegistrationResult, as_result
from voxloom.compat.open3d.pipelines.registration._checkers import keep_lengths, passing
from voxloom.compat.open3d.pipelines.registration._estimators import TransformationEstimationPointToPoint
from voxloom.compat.open3d.pipelines.registration._features import correspondences_from_features
from voxloom.compat.open3d.pipelines.registration._problems import as_problem, pairs_like, usable_pairs
from voxloom.neighbors import PointIndex
from voxloom.registration import rigid

_PROBES = 256  # source points by which the poses of a batch are ranked
_FINALISTS = 8  # the best of them, which are then scored on every point


@dataclass
class RANSACConvergenceCriteria:
    """RANSAC stops after so many samples, or once it is this sure to have drawn one of true pairs alone."""

    max_iteration: int = 100_000
    confidence: float = 0.999


def registration_ransac_based_on_feature_matching(
    source: Any,
    target: Any,
    source_feature: Any,
    target_feature: Any,
    mutual_filter: bool,
    max_correspondence_distance: float,
    estimation_method: Any = None,
    ransac_n: int = 3,
    checkers: Any = (),
    criteria: Any = None,
) -> RegistrationResult:
    """Pair each source point with the target point whose feature is nearest, and run RANSAC on those pairs."""
    pairs = correspondences_from_features(source_feature, target_feature, mutual_filter)
    settings = max_correspondence_distance, estimation_method, ransac_n, checkers, criteria
    return registration_ransac_based_on_correspondence(source, target, pairs, *settings)


def registration_ransac_based_on_correspondence(
    source: Any,
    target: Any,
    corres: Any,
    max_correspondence_distance: float,
    estimation_method: Any = None,
    ransac_n: int = 3,
    checkers: Any = (),
    criteria: Any = None,
) -> RegistrationResult:
    """Fit poses to random samples of `ransac_n` pairs, and keep the one that matches most of the source."""
    caller, distance, criteria = "RANSAC", max_correspondence_distance, criteria or RANSACConvergenceCriteria()
    estimation = estimation_method or TransformationEstimationPointToPoint()
    problem = as_problem(caller, TransformationEstimationPointToPoint(), source, target, distance)
    moving, fixed = problem.source, problem.target
    pairs = usable_pairs(caller, corres, moving, fixed)
    if not (3 <= ransac_n <= len(pairs) and distance > 0):
        return RegistrationResult()
    random, index = np.random.default_rng(0), PointIndex(fixed.points)
    probes = random.permutation(moving.points)[:_PROBES]
    ours, theirs = moving.points[pairs[:, 0]], fixed.points[pairs[:, 1]]

    def checked_poses(samples: np.ndarray) -> np.ndarray:
        for checker in checkers:
            if hasattr(checker, "similarity_threshold"):  # which needs no pose, and saves fitting most
                samples = samples[keep_lengths(moving, fixed, samples, checker.similarity_threshold)]
        if hasattr(estimation, "with_scaling"):
            corners = moving.points[samples[..., 0]], fixed.points[samples[..., 1]]
            poses = rigid.fit(*corners, scaling=estimation.with_scaling)
        else:
            fitted = [estimation.compute_transformation(source, target, pairs_like(source, each)) for each in samples]
            poses = np.reshape(fitted, (-1, 4, 4))
        for checker in checkers:
            if (kept := passing(checker, moving, fixed, samples, poses)) is None:
                each = zip(samples, poses)
                kept = np.array([checker.Check(source, target, pairs_like(source, s), p) for s, p in each], bool)
            samples, poses = samples[kept], poses[kept]
        return poses

    best: _icp.Fit | None = None
    drawn, needed = 0, criteria.max_iteration
    while drawn < needed:
        size = min(needed - drawn, drawn + 256, 8192)  # batches double, as an easy problem needs few samples
        drawn += size
        poses = checked_poses(pairs[random.integers(len(pairs), size=(size, ransac_n))])
        placed = rigid.moved_rows(poses, probes)
        hits = index.knn(placed.reshape(-1, 3), 1, max_distance=distance).indices.reshape(placed.shape[:2]) >= 0
        for pose in poses[np.argsort(-hits.sum(1), kind="stable")[:_FINALISTS]]:
            fit = problem.match(pose, distance)
            if (fit.fitness, -fit.rmse) > ((0, 0) if best is None else (best.fitness, -best.rmse)):
                best = fit
                true_share = np.mean(np.linalg.norm(rigid.moved_rows(pose, ours) - theirs, axis=1) < distance)
                needed = _samples_needed(true_share**ransac_n, criteria)
    return RegistrationResult() if best is None else as_result(best, source)


def _samples_needed(chance: float, criteria: Any) -> int:
    """After how many samples a good one has been drawn, given the chance that one is."""
    if criteria.confidence >= 1 or not chance:
        return criteria.max_iteration
    tries = math.log1p(-criteria.confidence) / math.log1p(-min(chance, 0.999))
    return math.ceil(min(tries, criteria.max_iteration))
