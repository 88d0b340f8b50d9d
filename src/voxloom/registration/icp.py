"""The ICP loop, which every cost, robust weight and back end shares."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from voxloom.registration import costs, rigid
from voxloom.registration.correspondences import Level
from voxloom.registration.options import ROBUST_SCALE
from voxloom.registration.results import Progress, Status
from voxloom.registration.solver import BarzilaiBorwein, Constraints, free_step, gauss_newton, units
from voxloom.registration.system import Cost, System, linearize
from voxloom.runtime.dispatch import Buffer

REACH = (35, 0.6)
"""How far off a start may be, in degrees and radii, for ICP to get there; and for it to choose among equal fits."""

# Lengths in voxels, for a coarse level and for the finest.
_TOLERANCE = (2e-2, 1e-3)
_NARROWEST = (0.2, 0.01)
_WIDEST = 1e3


@dataclass(frozen=True)
class State:
    """Where a run stands.

    Attributes:
        robust_scale: The residual at which a pair starts to count for less. It narrows from the longest match to
            a few median residuals, and no faster than the steps shorten: surfaces that fit already, such as the
            ground, would otherwise shut out those that have yet to.
    """

    pose: np.ndarray
    status: Status = Status.MAX_ITERATIONS
    robust_scale: float = math.inf
    color_scale: float = 0.0


@dataclass
class Loop:
    """Runs ICP on one level after another.

    Attributes:
        tolerance: A level ends at a step shorter than this length. None suits it to the level's voxels.
        iterations: The steps of all runs so far.
        level: The number of the latest level, for the callback.
    """

    cost: Cost
    max_iterations: int
    tolerance: float | None = None
    callback: Callable[[Progress], object] | None = None
    iterations: int = 0
    level: int = 0

    def refine(
        self,
        state: State,
        constraints: Constraints,
        level: Level,
        number: int | None = None,
        finest: bool = False,
        cost: Cost | None = None,
        max_steps: float = math.inf,
    ) -> State:
        """Iterate on one level, unless the clouds have come apart already."""
        if state.status == Status.NO_OVERLAP:
            return state
        cost, self.level = cost or self.cost, self.level if number is None else number
        tolerance = _TOLERANCE[finest] * level.size if self.tolerance is None else self.tolerance
        state = replace(state, robust_scale=min(2 * state.robust_scale, level.first_distance, _WIDEST * level.size))
        scale, basis, pace = units(constraints.radius), constraints.basis(state.pose), BarzilaiBorwein()
        for _ in range(int(min(self.max_iterations, max_steps))):
            max_distance = min(max(3 * state.robust_scale, level.max_distance), level.first_distance)
            system = measure(cost, state, level, constraints.center, max_distance)[1]
            system.check_finite("register")
            if not system.has_weight:
                return replace(state, status=Status.NO_OVERLAP)
            if constraints.complete:
                twist = free_step(cost.method, system, basis)
            else:
                twist = gauss_newton(system, constraints.basis(state.pose))
            motion = pace.step((twist / scale).tolist(), max_distance)
            pose, length = constraints.advance(state.pose, system.pivot, scale * motion), math.hypot(*motion)

            narrowest = 0.0
            if cost.robust.adapts:
                narrowest = max(
                    ROBUST_SCALE * system.median_residual(), _NARROWEST[finest] * level.size, level.least_scale
                )
            settled = max_distance == level.max_distance and (not narrowest or state.robust_scale <= 1.5 * narrowest)
            robust_scale = max(narrowest, min(state.robust_scale, max(state.robust_scale / 3, 3 * length)))
            color_scale = 3 * system.rms_color_residual() if cost.method == costs.COLORED else 0.0
            state = State(pose, Status.MAX_ITERATIONS, robust_scale, color_scale)
            self.iterations += 1
            if self.callback is not None:
                fitness = system.count / len(level.source)
                self.callback(Progress(self.iterations, self.level, pose.copy(), fitness, system.rmse))
            if length <= tolerance and (settled or length <= 1e-4 * tolerance):
                return replace(state, status=Status.CONVERGED)
        return replace(state, status=Status.MAX_ITERATIONS)


def measure(cost: Cost, state: State, level: Level, center: np.ndarray, max_distance: float) -> tuple[Buffer, System]:
    """Match at a state's pose, and sum the cost."""
    matches = level.match(state.pose, max_distance * max_distance)
    robust_scale, pivot = min(state.robust_scale, _WIDEST * level.size), rigid.moved(state.pose, center)
    scales = robust_scale, max(robust_scale, state.color_scale)
    return matches, linearize(cost, level.source, level.target, matches, state.pose, pivot, *scales)
