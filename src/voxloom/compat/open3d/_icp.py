"""What Open3D's tensor and legacy ICP have in common: the matches, the step and the rule for stopping."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from voxloom.frameworks import framework_of
from voxloom.registration import costs, rigid
from voxloom.registration.correspondences import Matcher
from voxloom.registration.options import Robust
from voxloom.registration.pyramid import Pyramid
from voxloom.registration.solver import euler_step
from voxloom.registration.surface import Surface
from voxloom.registration.system import Cost, System, linearize
from voxloom.runtime.buffers import namespace
from voxloom.runtime.dispatch import Buffer

DEFAULT_LAMBDA = 0.968

_METHODS = {
    "TransformationEstimationPointToPoint": costs.POINT_TO_POINT,
    "TransformationEstimationPointToPlane": costs.POINT_TO_PLANE,
    "TransformationEstimationSymmetric": costs.SYMMETRIC,
    "TransformationEstimationForColoredICP": costs.COLORED,
    "TransformationEstimationForGeneralizedICP": costs.GICP,
}
_KINDS = {"HuberLoss": costs.HUBER, "CauchyLoss": costs.CAUCHY, "TukeyLoss": costs.TUKEY}


@dataclass
class ICPConvergenceCriteria:
    """ICP stops once fitness and RMSE both change by less than these amounts, or after `max_iteration` steps."""

    relative_fitness: float = 1e-6
    relative_rmse: float = 1e-6
    max_iteration: int = 30


def robust_weight(name: str, k: float, shape: float = 1.0) -> Robust:
    """Translate one of Open3D's losses. Its constant factor makes no difference to a step."""
    if name == "L2Loss":
        return Robust()
    if name == "L1Loss":
        return Robust(costs.L1, 1e-12)  # Open3D divides by a residual of 0
    if not 1e-100 <= k <= 1e100:
        raise RuntimeError(f"The scale of {name} is {k}. Pass a positive number.")
    if name == "GeneralizedLoss":
        return Robust.generalized(float(k), float(shape))
    if name == "GMLoss":
        return Robust(costs.GEMAN_MCCLURE, math.sqrt(k))
    if name not in _KINDS:
        raise TypeError(f"The kernel is a {name}, which voxloom cannot run. Pass one of Open3D's own losses.")
    return Robust(_KINDS[name], float(k))


def cost_of(estimation: Any, robust: Robust) -> Cost:
    """Translate an estimator, ours or Open3D's own, by the name of its class."""
    name = type(estimation).__name__
    if name not in _METHODS:
        raise TypeError(f"estimation_method is a {name}, which voxloom cannot run. Pass one of: {', '.join(_METHODS)}.")
    geometric = float(getattr(estimation, "lambda_geometric", 1))
    return Cost(_METHODS[name], robust, geometric, 1 - geometric, float(getattr(estimation, "epsilon", 1e-3)))


def check_attributes(cost: Cost, source: Surface, target: Surface) -> None:
    """Refuse clouds that lack what a cost reads. Open3D estimates no normals of its own accord."""
    of_target = costs.POINT_TO_PLANE, costs.SYMMETRIC, costs.COLORED
    for name, cloud, need_normals in (("source", source, (costs.SYMMETRIC,)), ("target", target, of_target)):
        if cost.method in need_normals and cloud.known_normals is None:
            raise RuntimeError(f"This estimation method needs normals on the {name}. Call {name}.estimate_normals().")
        if cost.method == costs.COLORED and cloud.intensities is None:
            raise RuntimeError(f"Coloured ICP needs colors on the {name}, which has none. Choose another method.")


def checked_distance(distance: float) -> float:
    if not distance > 0:
        raise RuntimeError(f"max_correspondence_distance is {distance}. Pass a positive length.")
    return float(distance)


@dataclass(frozen=True)
class Fit:
    """A pose with its matches and their sums."""

    pose: np.ndarray
    matches: Buffer
    system: System

    @property
    def fitness(self) -> float:
        return self.system.count / max(len(self.matches), 1)

    @property
    def rmse(self) -> float:
        return self.system.rmse if self.system.count else 0.0


