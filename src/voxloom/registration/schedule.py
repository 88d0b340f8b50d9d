"""Chooses the levels of a registration: a voxel size and a gate for each."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from voxloom.registration.matching import Matcher
from voxloom.registration.options import as_length, is_auto
from voxloom.registration.pyramid import BASE_RUNG, Pyramid
from voxloom.registration.surface import Surface

MAX_LEVELS = 64
_GATE = 3  # in voxels
_SATURATED = 1.4  # halving the voxels of a surface makes four times as many, until the points run out


@dataclass
class Level:
    """Two surfaces, and the lengths that go with them.

    Attributes:
        size: The voxel size, or about the spacing of the points where they are all kept.
        gate: The longest match.
        reach: The gate to begin with, which shrinks to `gate` as the clouds close in.
        whole: Whether smaller voxels would show no more.
    """

    source: Surface
    target: Surface
    size: float
    gate: float
    reach: float
    whole: bool = False
    match: Matcher = field(init=False)

    def __post_init__(self) -> None:
        self.match = Matcher(self.source, self.target)


def as_lengths(caller: str, name: str, value: Any) -> list[Any]:
    """Return an option as one entry per level: "auto" alone, or lengths. A voxel size may be None."""
    if is_auto(value):
        return ["auto"]
    single = isinstance(value, str | bytes) or not (isinstance(value, Sequence) or len(getattr(value, "shape", ())))
    if not single and not 1 <= len(value) <= MAX_LEVELS:
        raise ValueError(f"{caller}: {name} has {len(value)} entries. Pass one per level, from 1 to {MAX_LEVELS}.")
    sizes = name == "voxel_size"
    return [
        None if entry is None and sizes else as_length(caller, name, entry, infinite=not sizes)
        for entry in ([value] if single else value)
    ]


def check_levels(caller: str, sizes: list[Any], gates: list[Any]) -> None:
    if any((coarse or 0) < (fine or 0) for coarse, fine in pairwise(sizes)):
        raise ValueError(f"{caller}: voxel_size is {sizes}, which grows. List the levels coarsest first.")
    if len(sizes) != len(gates) and 1 not in (len(sizes), len(gates)):
        raise ValueError(
            f"{caller}: voxel_size has {len(sizes)} entries, but max_distance has {len(gates)}. "
            "Pass one of each per level, coarsest first, or a single value for all."
        )


def given_levels(source: Pyramid, target: Pyramid, sizes: list[Any], gates: list[Any]) -> list[Level]:
    """The levels that the caller asked for, with whatever is "auto" filled in."""
    count = max(len(sizes), len(gates))
    levels: list[Level] = []
    for number, (size, gate) in enumerate(zip(sizes * (count // len(sizes)), gates * (count // len(gates)))):
        if size is None:
            parts = source.at(None), target.at(None), first_levels(source, target)[-1].size
        elif size == "auto":
            ladder = first_levels(source, target)
            rung = next((rung for rung in ladder if rung.gate <= gate and number < count - 1), ladder[-1])
            parts = rung.source, rung.target, rung.size
        else:
            parts = source.at(size), target.at(size), size
        reach = gate
        if gate == "auto":
            gate = _GATE * parts[2]
            reach = gate if levels else max(gate, _coarsest(source, target))
        levels.append(Level(*parts, gate, reach))
    return levels


def first_levels(source: Pyramid, target: Pyramid) -> list[Level]:
    """The automatic levels that every pair of clouds gets. Their voxels halve from a third of the smaller radius."""
    size = _coarsest(source, target)
    levels = [Level(source.near(size), target.near(size), size, _GATE * size, _GATE * size)]
    while len(levels) <= BASE_RUNG and not levels[-1].whole:
        levels.append(finer_level(source, target, levels[-1]))
    return levels


def finer_level(source: Pyramid, target: Pyramid, level: Level) -> Level:
    """Halve the voxels. Where the points run out, take nearly all of them, with a gate wider than their spacing."""
    size = level.size / 2
    if len(target.near(size)) < _SATURATED * len(level.target):
        return replace(level, source=source.near(size / 8), target=target.near(size / 8), whole=True)
    return Level(source.near(size), target.near(size), size, _GATE * size, _GATE * size)


def _coarsest(source: Pyramid, target: Pyramid) -> float:
    return min(source.radius, target.radius) / 3
