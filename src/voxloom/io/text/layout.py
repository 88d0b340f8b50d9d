"""Tells a text file's title, header and point count from its points."""

import re
from collections import Counter
from typing import NamedTuple

from voxloom.cloud.names import simplified
from voxloom.io.fields import AXIS_WORDS, position_names
from voxloom.io.request import Source
from voxloom.io.text.dialect import COMMENT, Dialect, is_missing, restored

NAME_THEM = "Name the columns with `columns` (--columns), such as id,y,x,z."
CUSTOMARY = ("intensity", "classification", "label", "ring", "alpha", "confidence", "curvature", "gps_time")


class Layout(NamedTuple):
    start: int  # the index of the first line after the header
    header: list[str] | None
    names: list[str] | None  # None if the values must tell
    width: int


def is_count(cells: list[str]) -> bool:
    """Whether a row is the number of points that follow, as in PTS."""
    return len(cells) == 1 and re.fullmatch(r"[0-9]{1,18}", cells[0]) is not None


def _is_numbering(cells: list[str]) -> bool:
    return len(cells) >= 3 and all(cell == str(number) for number, cell in enumerate(cells))


def _header_cells(line: str, dialect: Dialect) -> list[str] | None:
    """Return a line's names if x, y and z are among them. A header may be a comment, and separated its own way."""
    line = line[marker.end() :] if (marker := COMMENT.match(line)) else line
    for delimiter in (dialect.delimiter, ",", " "):
        cells = Dialect(delimiter, ".").cells(line)
        if delimiter == " ":  # "X [m]" is one name
            cells = [cell for cell in cells if not re.fullmatch(r"[(\[].*[)\]]", cell)]
        if cells:
            cells[0] = re.sub(r"^(#+|//+)\s*|^\w+: *(?=x$)", "", cells[0], flags=re.IGNORECASE)
        if position_names(cells):
            return cells
    return None


def _names(header: list[str]) -> list[str]:
    names = [restored(cell) or f"column_{number}" for number, cell in enumerate(header, 1)]
    capitals = "".join(header).isupper()
    lowered = [name.lower() if capitals or name.lower() in CUSTOMARY else name for name in names]
    return lowered if len(set(lowered)) == len(names) else names


def _first_point(rows: list[list[str]], dialect: Dialect) -> tuple[int, int]:
    """Return the first row that looks like the bulk of the points, and their width."""
    patterns = [tuple(dialect.number(cell) is not None for cell in row) for row in rows]
    common = Counter(pattern for pattern in reversed(patterns) if sum(pattern) >= 3).most_common(1)
    if not common:
        return len(rows), 0
    usual = common[0][0]
    # A damaged first point must not pass for a title, nor "Tile 12 7" for a point.
    first = next(
        at
        for at, pattern in enumerate(patterns)
        if sum(pattern) >= 2
        and (len(pattern) == len(usual) or all(pattern) or pattern[:3] == usual[:3])
        and not (dialect.delimiter == " " and usual[0] and not pattern[0] and rows[at][0].rstrip(":").isalpha())
    )
    ragged = not all(usual)  # remarks may be absent
    return first, max(len(row) for row in rows[first:]) if ragged and dialect.delimiter != " " else len(usual)


