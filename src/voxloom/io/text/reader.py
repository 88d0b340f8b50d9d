"""Reads a table of points: its first lines give the layout, and Arrow parses the rest block by block."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import chardet
import numpy as np

from voxloom.io import numerals
from voxloom.io.fields import AXES, COLORS, NORMALS, named
from voxloom.io.records import MAX_HEADER, MAX_VALUES
from voxloom.io.request import Columns, Source, Table
from voxloom.io.text import dialect, layout, rows, units
from voxloom.io.text.cells import Types
from voxloom.io.unnamed import guess_names
from voxloom.runtime.buffers import TEXT

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_SAMPLE = 200  # lines of points in the head
_MOST_LINES = 10_000  # in which to find them
_VALUES = re.compile(r"\d[^\d.]+\d|\d\.\d+\D+\d")  # two numbers at least, which most titles and empty rows lack
_TOTALS = ("total", "totals", "grand total", "sum", "mean", "average")
_FIXED = {
    (".pts", 4): (*AXES, "intensity"),
    (".pts", 6): (*AXES, *COLORS),
    (".pts", 7): (*AXES, "intensity", *COLORS),
    (".xyzn", 6): (*AXES, *NORMALS),
    (".xyzrgb", 6): (*AXES, *COLORS),
}


def _encoding(path: Path) -> str:
    """Ask chardet about the first stretch of the file that is more than ASCII, as ASCII fits several encodings."""
    with path.open("rb") as file:
        start = file.read(2**16)
        telling = (block for block in chain([start], iter(partial(file.read, 2**16), b"")) if not block.isascii())
        return chardet.detect(next(telling, start[:1024]), include_encodings=_ENCODINGS)["encoding"] or "utf-8"


def _head(file: TextIO) -> list[str]:
    lines, points, size = list[str](), 0, 0
    while points < _SAMPLE and len(lines) < _MOST_LINES and size < MAX_HEADER and (line := file.readline(MAX_HEADER)):
        if ("\0" in line and not lines) or len(line) == MAX_HEADER:
            raise ValueError("it is binary. Save it as text, with a point per line.")
        lines.append(line.lstrip("\ufeff"))
        size += len(line)
        points += bool(_VALUES.search(line)) and not dialect.COMMENT.match(line)
    return lines


@contextmanager
def _opened(path: Path, encoding: str) -> Iterator[TextIO]:
    with path.open(encoding=encoding) as file:
        try:
            yield file
        except UnicodeError as error:
            raise ValueError(f"it is binary, or not in one encoding throughout ({error}). Save it as UTF-8.") from None
        except csv.Error as error:
            raise ValueError(f"a quotation mark is left open, or a value is too long ({error}).") from None


def _check_last_row(parts: list[np.ndarray]) -> None:
    for text in (part for part in parts if part.dtype.kind == TEXT.kind):
        if text[-1].lower().rstrip(":") in _TOTALS and (text == text[-1]).sum() == 1:
            raise ValueError(f"its last row, {text[-1]!r}, sums up the others and is no point. Remove that row.")


def tables(source: Source) -> list[Table]:
    numerals.check_last_number(source.path)
    opened = partial(_opened, source.path, _encoding(source.path))
    with opened() as file:
        head = _head(file)
        spelling = dialect.detect(head, source.delimiter, source.decimal)
        shape = layout.find(head, spelling, source)
    if not any(map(str.strip, head)) and source.suffix == ".pts":
        raise ValueError("it is empty, without even a count of points.")
    if shape.width > MAX_VALUES:
        raise ValueError(f"it has {shape.width:,} columns, and the limit is {MAX_VALUES:,}. Put one point on a line.")
    types, crs = Types(shape, source), units.coordinate_system(shape.units)
    metadata: dict[str, Any] = {"degrees": True} if units.are_degrees(shape.units) else {}
    count = round(source.path.stat().st_size * len(head) / (sum(map(len, head)) or 1)) - shape.start

    def converted() -> Iterator[list[np.ndarray]]:
        with opened() as file:
            yield from map(types.convert, rows.blocks(file, shape, spelling, types.expected, source))

    @cache
    def first_pass() -> None:
        deque(converted() if shape.width > 3 else (), maxlen=0)

    def blocks(size: int | None) -> Iterator[Columns]:
        if size is not None:
            first_pass()
        held = list(converted()) if size is None else []
        # Integers widen when blocks are joined, but numbers above a word need their spelling back.
        steady = held and all(
            (a.dtype.kind == TEXT.kind) == (b.dtype.kind == TEXT.kind) for a, b in zip(held[0], held[-1])
        )
        found = iter(held) if steady else converted()
        first = list(islice(found, 2)) or [[np.empty(0)] * shape.width]
        given = source.columns or shape.header or [""] * shape.width
        kept = [at for at in range(shape.width) if at in types.filled or given[at]]
        names = [shape.names[at] for at in kept] if shape.names else _FIXED.get((source.suffix, len(kept)))
        if names is None:
            sample = [*first, *([part[:0] for part in parts] for parts in held[-1:])]  # in the final types
            names = guess_names([np.concatenate([parts[at] for parts in sample]) for at in kept], count, source)
            metadata["guessed"] = tuple(names)
        for parts in chain(first, found):
            yield named(zip(names, (parts[at] for at in kept)))
        _check_last_row(parts)

    return [Table(count, blocks, crs, metadata, color_scale=1 if source.suffix == ".xyzrgb" else 255)]
