"""How a text file separates its values and spells its numbers."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from voxloom.io.numerals import WINDOWS_NAN
from voxloom.io.request import Source

# A row that begins with a spreadsheet's error, such as #REF! or the ### of a narrow column, is no comment.
COMMENT = re.compile(r"(?!#[A-Z/0]+[!?]|#N/A|#{3,}[,;\t]-?\d)\s*(#+|//+|%)\s*")

# A spreadsheet runs a cell that begins so. Set to another delimiter, it also begins cells inside our quotation marks.
_CELL_START, _FORMULA = r"(?:^|(?<=[;\t\r\n]))", r"(?='*[^\S\t\r\n]*[=+\-@])"
_ARMED, _DISARMED = re.compile(_CELL_START + _FORMULA), re.compile(f"{_CELL_START}'{_FORMULA}")
_MISSING = frozenset(("", "-", "na", "n/a", "#n/a", "null", "none"))
_DELIMITERS = (";", "\t", "|", ",", " ")  # the least likely to be part of a value first
_WORD = re.compile(r'"((?:[^"]|"")*)"|(\S+)')
_ONE_GROUP = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def disarmed(text: str) -> str:
    """Put an apostrophe before whatever a spreadsheet would run as a formula."""
    return _ARMED.sub("'", text)


def restored(cell: str) -> str:
    """Undo `disarmed`."""
    return _DISARMED.sub("", cell) if "'" in cell else cell


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING or WINDOWS_NAN.fullmatch(cell) is not None


@dataclass(frozen=True)
class Dialect:
    """A delimiter of " " stands for any run of white space."""

    delimiter: str
    decimal: str

    def rows(self, lines: Iterable[str]) -> Iterator[list[str]]:
        """Split lines into cells, less padding and the empty cells at the end. A quoted cell may span lines."""
        if self.delimiter == " ":
            rows: Iterable[list[str]] = map(_words, lines)
        else:
            rows = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        for row in rows:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            yield cells

    def cells(self, line: str) -> list[str]:
        return next(self.rows([line]))

    @cached_property
    def _spelling(self) -> tuple[re.Pattern[str], dict[int, int | None]]:
        marks = ("," if self.decimal == "." else ".") + "'’\u00a0\u202f" + " " * (self.delimiter != ",")
        grouped = rf"[1-9]\d{{0,2}}(?:[{marks}]\d{{3}})+"
        fraction = r"\.\d*" if self.decimal == "." else r",\d+"
        number = rf"[+\-−]?(?:(?:(?:\d+|{grouped})(?:{fraction})?|\{self.decimal}\d+)(?:e[+-]?\d+)?|nan|inf|infinity)"
        return re.compile(number, re.IGNORECASE | re.ASCII), str.maketrans(f"{self.decimal}−", ".-", marks)

    def number(self, cell: str) -> str | None:
        """Return a number as Python spells it, without thousands marks, or None if the cell is no number."""
        pattern, table = self._spelling
        return cell.translate(table) if pattern.fullmatch(cell) else None

    def numbers(self, cells: Iterable[str]) -> int:
        return sum(self.number(cell) is not None for cell in cells)


def _words(line: str) -> list[str]:
    if '"' not in line:
        return line.split()
    return [bare or quoted.replace('""', '"') for quoted, bare in _WORD.findall(line)]


def _score(dialect: Dialect, lines: list[str]) -> tuple[int, int]:
    """Return how many lines are points of one width, and how many numbers they have."""
    rows, numbers = Counter[int](), 0
    for cells in map(dialect.cells, lines):
        if (found := dialect.numbers(cells)) >= 3:
            rows[len(cells)] += 1
            numbers += found
    # Only spaces can stand inside the values of another dialect, so only they must prove a steady width.
    return max(rows.values(), default=0) if dialect.delimiter in " \t" else rows.total(), numbers


def detect(lines: list[str], source: Source) -> Dialect:
    """Return the dialect that makes points of the most lines."""
    sample = "".join(lines)
    delimiters = source.delimiter or [mark for mark in _DELIMITERS if mark in sample or mark == " "]
    decimals = source.decimal or ".,"[: 1 + ("," in sample)]
    best, most = Dialect(delimiters[0], decimals[0]), 0
    for delimiter in delimiters:
        scores = {mark: _score(Dialect(delimiter, mark), lines) for mark in decimals}
        decimal = max(scores, key=scores.__getitem__)
        if scores[decimal][0] > most:
            best, most = Dialect(delimiter, decimal), scores[decimal][0]
    if len(decimals) == 1:
        return best
    numbers = [cell for line in lines for cell in best.cells(line) if best.number(cell)]
    commas = [cell for cell in numbers if "," in cell]
    if commas and all(map(_ONE_GROUP.fullmatch, commas)) and not any("." in cell for cell in numbers):
        if best.delimiter == ";":  # which is used because commas are decimal
            return Dialect(";", ",")
        raise ValueError(
            f"the comma in {commas[0]!r} may be a decimal mark or separate thousands. "
            "Give the decimal mark with `decimal` (--decimal): ',' or '.'."
        )
    return best
