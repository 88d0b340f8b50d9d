"""How a text file separates its values and spells its numbers."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from voxloom.io.numerals import WINDOWS_NAN

# A row that begins with a spreadsheet's error, such as #REF! or the ### of a narrow column, is no comment.
COMMENT = re.compile(r"(?!#[A-Z/0]+[!?]|#N/A|#{3,}[,;\t]-?\d)\s*(#+|//+|%|```)\s*")

# A spreadsheet runs a cell that begins so. Set to another delimiter, it also begins cells inside our quotation marks.
_CELL_START, _FORMULA = r"(?:^|(?<=[;\t\r\n]))", r"(?='*[^\S\t\r\n]*[=+\-@])"
_ARMED, _DISARMED = re.compile(_CELL_START + _FORMULA), re.compile(f"{_CELL_START}'{_FORMULA}")
MISSING = rf"|-|na|#?n/a|null|none|{WINDOWS_NAN}"
_DELIMITERS = (";", "\t", "|", ",", " ")  # the least likely to be part of a value first
_WORD = re.compile(r'"((?:[^"]|"")*)"|([^ \t\n]+)')


def disarmed(text: str) -> str:
    """Put an apostrophe before whatever a spreadsheet would run as a formula."""
    return _ARMED.sub("'", text)


def restored(cell: str) -> str:
    """Undo `disarmed`."""
    return _DISARMED.sub("", cell) if "'" in cell else cell


@dataclass(frozen=True)
class Dialect:
    """A delimiter of " " stands for any run of spaces and tabs. A decimal mark of "" is one that has yet to show."""

    delimiter: str
    decimal: str = ""

    def rows(self, lines: Iterable[str]) -> Iterator[list[str]]:
        """Split lines into cells, less their padding. A quoted cell may span lines."""
        if self.delimiter == " ":
            return ([bare or quoted.replace('""', '"') for quoted, bare in _WORD.findall(line)] for line in lines)
        rows = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        return ([cell.strip() for cell in row] for row in rows)

    def cells(self, line: str) -> list[str]:
        return trimmed(next(self.rows([line])))

    def quoted(self, text: str) -> dict[int, str]:
        """Return by column those cells in the first row of some text that stand in quotation marks."""
        cells = next(self.rows(text.splitlines(keepends=True)), [])
        masked = self.cells(re.sub(r'"[^"]*"', "\a", text).partition("\n")[0])
        return {at: cell for at, (cell, mask) in enumerate(zip(cells, masked)) if mask.startswith("\a")}

    @cached_property
    def thousands(self) -> str:
        return ("." if self.decimal == "," else ",") + "'’\u00a0\u202f\u2009 "

    @cached_property
    def number(self) -> re.Pattern[str]:
        """Matches a number with one kind of thousands mark at most, in a form that Arrow's expressions take too."""
        fraction = r",\d+" if self.decimal == "," else r"\.\d*"
        # Between commas, the "5 200" of "10,5 200,3" is no number, but "5 200.3" is.
        unsure = " " * (self.delimiter == ",")
        groups = "|".join(rf"(?:[{mark}]\d{{3}})+(?:{fraction}){'?' * (mark != unsure)}" for mark in self.thousands)
        digits = rf"\d+(?:{fraction})?|[{self.decimal or '.'}]\d+|[1-9]\d{{0,2}}(?:{groups})"
        return re.compile(rf"[+\-−]?(?:(?:{digits})(?:e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII)

    def numbers(self, cells: Iterable[str]) -> int:
        return sum(self.number.fullmatch(cell) is not None for cell in cells)


def trimmed(cells: list[str]) -> list[str]:
    """Return a row without the empty cells at its end."""
    return cells[: max((at + 1 for at, cell in enumerate(cells) if cell), default=0)] if "" in cells[-1:] else cells


def _score(dialect: Dialect, lines: list[str]) -> tuple[int, int]:
    """Return how many lines are points of one width, and how many numbers they have."""
    rows, numbers = Counter[int](), 0
    for cells in (next(dialect.rows([line])) for line in lines):  # with the empty cells at their ends
        if (found := dialect.numbers(cells)) >= 3:
            rows[len(cells)] += 1
            numbers += found
    # Only spaces can stand inside the values of another dialect, so only they must prove a steady width.
    return max(rows.values(), default=0) if dialect.delimiter in " \t" else rows.total(), numbers


def detect(lines: list[str], delimiter: str | None, decimal: str | None) -> Dialect:
    """Return the dialect that makes points of the most lines, given what is known of it."""
    lines = [line for line in lines if not COMMENT.match(line)]
    sample = "".join(lines)
    delimiters = delimiter or [mark for mark in _DELIMITERS if mark in sample or mark == " "]
    decimals = decimal or ".,"[: 1 + ("," in sample)]
    scores = {(a, b): _score(Dialect(a, b), lines) for a in delimiters for b in decimals}
    delimiter = max(scores, key=lambda marks: scores[marks][0])[0]
    best = Dialect(delimiter, max(decimals, key=lambda mark: scores[delimiter, mark]))
    if decimal:
        return best
    marked = [cell for line in lines for cell in best.cells(line) if re.search("[.,]", cell) and best.numbers([cell])]
    commas = [cell for cell in marked if "," in cell]
    if commas and scores[delimiter, "."] == scores[delimiter, ","]:
        if delimiter == ";" and commas == marked:  # which is used because commas are decimal
            return Dialect(";", ",")
        raise ValueError(
            f"the comma in {commas[0]!r} may be a decimal mark or separate thousands. "
            "Give the decimal mark with `decimal` (--decimal): ',' or '.'."
        )
    return best if marked else Dialect(delimiter)
