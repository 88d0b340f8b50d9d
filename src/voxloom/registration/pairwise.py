"""Registration of one cloud to another, from start to verdict."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from voxloom.frameworks.checks import as_integer
from voxloom.registration import costs, rigid
from voxloom.registration.clouds import prepare_pair
from voxloom.registration.correspondences import Level
from voxloom.registration.degeneracy import find_weakness, name_directions, slide_was_needed
from voxloom.registration.icp import Loop, State, measure
from voxloom.registration.multiscale import align_as_given, align_automatically, given_levels
from voxloom.registration.options import (
    RobustOption,
    as_lambda,
    as_lengths,
    as_locks,
    as_method,
    as_number,
    as_robust,
    check_levels,
    is_auto,
)
from voxloom.registration.results import Progress, Registration, Status
from voxloom.registration.solver import Constraints
from voxloom.registration.system import Cost


def register(
    source: Any,
    target: Any,
    *,
    method: str = "gicp",
    init: Any = None,
    search: bool | str = "auto",
    voxel_size: float | Sequence[float | None] | str | None = "auto",
    max_distance: float | Sequence[float] | str = "auto",
    robust: RobustOption = "auto",
    max_iterations: int = 30,
    tolerance: float | str = "auto",
    callback: Callable[[Progress], object] | None = None,
    lock: Iterable[str] = (),
    neighbors: int = 16,
    lambda_geometric: float = 0.968,
) -> Registration:
    """Find the rigid motion that lays one cloud onto another, and say whether it can be trusted.

    The defaults need no tuning, in any unit of length and at any distance from the origin. They cope with
    a start some 30° and half the cloud's radius off. Points that are not finite are ignored. There is no gradient.

    Args:
        source: The cloud to move: an (N, 3) float array, a `PointCloud` or a `registration.PreparedCloud`.
        target: The cloud that stays, on the same device.
        method: "gicp", "point_to_plane", "point_to_point", "symmetric", or "colored", which needs colours.
        init: (4, 4): the pose to start from; the identity by default.
        voxel_size: "auto" derives a pyramid from the data. A number is one level, and a sequence gives one per
            level, coarsest first. None keeps every point, and then uses a cloud's own normals if it has any.
        max_distance: The longest match: "auto", a number, or one per level. "auto" is three voxels.
        robust: How outliers are weighted: "auto", None, a name, (name, scale) or ("generalized", scale, shape).
            The names are "l2", "l1", "huber", "cauchy", "geman_mcclure", "tukey" and "generalized". The scale
            is a length; without one, it follows the residuals.
        max_iterations: The most steps on each level.
        tolerance: A level ends once a step moves the points by less than this length.
        callback: Called with a `registration.Progress` after each step. Raise an exception in it to stop.
        lock: Axes of the target's frame along which `init` must not change, out of "x", "y", "z", "roll",
            "pitch" and "yaw". For a levelled scanner, pass ("roll", "pitch").
        neighbors: How many points each normal and colour gradient is fitted to, from 4 to 1024. Fewer follow sharp
            edges better. More average out noise, and make `degenerate` more reliable on sparse scan lines.
        lambda_geometric: For "colored", the weight of shape against colour, from 0 to 1.

    Returns:
        The pose with its fit and status. Clouds that are empty or far apart raise nothing: check `.status`.

    Examples:
        >>> import numpy as np
        >>> import voxloom as vl
        >>> cube = np.random.default_rng(0).uniform(-1, 1, (2000, 3))
        >>> cube /= np.abs(cube).max(1, keepdims=True)
        >>> result = vl.register(cube - (0.2, 0.1, 0.3), cube)
        >>> result.status, result.T_target_source[:3, 3].round(3).tolist()
        ('converged', [0.2, 0.1, 0.3])
    """
    caller = "register"
    kind, weights, locks = as_method(caller, method), as_robust(caller, robust), as_locks(caller, lock)
    geometric = as_lambda(caller, lambda_geometric)
    max_iterations = as_integer(caller, "max_iterations", max_iterations, 0)
    neighbors = as_integer(caller, "neighbors", neighbors, 4, 1024)
    sizes, distances = as_lengths(caller, "voxel_size", voxel_size), as_lengths(caller, "max_distance", max_distance)
    check_levels(caller, sizes, distances)
    shortest = None if is_auto(tolerance) else as_number(caller, "tolerance", tolerance, 0, math.inf, "a length or 0")
    if callback is not None and not callable(callback):
        raise TypeError(f"{caller}: callback is {callback!r}. Pass a function of one argument, or None.")
    moving, fixed = prepare_pair(caller, source, target, kind == costs.COLORED, neighbors, sizes[-1])
    start = rigid.as_pose(caller, "init", init, moving.center)
    if not len(moving) or not len(fixed):
        return _apart(start, 0)

    # Intensities have no unit, so the radius turns their residuals into lengths.
    cost = Cost(kind, weights, geometric, (1 - geometric) * min(moving.radius, fixed.radius) ** 2)
    loop = Loop(cost, max_iterations, shortest, callback)
    if sizes == distances == ["auto"]:
        align = partial(align_automatically, loop, moving, fixed)
    else:
        align = partial(align_as_given, loop, given_levels(moving, fixed, sizes, distances))
    return _conclude(loop, align, Constraints(start, moving.center, moving.radius, locks))


def _apart(init: np.ndarray, iterations: int) -> Registration:
    return Registration(init, 0.0, math.inf, Status.NO_OVERLAP, iterations, np.zeros((6, 6)), np.zeros((0, 6)))


def _conclude(
    loop: Loop, align: Callable[[Constraints], tuple[State, Level]], constraints: Constraints
) -> Registration:
    """Align and judge. If some directions prove weak, start again without them, which undoes any slide."""
    cost, (state, level) = loop.cost, align(constraints)
    matches, system = measure(cost, state, level, constraints.center, level.max_distance)
    if state.status == Status.NO_OVERLAP or not system.count:
        return _apart(constraints.init, loop.iterations)
    weakness = find_weakness(cost, level, matches, state.pose, system, constraints.basis(state.pose))
    weak = np.zeros((0, 6))
    if weakness is not None:
        held, held_level = align(replace(constraints, held=weakness.held))
        if weakness.collinear or not slide_was_needed(cost.method, level, state.pose, held.pose):
            weak = name_directions(weakness.twists, system.pivot, constraints.radius)
            state, level = replace(held, status=Status.DEGENERATE), held_level
            system = measure(cost, state, level, constraints.center, level.max_distance)[1]
    to_pivot = rigid.shift_pivot(system.pivot)
    information, fitness = to_pivot.T @ system.matrix @ to_pivot, system.count / len(level.source)
    information = (information + information.T) / 2
    return Registration(state.pose, fitness, system.rmse, state.status, loop.iterations, information, weak)
