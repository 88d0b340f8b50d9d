"""What `read` and `write` hand to a format's module."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Source:
    """A file to read. `suffix` names its format, and the options are those of `read`."""

    path: Path
    suffix: str
    columns: list[str] | None = None
    delimiter: str | None = None
    decimal: str | None = None
    notes: list[str] = field(default_factory=list)  # each becomes a warning


@dataclass(frozen=True)
class Target:
    """A scratch file to fill, and the record of what its format could not hold."""

    path: Path
    suffix: str
    encoding: str
    losses: dict[str, list[str]] = field(default_factory=dict)

    def lose(self, how: str, things: Iterable[str]) -> None:
        """Note a loss. `how` has {} where the things go, and those lost in one way share a warning."""
        for thing in things:
            self.losses.setdefault(how, []).append(thing)

    def drop(self, *things: str) -> None:
        self.lose("has no place for {}", things)
