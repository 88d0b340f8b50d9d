"""Parses a text file's points, block by block: a column at a time where a block is regular, and else cell by cell."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain

import numpy as np

from voxloom.io.fields import COLORS, position_names
from voxloom.io.numerals import WINDOWS_NAN, split_cells, to_numbers
from voxloom.io.records import check_count
from voxloom.io.request import Source
from voxloom.io.text.dialect import COMMENT, Dialect, is_missing, restored
from voxloom.io.text.layout import CUSTOMARY, NAME_THEM, Layout, is_count

_TEXT = np.dtypes.StringDType()
_LEADING_ZERO = re.compile(rb"\n\s*0\d")


class TextFound(Exception):
    """A column that began with numbers holds text, so the file must be read again."""


def _split_columns(text: str, delimiter: str) -> list[list[bytes]]:
    """Return the cells of lines by column, or no columns unless each line is one row and all are as wide."""
    if '"' in text:
        lines = list(filter(str.strip, text.split("\n")))
        try:
            rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            return []
        regular = len(rows) == len(lines) and len(set(map(len, rows))) == 1 and (delimiter != " " or "\t" not in text)
        return [list(map(str.encode, cells)) for cells in zip(*rows)] if regular else []
    data, mark = text.strip("\n").encode() + b"\n", None if delimiter == " " else delimiter.encode()
    width = len(data[: data.index(b"\n")].split(mark))
    cells = split_cells(data, width, mark)
    return [cells[at::width] for at in range(width)] if cells else []


class Table:
    """Collects the columns of a file. Each is int64 while its cells allow, else float64, else text."""

    def __init__(self, source: Source, dialect: Dialect, layout: Layout, text: set[int]) -> None:
        self._source, self._dialect, self._layout = source, dialect, layout
        self._text = text  # grows, and outlives this reading of the file
        self._line = layout.start  # lines consumed
        self._blocks: list[list[np.ndarray]] = []
        self._filled: set[int] = set()  # the columns that are not wholly empty
        self._promised: int | None = None
        axes = position_names(layout.names or ())
        self._axes = {layout.names.index(name) for name in axes} if axes and layout.names else set()

    def add(self, text: str, rest: Iterator[str]) -> None:
        """Parse a block of lines. `rest` supplies the end of a quoted cell that runs past it."""
        block = self._parse_regular(text) if self._blocks else None
        if block is None:
            block = self._parse_cells(io.StringIO(text).readlines(), rest)
        else:
            self._line += text.count("\n")
        if block:
            self._blocks.append(block)

    def columns(self) -> list[np.ndarray | None]:
        """Return every column, or None for one without a name or a value."""
        count = sum(len(block[0]) for block in self._blocks)
        promised = self._promised if self._source.suffix in (".pts", ".xyz") else None
        check_count(count if promised is None else promised, count)
        if promised is not None and promised < count:
            self._source.notes.append(f"it announces {promised:,} points but holds {count:,}, all of which are read.")
        if not self._blocks:
            return [np.empty(0)] * self._layout.width
        header = self._layout.header if self._source.columns is None else self._source.columns
        return [
            np.concatenate(parts) if at in self._filled or (header and header[at]) else None
            for at, parts in enumerate(zip(*self._blocks))
        ]

    def _parse_regular(self, text: str) -> list[np.ndarray] | None:
        """Parse lines that are all points like those before them, or return None."""
        columns, width = _split_columns(text, self._dialect.delimiter), self._layout.width
        if len(columns) < width or any(map(any, columns[width:])):
            return None
        block = []
        for at, cells in enumerate(columns[:width]):
            if (values := self._regular_column(at, cells)) is None:
                return None
            block.append(values)
        self._filled.update(at for at in range(width) if any(map(bytes.strip, columns[at])))
        return block

    def _regular_column(self, at: int, cells: list[bytes]) -> np.ndarray | None:
        if at in self._text:
            return np.array([restored(cell.decode().strip()) for cell in cells], _TEXT)
        if self._dialect.decimal == ",":
            if b"." in (joined := b"\n".join(cells)):
                return None
            cells = joined.replace(b",", b".").split(b"\n")
        if self._blocks[-1][at].dtype.kind == "i":
            coded = not self._is_measure(at) and _LEADING_ZERO.search(b"\n".join([b"", *cells]))
            return None if coded else to_numbers(cells, np.int64)
        # A row without coordinates may be an empty one, which is no point.
        return to_numbers(cells, is_nan=WINDOWS_NAN.fullmatch if at in (self._axes or range(3)) else is_missing)

    def _parse_cells(self, lines: list[str], rest: Iterator[str]) -> list[np.ndarray]:
        end, width = self._line + len(lines), self._layout.width
        rows, numbers = [], []

        def counted() -> Iterator[str]:
            for line in chain(lines, rest):
                self._line += 1
                yield line

        previous = self._line
        for cells in self._dialect.rows(counted()):
            if self._line > previous + 1:
                self._check_quotes(cells, previous + 1)
            previous = self._line
            if self._is_point(cells):
                if len(cells) > width:
                    raise self._misfit(len(cells), self._line)
                rows.append(cells)
                numbers.append(self._line)
            if self._line >= end:
                break
        block = [self._column(at, rows, numbers) for at in range(width if rows else 0)]
        # Empty cells at the end of a row were dropped, but a row without their delimiters is cut short.
        # Where names may have been split at spaces, or are the caller's, a column that no row reaches is a mistake.
        strict = self._dialect.delimiter == " " or self._source.columns
        needed = max((at + 1 for at in (set(range(width)) if strict else self._filled) - self._text), default=0)
        first = end - len(lines) + 1
        for cells, number in zip(rows, numbers):
            if len(cells) < needed and (
                self._dialect.delimiter == " "
                or lines[min(number, end) - first].count(self._dialect.delimiter) < needed - 1
            ):
                raise self._misfit(len(cells), number)
        return block

    def _check_quotes(self, cells: list[str], line: int) -> None:
        """A cell may span lines, but one that takes in a point has lost its closing quotation mark."""
        for text in (text for cell in cells for text in cell.split("\n")[1:]):
            if self._dialect.numbers(self._dialect.cells(text)) >= 3:
                raise ValueError(f"line {line:,} opens a quotation that runs over the points below. Close it.")

    def _is_point(self, cells: list[str]) -> bool:
        if not cells or cells == self._layout.header or cells == ["\x1a"]:  # DOS ends a file so
            return False
        if is_count(cells) and (self._promised is not None or self._line == self._layout.start + 1):
            self._promised = (self._promised or 0) + int(cells[0])
            return False
        return not COMMENT.match(",".join(cells[:2])) or (
            len(cells) == self._layout.width and 0 not in (self._axes or {0})
        )

    def _misfit(self, found: int, line: int) -> ValueError:
        if self._source.columns:
            cause = "`columns` (--columns) names {}. Name each column."
        elif self._layout.header:
            cause = (
                "the header names {}. Mend that line, or give the `delimiter` (--delimiter) or `columns` (--columns)."
            )
        else:
            cause = "the others have {}. The file may be cut short; mend that line."
        return ValueError(f"line {line:,} has {found} value(s), but {cause.format(self._layout.width)}")

    def _column(self, at: int, rows: list[list[str]], lines: list[int]) -> np.ndarray:
        cells = [row[at] if at < len(row) else "" for row in rows]
        if any(cells):
            self._filled.add(at)
        if at not in self._text:
            numbers = [self._dialect.number(cell) or ("nan" if is_missing(cell) else None) for cell in cells]
            if None in numbers:
                wrong = numbers.index(None)
                self._allow_text(at, cells[wrong], lines[wrong], 2 * numbers.count(None) < len(numbers))
            elif (values := self._numbers(at, numbers)) is not None:
                return values
            self._text.add(at)
            if self._blocks:
                raise TextFound
        return np.array([restored(cell) for cell in cells], _TEXT)

    def _is_measure(self, at: int) -> bool:
        """Whether a column is numbers even if they are padded with zeros."""
        names = self._layout.names
        return not names or at in self._axes or len(names[at]) == 1 or names[at] in (*CUSTOMARY, *COLORS)

    def _numbers(self, at: int, numbers: list) -> np.ndarray | None:
        """Return None for codes such as 007, or serial numbers too long for an integer: they are text."""
        if not all(number.lstrip("+-").isdecimal() for number in numbers):
            return np.array(list(map(float, numbers)))
        names = self._layout.names
        if not self._is_measure(at) and any(len(number) > 1 and number[0] == "0" for number in numbers):
            return None
        try:
            return np.array(list(map(int, numbers)), np.int64)
        except (OverflowError, ValueError):
            return np.array(list(map(float, numbers))) if at in self._axes or (not names and at < 3) else None

    def _allow_text(self, at: int, cell: str, line: int, rare: bool) -> None:
        where = f"line {line:,} has {cell[:40]!r} in column {at + 1}"
        other = Dialect(self._dialect.delimiter, "." if self._dialect.decimal == "," else ",")
        if at in self._axes or (not self._axes and len(self._filled & set(range(at))) < 3):
            if other.number(cell):
                raise ValueError(
                    f"{where}, but the decimal mark is taken to be {self._dialect.decimal!r}. "
                    "Use one mark throughout, or give it with `decimal` (--decimal)."
                )
            cure = "Mend or remove that line." if rare or self._axes or self._blocks else NAME_THEM
            raise ValueError(f"{where}, where a coordinate should be. {cure}")
        if rare or self._blocks or other.number(cell):
            self._source.notes.append(f"{where}, so that column is read as text.")
