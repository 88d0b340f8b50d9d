"""The parts of ICP, for those who write their own loop or build a pose graph. They keep every point."""

from typing import Any

import numpy as np

from voxloom.frameworks import Array, common_framework, framework_of
from voxloom.frameworks.base import INTEGER_TYPES
from voxloom.frameworks.checks import check_array, check_same_rows
from voxloom.neighbors.arguments import squared_limit
from voxloom.registration import costs, rigid
from voxloom.registration.correspondences import Matcher
from voxloom.registration.options import ROBUST_SCALE, RobustOption, as_lambda, as_length, as_method, as_robust
from voxloom.registration.prepared import (
    Cloud,
    check_colors,
    check_one_device,
    read_cloud,
    read_clouds,
    rigid_pose,
    stored_pose,
)
from voxloom.registration.pyramid import Pyramid
from voxloom.registration.results import Evaluation, Step
from voxloom.registration.solver import euler_step, gauss_newton, units
from voxloom.registration.surface import Surface, finite_rows, to_host, unit_rows
from voxloom.registration.system import Cost, linearize, pose_graph_information
from voxloom.runtime.buffers import cast, namespace
from voxloom.runtime.dispatch import Buffer


def evaluate(source: Any, target: Any, max_distance: float, *, T_target_source: Any = None) -> Evaluation:
    """Match each moved source point to its nearest target point, and measure the fit.

    Args:
        source: An (N, 3) float array or a `PointCloud`.
        target: The same, on the same device. Of equally near points, the lowest row is taken.
        max_distance: The longest match, inclusive.
        T_target_source: (4, 4): the pose to judge; the identity by default.

    Examples:
        >>> import numpy as np
        >>> import voxloom as vl
        >>> fit = vl.registration.evaluate(np.array([[0.0, 0, 0], [9, 0, 0]]), np.array([[3.0, 0, 0], [0.5, 0, 0]]), 1)
        >>> fit.fitness, fit.rmse, fit.correspondences.tolist()
        (0.5, 0.5, [1, -1])
    """
    caller = "evaluate"
    max_distance = as_length(caller, "max_distance", max_distance, infinite=True)
    clouds = read_clouds(caller, source=source, target=target)
    moving, fixed = (Surface(cloud.points, cloud.intensities, cloud.normals) for cloud in clouds)
    measured = Pyramid(moving.points)
    pose = rigid_pose(caller, "T_target_source", T_target_source, clouds[0], clouds[1], measured.center)
    matches = Matcher(moving, fixed)(pose, squared_limit(max_distance, fixed.points.itemsize))
    system = linearize(Cost(costs.POINT_TO_POINT), moving, fixed, matches, pose, rigid.moved(pose, measured.center))
    like = getattr(source, "points", source)
    correspondences = framework_of(like).from_buffer(cast(matches, "int64"), like)
    return Evaluation(system.count / max(int(finite_rows(moving.points).sum()), 1), system.rmse, correspondences)


def information_matrix(target: Any, correspondences: Array) -> np.ndarray:
    """Return the weight of a pose-graph edge: Σ GᵀG over the matched target points q, where G = [-[q]×, I].

    It is (6, 6) float64, rotation first. It measures how far a motion takes the points, and not whether the
    surfaces resist it, so it cannot reveal a corridor; `Registration.information` can.

    Args:
        target: An (M, 3) float array or a `PointCloud`.
        correspondences: (N,) integers: target rows, or -1, as `evaluate` gives them.

    Examples:
        >>> import numpy as np
        >>> import voxloom as vl
        >>> vl.registration.information_matrix(np.array([[2.0, 0, 0]]), np.array([0, -1, 0])).diagonal().tolist()
        [0.0, 8.0, 8.0, 2.0, 2.0, 2.0]
    """
    caller = "information_matrix"
    fixed = Surface(Cloud.read(caller, "target", target).points)
    return pose_graph_information(fixed, as_matches(caller, correspondences, fixed))