def _check_unnamed(rows: list[list[str]], above: list[str], dialect: Dialect, source: Source) -> None:
    """Refuse to take the first three columns for x, y and z where something speaks against it."""
    width = len(rows[0])
    if len(above) == width:
        plain = width == 3 or dialect.delimiter == " "
        if not plain or AXIS_WORDS.intersection(map(simplified, above)):
            raise ValueError(f"its header, {above[:20]}, does not say which columns are x, y and z. {NAME_THEM}")
        source.notes.append(f"the line {above[:20]} is taken as a title, and the first columns as x, y, z. {NAME_THEM}")
    columns = [cells for cells in zip(*rows) if any(cells)]
    whole = [all(cell.isdecimal() and len(cell) < 19 for cell in cells) for cells in columns]
    numbered = len(columns) > 3 and whole[0] and len(set(columns[0])) == len(rows) > 1
    if numbered and not any(whole[1:4]) and dialect.numbers(columns[3]) == len(rows):
        raise ValueError(f"its first column looks like point numbers, and there is no header. {NAME_THEM}")
    if _is_numbering(rows[0]) and rows[1:] and all(not cell.isdecimal() for row in rows[1:] for cell in row[:3]):
        source.notes.append("its first point, 0, 1, 2, may be the column numbers that pandas writes. If so, remove it.")
    pointless = not any("." in cell for row in rows for cell in row)
    if dialect.delimiter == "," and source.decimal is None and pointless and width >= 6 and all(whole[1:6:2]):
        raise ValueError(
            f"the commas in {','.join(rows[0])[:80]!r} may separate whole numbers or be decimal marks. If the former, "
            "pass '.' as `decimal` (--decimal); otherwise save the file with semicolons between values."
        )


def _has_values(cells: list[str], dialect: Dialect) -> bool:
    return bool(dialect.numbers(cells) or (cells and all(map(is_missing, cells))))


def _find_header(lines: list[str], rows: list[list[str]], width: int, dialect: Dialect) -> tuple[int, list[str]] | None:
    """Return the header's line and its names. One row of nothing but numbers, such as a date, may stand above it."""
    found, numeric = list[tuple[bool, int, list[str]]](), 0
    for at, (line, row) in enumerate(zip(lines, rows)):
        numeric += dialect.numbers(row) == len(row) >= 3
        if numeric > 1 or (numeric and found):
            break
        if cells := _header_cells(line, dialect):
            if len(cells) == width and row:
                return at, cells
            if width == 3 and not row:  # a comment, such as "x y z in metres"
                cells = cells[:3]
            elif width == 4 and dialect.delimiter == " " and len(cells) > 4:  # the last name has spaces in it
                cells = [*cells[:3], " ".join(cells[3:])]
            # Of the wrong width, it is a header that the points contradict, unless it reads like a sentence.
            tabular = position_names(cells[:3]) or (dialect.delimiter != " " and len(row) == len(cells))
            if position_names(cells) and (tabular or width in (0, len(cells))):
                found.append((len(cells) == width, at, cells))
    return max(found)[1:] if found else None


def find(lines: list[str], dialect: Dialect, source: Source) -> Layout:
    """Work out a file's layout from its first lines."""
    rows = [[] if COMMENT.match(line) else dialect.cells(line) for line in lines]
    if rows and rows[0][:1] == [""] and _is_numbering(rows[0][1:]):  # pandas' header for an array, beside its index
        rows[0] = []
    first, width = _first_point(rows, dialect)
    if found := _find_header(lines, rows, width, dialect):
        at, header = found
        names = source.columns or _names(header)
        # Rows of words, such as one of units, may come between the header and the first point.
        below = (row for row in range(at + 1, len(rows)) if _has_values(rows[row], dialect))
        return Layout(next(below, at + 1), header, names, len(names))
    above = [at for at in range(first) if rows[at]]
    counted = bool(above) and is_count(rows[above[-1]])
    if above and not width and not (counted and len(above) == 1):
        raise ValueError(
            f"none of its first lines has three numbers, x, y and z; one is {lines[above[-1]].strip()[:80]!r}. If it "
            "is a table of points, give its `delimiter` (--delimiter) and `decimal` mark (--decimal)."
        )
    if source.columns is None and width:
        points = [row for row in rows[first:] if len(row) == width] or [rows[first]]
        _check_unnamed(points, next((rows[at] for at in above[::-1] if not is_count(rows[at])), []), dialect, source)
    return Layout(above[-1] if counted else first, None, source.columns, len(source.columns or ()) or width or 3)
