"""Legacy clouds and estimators as problems to solve."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np

from voxloom.cloud import PointCloud
from voxloom.compat.open3d import _icp
from voxloom.compat.open3d.pipelines.registration._losses import robust_of
from voxloom.neighbors import estimate_normals
from voxloom.registration import costs, rigid
from voxloom.registration.prepared import read_cloud
from voxloom.registration.solver import best_rotation, gauss_newton
from voxloom.registration.surface import Surface
from voxloom.registration.system import Cost, System, linearize


def as_surface(caller: str, name: str, cloud: Any) -> Surface:
    if isinstance(cloud, PointCloud):
        cloud = cloud.numpy()
    elif not hasattr(cloud, "has_covariances"):
        raise TypeError(f"{caller}: {name} is a {type(cloud).__name__}. Pass an open3d.geometry.PointCloud.")
    points = np.asarray(cloud.points, np.float64)
    extras = {key: np.asarray(getattr(cloud, key)) for key in ("normals", "colors")}
    extras = {key: values for key, values in extras.items() if values.shape == points.shape}
    return Surface(
        *read_cloud(caller, name, PointCloud(points, normals=extras.get("normals"), colors=extras.get("colors")))
    )


def as_pairs(caller: str, corres: Any, source: Surface, target: Surface) -> np.ndarray:
    """Correspondences as (n, 2) rows of the source and the target."""
    pairs = np.asarray(corres, np.int64).reshape(-1, 2)
    for name, rows, cloud in zip(("source", "target"), pairs.T, (source, target)):
        if len(rows) and not 0 <= rows.min() <= rows.max() < len(cloud):
            raise ValueError(
                f"{caller}: the pairs name {name} rows from {rows.min()} to {rows.max()}, but the {name} has "
                f"{len(cloud)}. Pass pairs of a source row and a target row, or features of these very clouds."
            )
    return pairs


def usable_pairs(caller: str, corres: Any, source: Surface, target: Surface) -> np.ndarray:
    """Those of the correspondences whose points are finite."""
    pairs = as_pairs(caller, corres, source, target)
    return pairs[np.isfinite(source.points[pairs[:, 0]]).all(1) & np.isfinite(target.points[pairs[:, 1]]).all(1)]


def pairs_like(argument: Any, pairs: np.ndarray) -> Any:
    """(n, 2) rows as Open3D's vector of pairs for a caller who passed one of its objects, or else as an array."""
    pairs, module = np.ascontiguousarray(pairs, np.int32), type(argument).__module__
    return sys.modules["open3d"].utility.Vector2iVector(pairs) if module.startswith("open3d.") else pairs


class Problem(_icp.Problem):
    """The legacy solver never gives up: it stays put without matches, and along a direction that is free."""

    scaling = False

    def solve(self, system: System) -> np.ndarray:
        try:
            return super().solve(system)
        except RuntimeError:
            return gauss_newton(system, np.eye(6))

    def update(self, fit: _icp.Fit) -> np.ndarray:
        if not fit.system.count:
            if self.cost.method == costs.COLORED:
                raise RuntimeError("Coloured ICP found no matches. Raise max_correspondence_distance.")
            return np.eye(4)
        if not self.scaling:
            return super().update(fit)
        fit.system.check_finite("registration_icp")
        linear, shift = best_rotation(fit.system, scaling=True)
        return rigid.placed(linear, fit.system.pivot, fit.system.pivot + shift)


class CovarianceProblem(Problem):
    """GICP with any covariances, or a loss on each of a pair's three whitened residuals.

    Each of those is a point-to-plane residual, with a row of (C_q + R C_p Rᵀ)^(-1/2) as its normal.
    """

    def __init__(self, cost: Cost, source: Surface, target: Surface, covariances: list[np.ndarray]) -> None:
        super().__init__(Cost(costs.POINT_TO_POINT), source, target)
        self._row_cost, self._covariances = replace(cost, method=costs.POINT_TO_PLANE), covariances

    def update(self, fit: _icp.Fit) -> np.ndarray:
        if not fit.system.count:
            return np.eye(4)
        rows, columns, whitening = self._whitening(fit.pose, fit.matches)
        source = Surface(self.source.points[rows.repeat(3)])
        target = Surface(self.target.points[columns.repeat(3)], normals=whitening.reshape(-1, 3))
        matches = np.arange(len(source), dtype=np.int32)
        system = linearize(self._row_cost, source, target, matches, fit.pose, fit.system.pivot)
        return Problem(self._row_cost, source, target).update(replace(fit, system=system))

    def rms_residual(self, matches: np.ndarray) -> float:
        rows, columns, whitening = self._whitening(np.eye(4), matches)
        offsets = self.source.points[rows] - self.target.points[columns]
        return float(np.sqrt(np.einsum("ni,nij,nj", offsets, whitening, offsets) / max(len(rows), 1)))

    def _whitening(self, pose: np.ndarray, matches: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows, rotation, (ours, theirs) = np.flatnonzero(matches >= 0), pose[:3, :3], self._covariances
        values, vectors = np.linalg.eigh(theirs[matches[rows]] + rotation @ ours[rows] @ rotation.T)
        return rows, matches[rows], vectors / np.sqrt(values)[:, None] @ vectors.swapaxes(1, 2)


def as_problem(caller: str, estimation: Any, source: Any, target: Any, distance: float, corres: Any = None) -> Problem:
    """Set up an estimator on two clouds. Given pairs, the source is their rows of it."""
    cost = _icp.cost_of(estimation, robust_of(getattr(estimation, "kernel", None)))
    moving, fixed = as_surface(caller, "source", source), as_surface(caller, "target", target)
    _icp.check_attributes(cost, moving, fixed)
    rows = None if corres is None else as_pairs(caller, corres, moving, fixed)[:, 0]
    given = [np.asarray(getattr(cloud, "covariances", ())) for cloud in (source, target)]
    if cost.method == costs.GICP:
        for surface in (moving, fixed):
            if surface.known_normals is None:
                surface.known_normals = estimate_normals(surface.points, k=20)
            else:  # Open3D's covariance lies across x when the normal is near to -x
                surface.known_normals = np.where(surface.normals[:, :1] < -0.99, (1.0, 0, 0), surface.normals)
        if rows is not None or cost.robust.kind != costs.L2 or any(map(len, given)):
            ours, theirs = (_covariances(*each, cost.epsilon) for each in zip((moving, fixed), given))
            chosen = slice(None) if rows is None else rows
            return CovarianceProblem(cost, Surface(moving.points[chosen]), fixed, [ours[chosen], theirs])
    if rows is not None:
        parts = moving.points, moving.intensities, moving.known_normals
        moving = Surface(*(None if part is None else part[rows] for part in parts))
    if cost.method == costs.COLORED:
        moving = moving.without_gradients()
        fixed.known_gradients = fixed.fit_color_gradients(30, 2 * distance, ridge=1e-12)
    problem = Problem(cost, moving, fixed)
    problem.scaling = getattr(estimation, "with_scaling", False)
    return problem


def _covariances(surface: Surface, given: np.ndarray, epsilon: float) -> np.ndarray:
    if len(given) == len(surface):
        return given.reshape(-1, 3, 3)
    return np.eye(3) - (1 - epsilon) * surface.normals[:, :, None] * surface.normals[:, None]
