"""What passes between `read` and `write` and a format's module."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class Source:
    """A file to read. `suffix` names its format, and the options are those of `read`."""

    path: Path
    suffix: str
    columns: list[str] | None = None
    delimiter: str | None = None
    decimal: str | None = None
    notes: dict[str, bool] = field(default_factory=dict)  # and whether each has become a warning yet

    def note(self, text: str) -> None:
        self.notes.setdefault(text, False)


@dataclass(frozen=True)
class Table:
    """The points of a file, or of one of its stations, as named columns.

    Attributes:
        count: How many rows there are, as far as the file's head tells.
        blocks: Reads them anew at each call, in one block or more. Given a number, it keeps the blocks near that
            size and gives them all the same types. Given None, the caller will join them.
        color_scale: The least that integer colours can be out of.
        pose: A station's (4, 4) place in the file's frame.
    """

    count: int
    blocks: Callable[[int | None], Iterator[Columns]]
    crs: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    color_scale: int = 255
    name: str | None = None
    pose: np.ndarray | None = None


@dataclass(frozen=True)
class Target:
    """A scratch file to fill, and the record of what its format could not hold."""

    path: Path
    suffix: str
    encoding: str
    exact: bool
    losses: dict[str, list[str]] = field(default_factory=dict)

    def lose(self, how: str, things: Iterable[str]) -> None:
        """Note a loss. `how` has {} where the things go, and those lost in one way share a warning."""
        for thing in things:
            self.losses.setdefault(how, []).append(thing)

    def drop(self, *things: str) -> None:
        self.lose("has no place for {}", things)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put a file's name before the message of a ValueError, unless it is there."""
    try:
        yield
    except ValueError as error:
        if str(error).startswith(f"{path}: "):
            raise
        raise ValueError(f"{path}: {error}") from error.__cause__
