"""Registration of one cloud to another, from start to verdict."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from voxloom.frameworks.checks import as_integer
from voxloom.registration import costs, degeneracy, rigid, rings
from voxloom.registration.correspondences import Level, Sample
from voxloom.registration.icp import Loop, State, measure
from voxloom.registration.multiscale import GiveUp, align_as_given, align_automatically, coarsened, given_levels
from voxloom.registration.options import (
    RobustOption,
    as_lambda,
    as_lengths,
    as_locks,
    as_method,
    as_number,
    as_robust,
    as_search,
    check_levels,
    is_auto,
)
from voxloom.registration.prepared import (
    PreparedCloud,
    check_colors,
    prepare_pair,
    read_clouds,
    rigid_pose,
    stored_pose,
)
from voxloom.registration.pyramid import Pyramid
from voxloom.registration.results import Progress, Registration, Status
from voxloom.registration.solver import Constraints
from voxloom.registration.system import Cost, System
from voxloom.registration.verdict import Judge, snug_pairs

_REASONS = {
    Status.CONVERGED: "",
    Status.MAX_ITERATIONS: "The pose was still moving when the iterations ran out.",
    Status.DEGENERATE: "The surfaces leave some motions free, and the pose has not moved along them.",
    Status.NO_OVERLAP: "At the starting pose, no points of the two clouds are near enough to match.",
}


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

    The defaults need no tuning: the clouds may start in any frames, in any unit of length and at any distance from
    the origin. Points that are not finite or are withheld are ignored. There is no gradient.

    Args:
        source: The cloud to move: an (N, 3) float array, a `PointCloud` or a `registration.PreparedCloud`.
        target: The cloud that stays, on the same device.
        method: "gicp", "point_to_plane", "point_to_point", "symmetric", or "colored", which needs colours.
        init: (4, 4): the pose to start from; the identity by default.
        search: True looks for the pose from any start. False only refines, which reaches some 30° and half the cloud's
            radius. "auto" searches if refining gives no pose to trust, unless `init`, `voxel_size` or `max_distance`
            is given.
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
        The pose with its fit and status. Clouds that are empty or unrelated raise nothing: check `.status`.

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
    wanted = as_search(caller, search)
    ours, theirs = clouds = read_clouds(caller, source=source, target=target)
    if kind == costs.COLORED:
        check_colors(caller, source=ours.intensities, target=theirs.intensities)
    else:  # only a prepared cloud may need its colours later
        clouds = [
            cloud if isinstance(given, PreparedCloud) else replace(cloud, intensities=None)
            for cloud, given in zip(clouds, (source, target))
        ]
    moving, fixed = prepare_pair(caller, clouds, neighbors, sizes[-1])
    start = rigid_pose(caller, "init", init, ours, theirs, moving.center)

    def stored(result: Any) -> Any:
        return replace(result, T_target_source=stored_pose(result.T_target_source, ours, theirs))

    if not len(moving) or not len(fixed):
        return stored(_failure(start, 0, Status.NO_OVERLAP, "A cloud has no points."))

    # Intensities have no unit, so the radius turns their residuals into lengths.
    cost = Cost(kind, weights, geometric, (1 - geometric) * min(moving.radius, fixed.radius) ** 2)
    automatic = sizes == distances == ["auto"]
    levels = None if automatic else given_levels(moving, fixed, sizes, distances)
    loop = Loop(cost, max_iterations, shortest, callback and (lambda progress: callback(stored(progress))))
    pair = _Pair(loop, moving, fixed, levels)
    may_search = wanted or (wanted is None and automatic and init is None)
    return stored(_conclude(pair, Constraints(start, moving.center, moving.radius, locks), may_search, bool(wanted)))


@dataclass(frozen=True)
class _Pair:
    """Two clouds, with the caller's levels or None for automatic ones."""

    loop: Loop
    source: Pyramid
    target: Pyramid
    levels: list[Level] | None

    def refine(
        self, constraints: Constraints, init_error: float = math.inf, give_up: GiveUp | None = None
    ) -> tuple[Registration, Sample | None]:
        """Run ICP. If some directions prove weak, start again without them, which undoes any slide.

        Returns the result, whose status says nothing yet of trust, and unless it failed, a sample of its pairs.
        """
        loop, cost, weak = self.loop, self.loop.cost, np.zeros((0, 6))
        state, level = self._align(constraints, init_error, give_up)
        if state.status == Status.UNRELIABLE:
            return _failure(state.pose, loop.iterations, state.status, ""), None
        system, sample = self._inspect(state, level)
        if state.status == Status.NO_OVERLAP or not system.count:
            return _failure(constraints.init, loop.iterations, Status.NO_OVERLAP, _REASONS[Status.NO_OVERLAP]), None
        correction = rings.correct_slides(sample, constraints)
        if len(correction.slides):  # what dragged the pose along them has pulled at the other motions too
            rest, coarse = replace(constraints, held=correction.slides), coarsened(self.source, self.target, level)
            state = loop.refine(replace(state, pose=correction.pose), rest, coarse, finest=True)
            system, sample = self._inspect(state, level)
        basis = constraints.basis(state.pose)
        if weakness := degeneracy.find_weakness(cost, sample, system.pivot, basis, correction.featureless):
            held, held_level = self._align(replace(constraints, held=weakness.held), init_error)
            if weakness.certain or not degeneracy.slide_was_needed(cost.method, level, state.pose, held.pose):
                weak = degeneracy.name_directions(weakness.twists, system.pivot, constraints.radius)
                state = replace(held, status=Status.DEGENERATE)
                system, sample = self._inspect(state, held_level)
        return self._report(state, system, sample, weak), sample

    def _align(self, constraints: Constraints, init_error: float, give_up: GiveUp | None = None) -> tuple[State, Level]:
        if self.levels is None:
            return align_automatically(self.loop, self.source, self.target, constraints, init_error, give_up)
        return align_as_given(self.loop, self.levels, constraints, init_error)

    def _inspect(self, state: State, level: Level) -> tuple[System, Sample]:
        cost = self.loop.cost
        matches, system = measure(cost, state, level, self.source.center, level.max_distance)
        return system, Sample(level, matches, system.count, state.pose, cost.method == costs.COLORED, 384)

    def _report(self, state: State, system: System, sample: Sample, weak: np.ndarray) -> Registration:
        level, to_pivot = sample.level, rigid.shift_pivot(system.pivot)
        information = to_pivot.T @ system.matrix @ to_pivot
        gaps = np.sort(sample.gaps[snug_pairs(sample, min(self.source.radius, self.target.radius))[0]])
        return Registration(
            T_target_source=state.pose,
            fitness=system.count / len(level.source),
            rmse=system.rmse,
            status=state.status,
            iterations=self.loop.iterations,
            information=(information + information.T) / 2,
            weak_directions=weak,
            overlap=min(len(gaps) / max(len(sample), 1) * system.count / min(len(level.source), len(level.target)), 1),
            normal_distance=float(gaps[len(gaps) // 2]) if len(gaps) else math.inf,
            reason=_REASONS[state.status],
        )


def _conclude(pair: _Pair, constraints: Constraints, may_search: bool, must_search: bool) -> Registration:
    """Refine from the start, judge the result, and where allowed, refine the search's pose instead."""
    judge = Judge(pair.source, pair.target, constraints)
    dimensions = min(pair.source.dimensions, pair.target.dimensions)
    # The search needs surfaces. On landmarks and lines, ICP is left to run its course.
    surfaces = min(len(pair.source), len(pair.target)) > 1000 and dimensions > 1
    hasty = may_search and surfaces and pair.loop.cost.method != costs.POINT_TO_POINT
    result, sample = pair.refine(constraints, give_up=judge.is_hopeless if hasty else None)
    local, degenerate = result.T_target_source, result.status == Status.DEGENERATE
    if result.status == Status.NO_OVERLAP and not may_search:
        return result
    if degenerate and dimensions < 2:  # a line or a point offers no evidence, and "degenerate" claims nothing of it
        return result
    may_stay = degenerate or not must_search
    if sample is not None and may_stay and (judge.is_evident(sample) or judge.accepts(local, degenerate)):
        return result

    slack = 0.0 if sample is None else sample.level.size / 2
    pose, reason = judge.choose(None if result.status == Status.NO_OVERLAP else local, slack)
    if pose is local and sample is not None and not degenerate:
        return result
    if pose is not None and not may_search:
        reason = "Refining from the start did not reach the pose that fits best. Pass search=True to get that one."
    elif pose is not None:
        result = pair.refine(replace(constraints, init=pose), judge.overlay.size)[0]
        settled = result.status in (Status.CONVERGED, Status.MAX_ITERATIONS)
        if settled and judge.overlay.distance(result.T_target_source, pose) < 2:
            return result
        reason = "The surfaces that the clouds share are too plain to hold a pose in place."
    return _failure(constraints.init, pair.loop.iterations, Status.UNRELIABLE, reason)


def _failure(pose: np.ndarray, iterations: int, status: Status, reason: str) -> Registration:
    return Registration(pose, 0.0, math.inf, status, iterations, np.zeros((6, 6)), np.zeros((0, 6)), reason=reason)
