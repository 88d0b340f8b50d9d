"""The legacy estimators, which choose the cost of ICP and take single steps."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from voxloom.compat.open3d import _icp
from voxloom.compat.open3d.pipelines.registration._losses import L2Loss, RobustKernel
from voxloom.compat.open3d.pipelines.registration._problems import Problem, as_problem


class TransformationEstimation:
    """Finds a step from correspondences: (n, 2) pairs of a source row and a target row."""

    def compute_transformation(self, source: Any, target: Any, corres: Any) -> np.ndarray:
        """Return the 4 x 4 step for clouds as they stand."""
        problem, matches = self._problem("compute_transformation", source, target, corres)
        return problem.update(problem.fit(np.eye(4), matches))

    def compute_rmse(self, source: Any, target: Any, corres: Any) -> float:
        """Return the root mean square of this estimator's residuals."""
        problem, matches = self._problem("compute_rmse", source, target, corres)
        return problem.rms_residual(matches)

    def _problem(self, caller: str, source: Any, target: Any, corres: Any) -> tuple[Problem, np.ndarray]:
        problem = as_problem(caller, self, source, target, math.inf, corres)
        return problem, np.asarray(corres, np.int32).reshape(-1, 2)[:, 1].copy()


@dataclass
class TransformationEstimationPointToPoint(TransformationEstimation):
    """Minimises the distances between points, and may scale the source to do so."""

    with_scaling: bool = False


@dataclass
class TransformationEstimationPointToPlane(TransformationEstimation):
    """Minimises the distances along the target's normals."""

    kernel: RobustKernel = field(default_factory=L2Loss)


@dataclass
class TransformationEstimationSymmetric(TransformationEstimation):
    """Minimises the distances along the sum of both clouds' normals."""

    kernel: RobustKernel = field(default_factory=L2Loss)


@dataclass
class TransformationEstimationForColoredICP(TransformationEstimation):
    """Minimises distances along the normals and differences of intensity. A weight outside [0, 1] means the default."""

    lambda_geometric: Any = _icp.DEFAULT_LAMBDA
    kernel: RobustKernel = field(default_factory=L2Loss)

    def __post_init__(self) -> None:
        _icp.finish_colored(self)


@dataclass
class TransformationEstimationForGeneralizedICP(TransformationEstimation):
    """Minimises plane-to-plane distances. `epsilon` is the variance along a normal; a kernel may stand in its place."""

    epsilon: Any = 1e-3
    kernel: RobustKernel = field(default_factory=L2Loss)

    def __post_init__(self) -> None:
        if not hasattr(self.epsilon, "__float__"):
            self.kernel, self.epsilon = self.epsilon, 1e-3
