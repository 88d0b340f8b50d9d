"""What commands print: results on stdout, progress and remarks on stderr."""

import dataclasses
import enum
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

_LOG_INTERVAL = 10  # seconds between lines of progress when stderr is no terminal


def printable(text: object) -> str:
    """Escape control characters, so that a name from a file cannot steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(text))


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


def print_json(result: Any) -> None:
    """Print one strict JSON document. Arrays become lists, dataclasses objects, and NaN and infinity null."""
    print(json.dumps(_plain(result), allow_nan=False))


def print_fields(fields: Mapping[str, object]) -> None:
    """Print labelled values in two columns. A list takes a line per item."""
    width = max(map(len, fields), default=0)
    for label, value in fields.items():
        for line in value if isinstance(value, list) else [value]:
            print(f"{label:<{width}}  {printable(line)}".rstrip())
            label = ""


@contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Show a bar with the time left on stderr, or an occasional line if that is no terminal.

    Yields `advance(steps=1, *, total=None, status="")`; a `total` replaces the one given here.
    """
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    label, remark = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[remark]}"))
    columns = (label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), remark)
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
    task = bar.add_task(printable(description), total=total, remark="")
    start = logged = time.monotonic()

    def advance(steps: float = 1, *, total: float | None = None, status: str = "") -> None:
        nonlocal logged
        bar.update(task, advance=steps, total=total)
        now, share = time.monotonic(), bar.tasks[0].percentage / 100
        left = f"{timedelta(seconds=round((now - start) * (1 - share) / share))} left" if share else ""
        remarks = [text for text in (left, printable(status)) if text]
        bar.update(task, remark=", ".join(remarks))
        if bar.disable and now - logged >= _LOG_INTERVAL:
            logged = now
            note(f"{description}: {', '.join([f'{share:.0%}', *remarks] if share else remarks or ['working'])}")

    with bar:
        yield advance
