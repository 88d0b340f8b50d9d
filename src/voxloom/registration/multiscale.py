"""Coarse to fine: chooses the levels of a registration, and takes a pose down through them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from voxloom.registration import costs
from voxloom.registration.correspondences import Level, Sample
from voxloom.registration.icp import REACH, Loop, State
from voxloom.registration.pyramid import BASE_RUNG, Pyramid
from voxloom.registration.results import Status
from voxloom.registration.solver import Constraints
from voxloom.registration.surface import Surface, side_by_side
from voxloom.registration.system import Cost

GiveUp = Callable[[Sample], bool]

_MAX_DISTANCE = 3  # in voxels
_SATURATED = 1.4  # halving the voxels of a surface makes four times as many, until the points run out
_TRIAL_LEVEL = 3
_HASTY_ITERATIONS = 8
_DEEPEST_LEVEL = 12
_ENOUGH_POINTS = 200_000
_SURFACE_GROWTH = 2.5  # halving the voxels makes four times as many on a surface, but twice on a scan line


def given_levels(source: Pyramid, target: Pyramid, sizes: list[Any], distances: list[Any]) -> list[Level]:
    """The levels that the caller asked for, with whatever is "auto" filled in."""
    count = max(len(sizes), len(distances))
    levels: list[Level] = []
    sizes, distances = sizes * (count // len(sizes)), distances * (count // len(distances))
    for number, (size, max_distance) in enumerate(zip(sizes, distances)):
        if size is None:
            parts = source.at(None), target.at(None), _first_levels(source, target)[-1].size
        elif size == "auto":
            *coarse, finest = _first_levels(source, target)
            fitting = [each for each in coarse if each.max_distance <= max_distance and number < count - 1]
            chosen = fitting[0] if fitting else finest
            parts = chosen.source, chosen.target, chosen.size
        else:
            parts = source.at(size), target.at(size), size
        first_distance = max_distance
        if max_distance == "auto":
            max_distance = _MAX_DISTANCE * parts[2]
            first_distance = max_distance if levels else max(max_distance, _coarsest(source, target))
        levels.append(Level(*parts, max_distance, first_distance))
    return levels


def _first_levels(source: Pyramid, target: Pyramid) -> list[Level]:
    """The automatic levels that every pair of clouds gets. Their voxels halve from a third of the smaller radius."""
    size = _coarsest(source, target)
    levels = [_level(source.near(size), target.near(size), size)]
    while len(levels) <= BASE_RUNG and not levels[-1].last:
        levels.append(_finer_level(source, target, levels[-1]))
    return levels


def _finer_level(source: Pyramid, target: Pyramid, level: Level) -> Level:
    """Halve the voxels. Where the points run out, take nearly all of them, and match beyond their spacing."""
    size = level.size / 2
    if len(target.near(size)) < _SATURATED * len(level.target):
        return replace(level, source=source.near(size / 8), target=target.near(size / 8), last=True)
    level = _level(source.near(size), target.near(size), size)
    return _above_noise(level) if size / 2 < max(source.resolution, target.resolution) else level


def coarsened(source: Pyramid, target: Pyramid, level: Level) -> Level:
    """The level in voxels large enough to average out noise and to span scan rings; or itself, if it has such."""
    size = _coarsest(source, target) / 2**_TRIAL_LEVEL
    if level.size >= size:
        return level
    parts = (source, level.source), (target, level.target)
    side_by_side(lambda part: part[0].coarsened(part[1], size).normals, parts, source.points)
    return _level(source.coarsened(level.source, size), target.coarsened(level.target, size), size)


def _level(source: Surface, target: Surface, size: float) -> Level:
    return Level(source, target, size, _MAX_DISTANCE * size, _MAX_DISTANCE * size)


def _above_noise(level: Level) -> Level:
    """Make a level the last, with a robust weight that stays wide.

    Noise may come in steps that move with the sensor, as quantised depth does. They fit exactly at no motion, and a
    narrow weight would trust nothing else.
    """
    return replace(level, last=True, least_scale=2 * level.size)


def _coarsest(source: Pyramid, target: Pyramid) -> float:
    return min(source.radius, target.radius) / 3


def align_as_given(
    loop: Loop, levels: Sequence[Level], constraints: Constraints, init_error: float = math.inf
) -> tuple[State, Level]:
    """Return the pose that the levels lead to, and the finest of them.

    From a start that is known to be off by no more than `init_error`, coarser levels could only drag it away.
    """
    state = State(constraints.init, robust_scale=init_error / 2)
    for number, level in enumerate(levels):
        if level.size <= init_error or level is levels[-1]:
            state = loop.refine(state, constraints, level, number, finest=level is levels[-1])
    return state, levels[-1]


def align_automatically(
    loop: Loop,
    source: Pyramid,
    target: Pyramid,
    constraints: Constraints,
    init_error: float = math.inf,
    give_up: GiveUp | None = None,
) -> tuple[State, Level]:
    """Find the right basin on the coarse levels, then halve the voxels for as long as that sharpens the surfaces.

    A start with a known `init_error` is in its basin already. If `give_up` says that the basin is wrong, the
    fine levels are spared, and the status is "unreliable".
    """
    *coarse, level = _first_levels(source, target)
    trials = coarse[: _TRIAL_LEVEL + 1]
    if init_error < math.inf:
        start = State(constraints.init, robust_scale=init_error / 2)
        state = loop.refine(start, constraints, trials[-1], len(trials) - 1)
        sample = trials[-1].sample(state.pose)
    else:
        state, sample = _best_trial(loop, trials, constraints, hasty=give_up is not None)
    if give_up is not None and state.status != Status.NO_OVERLAP and give_up(sample):
        return replace(state, status=Status.UNRELIABLE), trials[-1]
    if give_up is not None and state.status == Status.MAX_ITERATIONS:  # the trial was cut short, but is worth finishing
        state = loop.refine(state, constraints, trials[-1], len(trials) - 1)
    number = len(coarse)
    while state.status != Status.NO_OVERLAP:
        coarser, sample = sample, level.sample(state.pose)
        if number == BASE_RUNG and _is_noise(sample, coarser):
            if loop.cost.method in (costs.POINT_TO_PLANE, costs.SYMMETRIC):  # which trust every normal
                level, number = coarse[-1], number - 1
            level = _above_noise(level)
        if level.last or not _worth_halving(number, sample, coarser):
            break
        state = loop.refine(state, constraints, level, number)
        level, number = _finer_level(source, target, level), number + 1
    return loop.refine(state, constraints, level, number, finest=True), level


def _best_trial(loop: Loop, levels: Sequence[Level], constraints: Constraints, hasty: bool) -> tuple[State, Sample]:
    """Coarse levels reach a distant pose, but can drag a partial overlap away. So try with and without them.

    Where a search can take over, be `hasty`: drop a trial that wanders for long, or beyond the reach of ICP.
    """
    last, colored, steps = levels[-1], loop.cost.method == costs.COLORED, _HASTY_ITERATIONS if hasty else math.inf

    def trial(state: State, first: int) -> tuple[State, Sample]:
        for number in range(first, len(levels)):
            if not hasty or constraints.is_within(state.pose, *REACH):
                state = loop.refine(state, constraints, levels[number], number, max_steps=steps)
        return state, last.sample(state.pose, colored)

    start = State(constraints.init)
    # Plain point-to-point ICP is the least exact cost, and the one that pulls from furthest.
    pulled = loop.refine(start, constraints, levels[0], 0, cost=Cost(costs.POINT_TO_POINT), max_steps=steps)
    trials = [trial(start, len(levels) - 1), trial(State(pulled.pose), 0)]
    apart = (trials[0][0].pose - trials[1][0].pose)[:3]
    gap = np.linalg.norm(apart @ (*constraints.center, 1)) + constraints.radius * np.linalg.norm(apart[:, :3])
    if gap > last.size and len(levels) > 2:
        trials.insert(1, trial(start, 1))
    # A trial that strays further from the start must be clearly better, as a symmetric scene offers equal fits.
    scores = [
        -1 if state.status == Status.NO_OVERLAP else sample.support() * 0.85**rank
        for rank, (state, sample) in enumerate(trials)
    ]
    return trials[int(np.argmax(scores))]


def _is_noise(sample: Sample, coarser: Sample) -> bool:
    """Whether these voxels are so small that the sensor's noise, and not the shape, turns the normals."""
    if not len(sample) or not len(coarser):
        return False
    return bool(1 - np.median(sample.cosines) > max(0.004, 1.5 * (1 - np.median(coarser.cosines))))


def _worth_halving(number: int, sample: Sample, coarser: Sample) -> bool:
    """As voxels shrink, the two clouds' normals agree better while curvature parts them, and worse once noise does."""
    level = sample.level
    if not len(sample) or not len(coarser) or number >= _DEEPEST_LEVEL or len(level.target) > _ENOUGH_POINTS:
        return False
    if number > BASE_RUNG and len(level.target) < _SURFACE_GROWTH * len(coarser.level.target):
        return False
    noise = np.median(sample.gaps) / level.size
    sharper = 1 - np.median(sample.cosines) < 0.7 * (1 - np.median(coarser.cosines))
    return bool(noise < 0.05 or sharper)
