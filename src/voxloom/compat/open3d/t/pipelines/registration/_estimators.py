"""The tensor estimators, which choose the cost of ICP and take single steps."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from voxloom.compat.open3d import _icp
from voxloom.compat.open3d.t.pipelines.registration._clouds import as_array, for_caller, surfaces
from voxloom.compat.open3d.t.pipelines.registration.robust_kernel import RobustKernel
from voxloom.frameworks import framework_of
from voxloom.frameworks.checks import check_same_rows
from voxloom.registration import costs
from voxloom.registration.steps import as_matches
from voxloom.registration.system import Cost
from voxloom.runtime.dispatch import Buffer


def cost_of(estimation: Any) -> Cost:
    kernel = getattr(estimation, "kernel", None) or RobustKernel()
    name = kernel.type.name
    return _icp.cost_of(estimation, _icp.robust_weight(name, kernel.scaling_parameter, kernel.shape_parameter))


class TransformationEstimation:
    """Finds a step from correspondences: (N,) or (N, 1) target rows, with -1 for a source point that has none."""

    def compute_transformation(
        self, source: Any, target: Any, correspondences: Any, current_transform: Any = None, iteration: int = 0
    ) -> Any:
        """Return the 4 x 4 step for clouds as they stand. As in Open3D, the last two arguments have no effect."""
        problem, matches = self._problem("compute_transformation", source, target, correspondences)
        fit = problem.fit(np.eye(4), matches)
        if not fit.system.count and problem.cost.method != costs.SYMMETRIC:
            raise RuntimeError("compute_transformation: every correspondence is -1. Pass at least one pair.")
        return for_caller(problem.update(fit) if fit.system.count else np.eye(4), source)

    def compute_rmse(self, source: Any, target: Any, correspondences: Any) -> float:
        """Return the root mean square of this estimator's residuals."""
        problem, matches = self._problem("compute_rmse", source, target, correspondences)
        return problem.rms_residual(matches)

    def _problem(self, caller: str, source: Any, target: Any, correspondences: Any) -> tuple[_icp.Problem, Buffer]:
        cost, (moving, fixed) = cost_of(self), surfaces(caller, source, target)
        _icp.check_attributes(cost, moving, fixed)
        if cost.method == costs.COLORED:
            if fixed.known_gradients is None:
                raise RuntimeError(f"{caller}: target has no color_gradients. Call target.estimate_color_gradients().")
            moving = moving.without_gradients()
        rows = as_array(correspondences)
        matches = as_matches(caller, framework_of(rows).reshape(rows, (-1,)), fixed)
        check_same_rows(caller, "correspondences", matches, "source", moving.points)
        return _icp.Problem(cost, moving, fixed), matches


@dataclass
class TransformationEstimationPointToPoint(TransformationEstimation):
    """Minimises the distances between points."""


@dataclass
class TransformationEstimationPointToPlane(TransformationEstimation):
    """Minimises the distances along the target's normals."""

    kernel: RobustKernel = field(default_factory=RobustKernel)

    def compute_rmse(self, source: Any, target: Any, correspondences: Any) -> float:
        """Return Open3D's measure, which squares the three terms of (p − q) · n before it adds them."""
        problem, matches = self._problem("compute_rmse", source, target, correspondences)
        matched, fixed = matches >= 0, problem.target
        terms = (problem.source.points[matched] - fixed.points[matches[matched]]) * fixed.normals[matches[matched]]
        return math.sqrt(float((terms * terms).sum()) / max(len(terms), 1))


@dataclass
class TransformationEstimationSymmetric(TransformationEstimation):
    """Minimises the distances along the sum of both clouds' normals."""

    kernel: RobustKernel = field(default_factory=RobustKernel)


@dataclass
class TransformationEstimationForColoredICP(TransformationEstimation):
    """Minimises distances along the normals and differences of intensity. A weight outside [0, 1] means the default."""

    lambda_geometric: Any = _icp.DEFAULT_LAMBDA
    kernel: RobustKernel = field(default_factory=RobustKernel)

    def __post_init__(self) -> None:
        _icp.finish_colored(self)