class Problem:
    """Two clouds and a cost."""

    def __init__(self, cost: Cost, source: Surface, target: Surface) -> None:
        self.cost, self.source, self.target, self.center = cost, source, target, Pyramid(source.points).center
        self._matcher = Matcher(source, target)

    def fit(self, pose: np.ndarray, matches: Buffer) -> Fit:
        pivot = rigid.moved(pose, self.center)
        return Fit(pose, matches, linearize(self.cost, self.source, self.target, matches, pose, pivot))

    def match(self, pose: np.ndarray, distance: float) -> Fit:
        """Open3D leaves out a pair at exactly the distance."""
        real = np.dtype(framework_of(self.target.points).dtype(self.target.points)).type
        limit = np.nextafter(real(min(distance * distance, float(np.finfo(real).max))), real(0))
        return self.fit(pose, self._matcher(pose, float(limit)))

    def rms_residual(self, matches: Buffer) -> float:
        """The root mean square of the cost's residuals, with the clouds where they stand."""
        cost, source = self.cost, self.source
        if cost.method == costs.POINT_TO_PLANE:  # whose own sum is signed; without source normals, this one is the same
            cost = replace(cost, method=costs.SYMMETRIC)
            source = Surface(source.points, normals=namespace(source.points).zeros_like(source.points))
        system = linearize(cost, source, self.target, matches, np.eye(4), self.center)
        return math.sqrt(system.residual / max(system.count, 1))

    def solve(self, system: System) -> np.ndarray:
        """The Gauss-Newton twist."""
        if np.isfinite(system.matrix).all() and np.linalg.slogdet(system.matrix).sign:
            return np.linalg.solve(system.matrix, -system.gradient)
        raise RuntimeError(
            "The 6 x 6 system of this ICP step is singular: the matches leave a motion free, all their weights are 0, "
            "or a normal is NaN. voxloom.register copes with these."
        )

    def update(self, fit: Fit) -> np.ndarray:
        """The matrix to apply after the fit's pose."""
        method = self.cost.method
        if method == costs.POINT_TO_POINT:
            fit.system.check_finite("icp")
        twist = np.zeros(6) if method == costs.POINT_TO_POINT else self.solve(fit.system)
        step = euler_step(method, fit.system, twist, np.zeros(3))
        return rigid.placed(rigid.from_euler(step[:3]), np.zeros(3), step[3:])

    def iterate(self, fit: Fit, distance: float, criteria: Any) -> Iterator[tuple[Fit, bool]]:
        """Yield the fit after each step, and whether it has converged."""
        for _ in range(criteria.max_iteration):
            before, fit = fit, self.match(self.update(fit) @ fit.pose, distance)
            steady = abs(fit.fitness - before.fitness) < criteria.relative_fitness
            converged = steady and abs(fit.rmse - before.rmse) < criteria.relative_rmse
            yield fit, converged
            if converged:
                return


def finish_colored(estimation: Any) -> None:
    """Finish a coloured estimator as Open3D's constructors do, one of which takes a kernel alone."""
    if not hasattr(estimation.lambda_geometric, "__float__"):
        estimation.kernel, estimation.lambda_geometric = estimation.lambda_geometric, DEFAULT_LAMBDA
    if not 0 <= estimation.lambda_geometric <= 1:
        estimation.lambda_geometric = DEFAULT_LAMBDA


def as_transformation(caller: str, matrix: Any) -> np.ndarray:
    """A 4 x 4 argument that may scale as well as move; None is the identity."""
    pose = np.eye(4) if matrix is None else rigid.host_array(caller, "the transformation", matrix, "a 4 x 4 matrix")
    if pose.shape != (4, 4) or not np.isfinite(pose).all():
        raise RuntimeError(f"{caller}: the transformation is {pose.tolist()}. Pass a finite 4 x 4 matrix.")
    return pose
