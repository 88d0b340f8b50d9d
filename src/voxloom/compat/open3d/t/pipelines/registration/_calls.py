"""The tensor ICP functions, and the evaluation of a pose."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from itertools import pairwise
from typing import Any

import numpy as np

from voxloom.compat.open3d import _icp
from voxloom.compat.open3d.t.pipelines.registration._clouds import as_numpy, downsampled, for_caller, surfaces
from voxloom.compat.open3d.t.pipelines.registration._estimators import (
    TransformationEstimationPointToPoint,
    TransformationEstimationSymmetric,
    cost_of,
)
from voxloom.frameworks import framework_of
from voxloom.registration import costs
from voxloom.registration.surface import Surface
from voxloom.registration.system import Cost, pose_graph_information


def _as_tensor(array: np.ndarray) -> Any:
    """An Open3D tensor, or where Open3D is not installed, the array."""
    try:
        return import_module("open3d").core.Tensor(array)
    except ImportError:
        return array


@dataclass
class RegistrationResult:
    """The pose and its fit. `correspondence_set` (N, 1) is for the finest downsampled clouds, with -1 for no match."""

    transformation: Any = field(default_factory=lambda: _as_tensor(np.eye(4)), repr=False)
    fitness: float = 0.0
    inlier_rmse: float = 0.0
    correspondence_set: Any = field(default_factory=lambda: _as_tensor(np.zeros((0, 1), np.int64)), repr=False)
    converged: bool = False
    num_iterations: int = 0


def _result(fit: _icp.Fit, source: Any, converged: bool = False, iterations: int = 0) -> RegistrationResult:
    pose = fit.pose if fit.system.count else np.eye(4)
    rows = for_caller(framework_of(fit.matches).astype(fit.matches[:, None], "int64"), source, on_device=True)
    return RegistrationResult(for_caller(pose, source), fit.fitness, fit.rmse, rows, converged, iterations)


def _evaluated(caller: str, source: Any, target: Any, distance: float, transformation: Any) -> tuple[_icp.Fit, Surface]:
    moving, fixed = surfaces(caller, source, target)
    pose = _icp.as_transformation(caller, as_numpy(transformation))
    problem = _icp.Problem(Cost(costs.POINT_TO_POINT), moving, fixed)
    return problem.match(pose, _icp.checked_distance(distance)), fixed


def evaluate_registration(
    source: Any, target: Any, max_correspondence_distance: float, transformation: Any = None
) -> RegistrationResult:
    """Measure how well a transformation, by default the identity, aligns two clouds."""
    fit, _ = _evaluated("evaluate_registration", source, target, max_correspondence_distance, transformation)
    return _result(fit, source)


def get_information_matrix(source: Any, target: Any, max_correspondence_distance: float, transformation: Any) -> Any:
    """Return the 6 x 6 weight of a pose-graph edge, rotation first."""
    fit, fixed = _evaluated("get_information_matrix", source, target, max_correspondence_distance, transformation)
    if not fit.system.count:
        raise RuntimeError("get_information_matrix: no points match. Raise max_correspondence_distance.")
    return for_caller(pose_graph_information(fixed, fit.matches), source)


def icp(
    source: Any,
    target: Any,
    max_correspondence_distance: float,
    init_source_to_target: Any = None,
    estimation_method: Any = None,
    criteria: Any = None,
    voxel_size: float = -1.0,
    callback_after_iteration: Callable[[dict[str, Any]], object] | None = None,
) -> RegistrationResult:
    """Run ICP, by default point to point from the identity. A positive `voxel_size` downsamples first."""
    levels = [voxel_size], [criteria or _icp.ICPConvergenceCriteria()], [max_correspondence_distance]
    return multi_scale_icp(source, target, *levels, init_source_to_target, estimation_method, callback_after_iteration)


def registration_symmetric_icp(
    source: Any,
    target: Any,
    max_correspondence_distance: float,
    init_source_to_target: Any = None,
    estimation_method: Any = None,
    criteria: Any = None,
) -> RegistrationResult:
    """Run symmetric ICP. Both clouds need normals."""
    estimation = estimation_method or TransformationEstimationSymmetric()
    return icp(source, target, max_correspondence_distance, init_source_to_target, estimation, criteria)


def multi_scale_icp(
    source: Any,
    target: Any,
    voxel_sizes: Sequence[float],
    criteria_list: Sequence[Any],
    max_correspondence_distances: Sequence[float],
    init_source_to_target: Any = None,
    estimation_method: Any = None,
    callback_after_iteration: Callable[[dict[str, Any]], object] | None = None,
) -> RegistrationResult:
    """Run ICP from coarse to fine. Voxel sizes strictly decrease; the last may be 0 or less, to keep every point."""
    caller = "icp"
    sizes, distances = list(map(float, voxel_sizes)), list(map(_icp.checked_distance, max_correspondence_distances))
    if not 0 < len(sizes) == len(criteria_list) == len(distances):
        raise RuntimeError(
            f"{caller}: there are {len(sizes)} voxel sizes, {len(criteria_list)} criteria and {len(distances)} "
            "distances. Pass one of each per level."
        )
    if not all(coarse > max(fine, 0) for coarse, fine in pairwise(sizes)):
        raise RuntimeError(f"{caller}: voxel_sizes is {sizes}. They must fall, and only the last may be 0 or less.")
    cost = cost_of(estimation_method or TransformationEstimationPointToPoint())
    moving, fixed = surfaces(caller, source, target)
    _icp.check_attributes(cost, moving, fixed)
    problems = _pyramid(cost, moving, fixed, sizes, distances[-1])
    pose = _icp.as_transformation(caller, as_numpy(init_source_to_target))

    iterations = 0
    for level, (problem, criteria, distance) in enumerate(zip(problems, criteria_list, distances)):
        fit, converged = problem.match(pose, distance), False
        steps = problem.iterate(fit, distance, criteria) if fit.system.count else ()
        for index, (fit, converged) in enumerate(steps):  # noqa: B007
            iterations += 1
            if not fit.system.count:
                break
            if callback_after_iteration is not None:
                counters = {"iteration_index": iterations - 1, "scale_index": level, "scale_iteration_index": index}
                values = {**counters, "fitness": fit.fitness, "inlier_rmse": fit.rmse, "transformation": fit.pose}
                callback_after_iteration({key: for_caller(np.array(value), source) for key, value in values.items()})
        if not fit.system.count:
            return _result(fit, source, False, iterations)
        pose = fit.pose
    return _result(fit, source, converged, iterations)


def _pyramid(cost: Cost, source: Surface, target: Surface, sizes: list[float], distance: float) -> list[_icp.Problem]:
    """Each level is made from the next finer one. Only what the cost reads is carried along."""
    colored = cost.method == costs.COLORED
    if not colored:
        source = Surface(source.points, normals=source.normals if cost.method == costs.SYMMETRIC else None)
        target = Surface(target.points, normals=None if cost.method == costs.POINT_TO_POINT else target.normals)
    else:
        source = source.without_gradients()
    problems: list[_icp.Problem] = []
    for size in reversed(sizes):
        if size > 0:
            source, target = downsampled(source, size), downsampled(target, size)
        if colored and target.known_gradients is None:
            target.known_gradients = target.fit_color_gradients(30, 4 * size if size > 0 else 2 * distance, ridge=1e-12)
        problems.insert(0, _icp.Problem(cost, source, target))
    return problems
