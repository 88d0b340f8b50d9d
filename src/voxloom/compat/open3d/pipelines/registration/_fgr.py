"""Fast global registration (Zhou, Park and Koltun, 2016)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxloom.compat.open3d.pipelines.registration._calls import RegistrationResult, evaluate_registration
from voxloom.compat.open3d.pipelines.registration._checkers import keep_lengths
from voxloom.compat.open3d.pipelines.registration._features import correspondences_from_features
from voxloom.compat.open3d.pipelines.registration._problems import as_surface, usable_pairs
from voxloom.registration import costs, rigid
from voxloom.registration.options import Robust
from voxloom.registration.solver import gauss_newton
from voxloom.registration.surface import Surface
from voxloom.registration.system import Cost, linearize

_FEWEST_PAIRS = 10
_TRIALS = 100  # triples drawn per pair


@dataclass
class FastGlobalRegistrationOption:
    """Pairs are kept if they are in a triple whose sides agree to `tuple_scale`, and then weighted by Geman-McClure.

    With `decrease_mu`, its squared scale is divided by `division_factor` every fourth iteration, until it reaches
    `maximum_correspondence_distance`. Both count in the clouds' radius, unless `use_absolute_scale` is set.
    """

    division_factor: float = 1.4
    use_absolute_scale: bool = False
    decrease_mu: bool = False
    maximum_correspondence_distance: float = 0.025
    iteration_number: int = 64
    tuple_scale: float = 0.95
    maximum_tuple_count: int = 1000
    tuple_test: bool = True


def registration_fgr_based_on_feature_matching(
    source: Any, target: Any, source_feature: Any, target_feature: Any, option: Any = None
) -> RegistrationResult:
    """Pair the points whose features are each other's nearest, and fit a pose to those pairs robustly."""
    pairs = correspondences_from_features(source_feature, target_feature, True, 0)
    return registration_fgr_based_on_correspondence(source, target, pairs, option)


def registration_fgr_based_on_correspondence(
    source: Any, target: Any, corres: Any, option: Any = None
) -> RegistrationResult:
    """Fit a pose to pairs of which many may be false. Given too few, it only lays one centroid on the other."""
    caller, option = "FGR", option or FastGlobalRegistrationOption(decrease_mu=True)
    moving, fixed = as_surface(caller, "source", source), as_surface(caller, "target", target)
    pairs = usable_pairs(caller, corres, moving, fixed)
    clouds = [cloud.points[np.isfinite(cloud.points).all(1)] for cloud in (moving, fixed)]
    if not all(map(len, clouds)):
        raise RuntimeError(f"{caller}: the source or the target has no points. Pass clouds that have.")
    centers = [points.mean(0) for points in clouds]
    radius = max(np.linalg.norm(points - center, axis=1).max() for points, center in zip(clouds, centers))
    if option.tuple_test:
        pairs = _in_similar_triples(moving, fixed, pairs, option)

    # As in Open3D, it is the target that moves, by linearised steps. Exact fits can end in another minimum.
    pose, pivot = rigid.placed(np.eye(3), centers[1], centers[0]), centers[0]
    paired, matches = Surface(fixed.points[pairs[:, 1]]), pairs[:, 0].astype(np.int32)
    mu = unit = 1.0 if option.use_absolute_scale or not radius else radius
    for iteration in range(option.iteration_number if len(pairs) >= _FEWEST_PAIRS else 0):
        cost = Cost(costs.POINT_TO_POINT, Robust(costs.GEMAN_MCCLURE, math.sqrt(mu) * unit))
        twist = gauss_newton(linearize(cost, paired, moving, matches, pose, pivot), np.eye(6))
        pose = rigid.placed(rigid.from_euler(twist[:3]), pivot, pivot + twist[3:]) @ pose
        if option.decrease_mu and iteration % 4 == 0 and mu > option.maximum_correspondence_distance:
            mu /= option.division_factor
    return evaluate_registration(source, target, option.maximum_correspondence_distance, np.linalg.inv(pose))


def _in_similar_triples(source: Surface, target: Surface, pairs: np.ndarray, option: Any) -> np.ndarray:
    """The pairs of random triples that have about the same shape in both clouds, once for each such triple."""
    random, found = np.random.default_rng(0), np.zeros((0, 3, 2), int)
    for _ in range(_TRIALS):
        if len(found) < option.maximum_tuple_count:
            drawn = random.integers(len(pairs) or 1, size=(len(pairs), 3))
            triples = pairs[drawn[(drawn != np.roll(drawn, 1, 1)).all(1)]]
            found = np.concatenate([found, triples[keep_lengths(source, target, triples, option.tuple_scale)]])
    return found[: option.maximum_tuple_count].reshape(-1, 2)
