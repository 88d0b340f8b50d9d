"""Takes a pose down through the levels."""

from collections.abc import Sequence

import numpy as np

from voxloom.registration import costs
from voxloom.registration.freedom import Freedom
from voxloom.registration.loop import Loop, State
from voxloom.registration.pyramid import BASE_RUNG, Pyramid
from voxloom.registration.results import Status
from voxloom.registration.samples import Sample
from voxloom.registration.schedule import Level, finer_level, first_levels
from voxloom.registration.system import Cost

_TRIAL_LEVEL = 3
_DEEPEST_LEVEL = 12
_ENOUGH_POINTS = 200_000
_SURFACE_GROWTH = 2.5  # halving the voxels makes four times as many on a surface, but twice on a scan line


def align_as_given(loop: Loop, levels: Sequence[Level], freedom: Freedom) -> tuple[State, Level]:
    """Return the pose that the levels lead to, and the finest of them."""
    state = State(freedom.init)
    for number, level in enumerate(levels):
        state = loop.refine(state, freedom, level, number, finest=number == len(levels) - 1)
    return state, levels[-1]


def align_automatically(loop: Loop, source: Pyramid, target: Pyramid, freedom: Freedom) -> tuple[State, Level]:
    """Find the right basin on the coarse levels, then halve the voxels for as long as that sharpens the surfaces."""
    *coarse, level = first_levels(source, target)
    state, sample = _best_trial(loop, coarse[: _TRIAL_LEVEL + 1], freedom)
    number = len(coarse)
    while state.status != Status.NO_OVERLAP:
        coarser, sample = sample, _sample(level, state)
        if level.whole or not _worth_halving(level, number, sample, coarser, len(coarse[-1].target)):
            break
        state = loop.refine(state, freedom, level, number)
        coarse.append(level)
        level, number = finer_level(source, target, level), number + 1
    return loop.refine(state, freedom, level, number, finest=True), level


def _best_trial(loop: Loop, levels: Sequence[Level], freedom: Freedom) -> tuple[State, Sample]:
    """Coarse levels reach a distant pose, but can drag a partial overlap away. So try with and without them."""
    last, colored = levels[-1], loop.cost.method == costs.COLORED

    def trial(state: State, first: int) -> tuple[State, Sample]:
        for number in range(first, len(levels)):
            state = loop.refine(state, freedom, levels[number], number)
        return state, _sample(last, state, colored)

    start = State(freedom.init)
    # Plain point-to-point ICP is the least exact cost, and the one that pulls from furthest.
    pulled = loop.refine(start, freedom, levels[0], 0, cost=Cost(costs.POINT_TO_POINT))
    trials = [trial(start, len(levels) - 1), trial(State(pulled.pose), 0)]
    apart = (trials[0][0].pose - trials[1][0].pose)[:3]
    gap = np.linalg.norm(apart @ (*freedom.center, 1)) + freedom.radius * np.linalg.norm(apart[:, :3])
    if gap > last.size and len(levels) > 2:
        trials.insert(1, trial(start, 1))
    # A trial that strays further from the start must be clearly better, as a symmetric scene offers equal fits.
    scores = [
        -1 if state.status == Status.NO_OVERLAP else sample.support(last.size) * 0.85**rank
        for rank, (state, sample) in enumerate(trials)
    ]
    return trials[int(np.argmax(scores))]


def _sample(level: Level, state: State, colored: bool = False) -> Sample:
    matches = level.match(state.pose, level.gate**2)
    return Sample(level, matches, int((matches >= 0).sum()), state.pose, colored)


def _worth_halving(level: Level, number: int, sample: Sample, coarser: Sample, coarser_points: int) -> bool:
    """As voxels shrink, the two clouds' normals agree better while curvature parts them, and worse once noise does."""
    if not len(sample) or not len(coarser) or number >= _DEEPEST_LEVEL or len(level.target) > _ENOUGH_POINTS:
        return False
    if number > BASE_RUNG and len(level.target) < _SURFACE_GROWTH * coarser_points:
        return False
    noise = np.median(sample.gaps()) / level.size
    sharper = 1 - np.median(sample.cosines) < 0.7 * (1 - np.median(coarser.cosines))
    return bool(noise < 0.05 or sharper)
