"""The ICP loop, which every cost, robust weight and back end shares."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import mul

import numpy as np

from voxloom.registration import costs, rigid
from voxloom.registration.freedom import Freedom
from voxloom.registration.options import WIDTH
from voxloom.registration.results import Progress, Status
from voxloom.registration.schedule import Level
from voxloom.registration.system import Cost, System, linearize
from voxloom.registration.updates import free_step, gauss_newton, units
from voxloom.runtime.dispatch import Buffer

# Lengths in voxels, for a coarse level and for the finest.
_TOLERANCE = (2e-2, 1e-3)
_NARROWEST = (0.2, 0.01)
_WIDEST = 1e3


@dataclass(frozen=True)
class State:
    """Where a run stands.

    Attributes:
        width: The residual at which a pair starts to count for less. It narrows from the gate to a few
            median residuals, and no faster than the steps shorten: surfaces that fit already, such as
            the ground, would otherwise shut out those that have yet to.
    """

    pose: np.ndarray
    status: Status = Status.MAX_ITERATIONS
    width: float = math.inf
    color_width: float = 0.0


class Loop:
    """Refines poses, and counts the iterations of all its runs."""

    def __init__(
        self, cost: Cost, max_iterations: int, tolerance: float | None, callback: Callable[[Progress], object] | None
    ) -> None:
        self.cost, self.iterations = cost, 0
        self._max_iterations, self._tolerance, self._callback = max_iterations, tolerance, callback

    def refine(
        self, state: State, freedom: Freedom, level: Level, number: int, finest: bool = False, cost: Cost | None = None
    ) -> State:
        """Iterate on one level, unless the clouds have come apart already."""
        if state.status == Status.NO_OVERLAP:
            return state
        cost = cost or self.cost
        tolerance = _TOLERANCE[finest] * level.size if self._tolerance is None else self._tolerance
        state = replace(state, width=min(2 * state.width, level.reach, _WIDEST * level.size))
        scale, basis, pace = units(freedom.radius), freedom.basis(state.pose), _Pace()
        for _ in range(self._max_iterations):
            gate = min(max(3 * state.width, level.gate), level.reach)
            system = measure(cost, state, level, freedom.center, gate)[1]
            system.check_finite("register")
            if not system.weighty:
                return replace(state, status=Status.NO_OVERLAP)
            if freedom.complete:
                twist = free_step(cost.method, system, basis)
            else:
                twist = gauss_newton(system, freedom.basis(state.pose))
            motion = pace.step((twist / scale).tolist(), gate)
            pose, length = freedom.advance(state.pose, system.pivot, scale * motion), math.hypot(*motion)

            narrowest = 0.0
            if cost.robust.adapts:
                narrowest = max(WIDTH * system.median_residual(), _NARROWEST[finest] * level.size)
            settled = gate == level.gate and (not narrowest or state.width <= 1.5 * narrowest)
            width = max(narrowest, min(state.width, max(state.width / 3, 3 * length)))
            color_width = 3 * system.rms_color_residual() if cost.method == costs.COLORED else 0.0
            state = State(pose, Status.MAX_ITERATIONS, width, color_width)
            self.iterations += 1
            if self._callback is not None:
                fitness = system.count / len(level.source)
                self._callback(Progress(self.iterations, number, pose.copy(), fitness, system.rmse))
            if length <= tolerance and (settled or length <= 1e-4 * tolerance):
                return replace(state, status=Status.CONVERGED)
        return replace(state, status=Status.MAX_ITERATIONS)


def measure(cost: Cost, state: State, level: Level, center: np.ndarray, gate: float) -> tuple[Buffer, System]:
    """Match at a state's pose, and sum the cost."""
    matches = level.match(state.pose, gate * gate)
    width, pivot = min(state.width, _WIDEST * level.size), rigid.moved(state.pose, center)
    widths = width, max(width, state.color_width)
    return matches, linearize(cost, level.source, level.target, matches, state.pose, pivot, *widths)


class _Pace:
    """Sets the length of each step from how the one before changed the proposal (Barzilai and Borwein).

    That hurries steps that creep one way. Matches that flip back and forth would keep the pose doing so
    for ever, so each reversal also lowers the largest gain allowed.
    """

    def __init__(self) -> None:
        self._previous, self._gain, self._ceiling = [0.0] * 6, 1.0, 3.0

    def step(self, proposal: list[float], gate: float) -> list[float]:
        before, along = (sum(map(mul, self._previous, other)) for other in (self._previous, proposal))
        if along < -0.5 * before:
            self._ceiling /= 2
        if before:
            gain = self._gain * before / (before - along) if along < before else 1.5 * self._gain
            self._gain = min(gain, self._ceiling)
        length = self._gain * math.hypot(*proposal)
        if length > gate:  # no match says anything of what lies beyond
            self._gain *= gate / length
        self._previous = proposal
        return [self._gain * part for part in proposal]
