"""The legacy ICP functions, and the evaluation of a pose."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from voxloom.compat.open3d import _icp
from voxloom.compat.open3d.pipelines.registration import _estimators
from voxloom.compat.open3d.pipelines.registration._problems import Problem, as_problem, pairs_like
from voxloom.registration.system import pose_graph_information


@dataclass
class RegistrationResult:
    """The pose and its fit. `correspondence_set` (n, 2) pairs source rows with target rows."""

    transformation: np.ndarray = field(default_factory=lambda: np.eye(4), repr=False)
    fitness: float = 0.0
    inlier_rmse: float = 0.0
    correspondence_set: Any = field(default_factory=lambda: np.zeros((0, 2), np.int32), repr=False)


def as_result(fit: _icp.Fit, source: Any) -> RegistrationResult:
    rows = np.flatnonzero(fit.matches >= 0)
    pairs = pairs_like(source, np.column_stack([rows, fit.matches[rows]]))
    return RegistrationResult(fit.pose, fit.fitness, fit.rmse, pairs)


def _evaluated(caller: str, source: Any, target: Any, distance: float, transformation: Any) -> tuple[_icp.Fit, Problem]:
    problem = as_problem(caller, _estimators.TransformationEstimationPointToPoint(), source, target, distance)
    pose = _icp.as_transformation(caller, transformation)
    if not distance > 0:
        return problem.fit(pose, np.full(len(problem.source), -1, np.int32)), problem
    return problem.match(pose, distance), problem


def evaluate_registration(
    source: Any, target: Any, max_correspondence_distance: float, transformation: Any = None
) -> RegistrationResult:
    """Measure how well a transformation, by default the identity, aligns two clouds."""
    fit, _ = _evaluated("evaluate_registration", source, target, max_correspondence_distance, transformation)
    return as_result(fit, source)


def get_information_matrix_from_point_clouds(
    source: Any, target: Any, max_correspondence_distance: float, transformation: Any
) -> np.ndarray:
    """Return the 6 x 6 weight of a pose-graph edge, rotation first."""
    caller = "get_information_matrix_from_point_clouds"
    fit, problem = _evaluated(caller, source, target, max_correspondence_distance, transformation)
    return pose_graph_information(problem.target, fit.matches)


def registration_icp(
    source: Any,
    target: Any,
    max_correspondence_distance: float,
    init: Any = None,
    estimation_method: Any = None,
    criteria: Any = None,
) -> RegistrationResult:
    """Run ICP, by default point to point from the identity."""
    caller, distance = "registration_icp", _icp.checked_distance(max_correspondence_distance)
    estimation = estimation_method or _estimators.TransformationEstimationPointToPoint()
    problem = as_problem(caller, estimation, source, target, distance)
    fit = problem.match(_icp.as_transformation(caller, init), distance)
    for fit, _ in problem.iterate(fit, distance, criteria or _icp.ICPConvergenceCriteria()):  # noqa: B007, B020
        pass
    return as_result(fit, source)


def _with_default(name: str, estimator: type, summary: str) -> Any:
    def function(
        source: Any,
        target: Any,
        max_correspondence_distance: float,
        init: Any = None,
        estimation_method: Any = None,
        criteria: Any = None,
    ) -> RegistrationResult:
        estimation = estimation_method or estimator()
        return registration_icp(source, target, max_correspondence_distance, init, estimation, criteria)

    function.__name__, function.__qualname__, function.__doc__ = name, name, summary
    return function


registration_colored_icp = _with_default(
    "registration_colored_icp",
    _estimators.TransformationEstimationForColoredICP,
    "Run coloured ICP. Both clouds need colours, and the target needs normals.",
)
registration_generalized_icp = _with_default(
    "registration_generalized_icp",
    _estimators.TransformationEstimationForGeneralizedICP,
    "Run GICP on each cloud's covariances, or else its normals, or else normals from 20 neighbours.",
)
registration_symmetric_icp = _with_default(
    "registration_symmetric_icp",
    _estimators.TransformationEstimationSymmetric,
    "Run symmetric ICP. Both clouds need normals.",
)
