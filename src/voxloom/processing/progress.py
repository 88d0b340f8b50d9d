"""How long work tells of its progress."""

from collections.abc import Callable

Report = Callable[[str, int, int | None], object]
"""Called with the name of a stage, the rows that it has done, and all of its rows if their number is known."""


def unreported(stage: str, done: int, total: int | None) -> None:
    """The `Report` of work that nobody watches."""