def step(
    source: Any,
    target: Any,
    correspondences: Array,
    *,
    method: str = "gicp",
    init: Any = None,
    robust: RobustOption = None,
    lambda_geometric: float = 0.968,
    pivot: Any = (0, 0, 0),
) -> Step:
    """Take one step of ICP from given correspondences.

    A cloud's normals, at unit length, and the target's "color_gradients" attribute (M, 3) are used, and are
    estimated where absent. Pairs with a value that is not finite, or a normal of length 0, are skipped. The
    step does not move along a direction that the pairs leave exactly free.

    Args:
        source: An (N, 3) float array or a `PointCloud`.
        target: The same, on the same device.
        correspondences: (N,) integers: each source point's target row, or -1.
        method: As for `register`.
        init: (4, 4): the pose that the source is at; the identity by default.
        robust: As for `register`. An automatic scale follows the median residual.
        lambda_geometric: For "colored", the weight of the squared distances; the squared differences of
            intensity get the rest.
        pivot: The point of the target's frame that the update turns about. For clouds far from the
            origin, pass a point among them.

    Examples:
        >>> import numpy as np
        >>> import voxloom as vl
        >>> points = np.eye(3)
        >>> update = vl.registration.step(points, points + (1, 2, 3), np.arange(3), method="point_to_point")
        >>> update.pose[3:].round(6).tolist(), update.residual, update.inliers
        ([1.0, 2.0, 3.0], 42.0, 3)
    """
    caller = "step"
    kind, geometric = as_method(caller, method), as_lambda(caller, lambda_geometric)
    cost = Cost(kind, as_robust(caller, robust), geometric, 1 - geometric)
    origin = _as_point(caller, "pivot", pivot)
    clouds = read_clouds(caller, source=source, target=target)
    origin[2] *= clouds[1].z_scale
    moving, fixed = (Surface(cloud.points, cloud.intensities, cloud.normals) for cloud in clouds)
    for cloud in (moving, fixed):
        if cloud.known_normals is not None:
            cloud.known_normals = unit_rows(cloud.known_normals)
    if kind == costs.COLORED:
        check_colors(caller, source=moving.intensities, target=fixed.intensities)
        gradients = target.attributes.get("color_gradients")
        if gradients is not None:
            gradients = cast(read_cloud(caller, "color_gradients", gradients)[0], f"float{8 * fixed.points.itemsize}")
            fixed = Surface(fixed.points, fixed.intensities, fixed.known_normals, gradients)
        moving = moving.without_gradients()
    matches = as_matches(caller, correspondences, fixed)
    check_same_rows(caller, "correspondences", matches, "source", moving.points)
    measured = Pyramid(moving.points)
    pose = rigid_pose(caller, "init", init, clouds[0], clouds[1], measured.center)
    center = rigid.moved(pose, measured.center)

    matches = _finite_pairs(kind, moving, fixed, matches)
    system = linearize(cost, moving, fixed, matches, pose, center)
    if cost.robust.adapts and system.count:
        robust_scale = max(ROBUST_SCALE * system.median_residual(), 1e-6 * measured.radius)
        system = linearize(
            cost, moving, fixed, matches, pose, center, robust_scale, max(3 * system.rms_color_residual(), 1e-6)
        )
    system.check_finite(caller)
    residual = system.residual
    if kind == costs.SYMMETRIC and system.count:  # its residuals are those of the centred clouds
        centred = pose.copy()
        centred[:3, 3] -= system.moments[1] / system.count
        residual = linearize(cost, moving, fixed, matches, centred, center).residual

    twist = euler_step(kind, system, gauss_newton(system, np.diag(units(measured.radius))), origin)
    update = rigid.placed(rigid.from_euler(twist[:3]), origin, origin + twist[3:])
    return Step(twist, stored_pose(update @ pose, *clouds), residual, system.count)


def as_matches(caller: str, correspondences: Array, target: Surface) -> Buffer:
    """Return correspondences as kernels take them, with -1 for those of a target point that is not finite."""
    framework = common_framework(caller, correspondences=correspondences)
    check_array(caller, "correspondences", framework, correspondences, ("N",), INTEGER_TYPES)
    rows = framework.to_buffer(correspondences)
    check_one_device(caller, target=target.points, correspondences=rows)
    rows = cast(rows, "int64")
    wrong = (rows < -1) | (rows >= len(target))
    if wrong.any():
        first = int(to_host(wrong).argmax())
        raise ValueError(
            f"{caller}: correspondences[{first}] is {int(rows[first])}, but the target has {len(target)} rows. "
            "Pass a row, or -1 for no match."
        )
    return cast(namespace(rows).where(finite_rows(target.points)[rows], rows, -1) if len(target) else rows, "int32")


def _finite_pairs(method: int, source: Surface, target: Surface, matches: Buffer) -> Buffer:
    """Unmatch the pairs of which the method would read a value that is not finite."""
    if not len(target) or not len(source):
        return matches
    usable = finite_rows(source.points)
    if method != costs.POINT_TO_POINT:
        usable &= finite_rows(target.normals)[matches]
    if method in (costs.SYMMETRIC, costs.GICP):
        usable &= finite_rows(source.normals)
    if method == costs.COLORED:
        finite = namespace(matches).isfinite
        usable &= finite(source.intensities) & finite(target.color_gradients).all(1)[matches]
    return framework_of(matches).where(usable, matches, -1)


def _as_point(caller: str, name: str, value: Any) -> np.ndarray:
    point = rigid.host_array(caller, name, value, "three finite numbers")
    if point.shape != (3,) or not np.isfinite(point).all():
        raise ValueError(f"{caller}: {name} is {value!r}. Pass three finite numbers.")
    return point
