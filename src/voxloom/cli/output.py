"""What commands print: results on stdout, progress and remarks on stderr."""

import dataclasses
import enum
import json
import math
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

_LOG_INTERVAL = 10  # seconds between lines of progress when stderr is no terminal


def printable(text: object) -> str:
    """Escape control characters, so that a name from a file cannot steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(text))


def fixed(number: float, decimals: int) -> str:
    """Write a number with so many decimals, and never as minus zero."""
    return f"{round(float(number), decimals) + 0.0:.{decimals}f}"


def note(text: str) -> None:
    """Print a line on stderr."""
    print(printable(text), file=sys.stderr, flush=True)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, enum.Enum):
        value = value.value
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_json_text(result: Any) -> str:
    """Return one strict JSON document. Arrays become lists, dataclasses objects, and NaN and infinity null."""
    return json.dumps(_plain(result), allow_nan=False)


def print_json(result: Any) -> None:
    print(as_json_text(result))


def print_fields(fields: Mapping[str, object]) -> None:
    """Print labelled values in two columns. A list takes a line per item."""
    width = max(map(len, fields), default=0)
    for label, value in fields.items():
        for line in value if isinstance(value, list) else [value]:
            print(f"{label:<{width}}  {printable(line)}".rstrip())
            label = ""


class Bar:
    """Progress with the time left: a bar on stderr, or an occasional line if that is no terminal."""

    def __init__(self, display: Any, description: str, total: int | None) -> None:
        self._display, self._description, self._stage = display, description, ""
        self._id = display.add_task(printable(description), total=total, remark="")
        self._start = self._updated = self._logged = time.monotonic()

    def __call__(self, steps: int = 1, *, total: int | None = None, status: str = "") -> None:
        """Advance by some steps. A `total` replaces the earlier one."""
        self._display.update(self._id, advance=steps, total=total)
        self._show(self._display.tasks[0].percentage / 100, status)

    def report(self, stage: str, done: int, total: int | None) -> None:
        """Follow work that has stages, each of which starts the bar and its estimate afresh."""
        if stage != self._stage:
            self._stage, self._start = stage, self._updated
        share = min(done / total, 1) if total else 0
        self._display.update(self._id, completed=share, total=1)
        self._show(share, stage)

    def report_part(self, name: str, stage: str, done: int, total: int | None) -> None:
        """Follow such work within one step."""
        self(0, status=f"{name}, {stage}{f' {min(done / total, 1):.0%}' if total else ''}")

    def _show(self, share: float, status: str) -> None:
        now = self._updated = time.monotonic()
        left = f"{timedelta(seconds=round((now - self._start) * (1 - share) / share))} left" if share else ""
        remark = ", ".join(filter(None, (printable(status), left)))
        self._display.update(self._id, remark=remark)
        if self._display.disable and now - self._logged >= _LOG_INTERVAL:
            self._logged = now
            note(f"{self._description}: {f'{share:.0%}, ' if share else ''}{remark}")


@contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Bar]:
    """Show the progress of the block, which has `total` steps if that is known."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    console = Console(stderr=True)
    label, remark = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[remark]}"))
    columns = (label, BarColumn(), TaskProgressColumn(), remark)
    display = Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    )
    with nullcontext() if display.disable else display:  # older versions of Rich end with a blank line regardless
        yield Bar(display, description, total)
