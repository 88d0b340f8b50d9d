"""Reads a table of points."""

import csv
import re
from contextlib import suppress
from itertools import islice
from typing import TextIO

import numpy as np

from voxloom.cloud import PointCloud
from voxloom.io.fields import AXES, COLORS, NORMALS, assemble, customary_names, named, position_names
from voxloom.io.records import MAX_HEADER, MAX_VALUES
from voxloom.io.request import Source
from voxloom.io.text import dialect, layout
from voxloom.io.text.table import Table, TextFound

_SAMPLE = 200  # lines of points that decide the dialect and the columns' types
_MOST_LINES = 10_000  # in which to find them
_BLOCK = 2**17  # characters
_VALUES = re.compile(r"\d[^\d.]+\d|\d\.\d+\D+\d")  # two numbers at least, which most titles and empty rows lack
_MARK = re.compile(r"\d[.,]\d")
_TOTALS = ("total", "totals", "grand total", "sum", "mean", "average")
_FIXED = {
    (".pts", 6): (*AXES, *COLORS),
    (".pts", 7): (*AXES, "intensity", *COLORS),
    (".xyzn", 6): (*AXES, *NORMALS),
    (".xyzrgb", 6): (*AXES, *COLORS),
}


def _first_lines(file: TextIO) -> list[str]:
    lines, points, size = list[str](), 0, 0
    while points < _SAMPLE and len(lines) < _MOST_LINES and size < MAX_HEADER and (line := file.readline(MAX_HEADER)):
        if ("\0" in line and not lines) or len(line) == MAX_HEADER:
            raise ValueError("it is binary, or text in UTF-16. Save it as UTF-8 text, with a point per line.")
        lines.append(line)
        size += len(line)
        points += bool(_VALUES.search(line)) and not dialect.COMMENT.match(line)
    return lines


def _evidence(file: TextIO, lines: list[str]) -> list[str]:
    """Return lines that show the dialect. If the first have only whole numbers, add later ones with commas."""
    if not any(map(_MARK.search, lines[-_SAMPLE // 2 :])) and "," not in "".join(lines[-1:]):
        while (block := file.read(_BLOCK) + file.readline(MAX_HEADER)) and "," not in block:
            pass
        lines = lines + [line for line in block.split("\n") if "," in line][:_SAMPLE]
    return [line for line in lines if line.strip() and not dialect.COMMENT.match(line)]


def _read_columns(file: TextIO, source: Source) -> tuple[list[str] | None, list[np.ndarray | None]]:
    lines = _first_lines(file)
    if not any(map(str.strip, lines)) and source.suffix == ".pts":
        raise ValueError("it is empty, without even a count of points.")
    spelling = dialect.detect(_evidence(file, lines), source)
    shape = layout.find(lines, spelling, source)
    if shape.width > MAX_VALUES:
        raise ValueError(f"it has {shape.width:,} columns, and the limit is {MAX_VALUES:,}. Put one point on a line.")
    text: set[int] = set()
    while True:
        file.seek(0)
        table, block = Table(source, spelling, shape, text), "".join(list(islice(file, len(lines)))[shape.start :])
        with suppress(TextFound):
            while block or (block := file.read(_BLOCK) + file.readline()):
                table.add(block.replace("\ufeff", ""), file)  # files that were joined keep their byte order marks
                block = ""
            return shape.names, table.columns()


def read(source: Source) -> PointCloud:
    with source.path.open(encoding="utf-8-sig", errors="replace") as file:
        try:
            names, found = _read_columns(file, source)
        except csv.Error as error:
            raise ValueError(f"a quotation mark is left open, or a value is too long ({error}).") from None
    parts = [part for part in found if part is not None]
    if names is None:
        names = list(_FIXED.get((source.suffix, len(parts))) or customary_names(parts, source.notes))
    else:
        names = [name for name, part in zip(names, found) if part is not None]
    if position_names(names) is None:
        raise ValueError(f"`columns` (--columns) is {names[:20]}. Name three of the columns x, y and z.")
    texts = [part for part in parts if part.dtype.kind == "T"]
    for text in texts:
        if text[-1].lower().rstrip(":") in _TOTALS and (text == text[-1]).sum() == 1:
            raise ValueError(f"its last row, {text[-1]!r}, sums up the others and is no point. Remove that row.")
    if any((np.strings.find(text, "\ufffd") >= 0).any() for text in (np.array(names), *texts)):
        source.notes.append("some of its text is not UTF-8, and reads as \ufffd. Save the file as UTF-8 to keep it.")
    return assemble(named(zip(names, parts)), color_scale=1 if source.suffix == ".xyzrgb" else 255)
