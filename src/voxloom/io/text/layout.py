"""Works out a table's layout from its first lines: which are its title, its header and its count."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from voxloom.cloud.names import simplified
from voxloom.io.fields import AXIS_WORDS, position_names
from voxloom.io.request import Source
from voxloom.io.text.dialect import COMMENT, Dialect, restored
from voxloom.io.text.units import stated_unit
from voxloom.io.unnamed import NAME_THEM

CUSTOMARY = ("intensity", "classification", "label", "ring", "alpha", "confidence", "curvature", "gps_time")
_RASTER = re.compile(r"\s*(ncols\s+\d+\s+nrows|nrows\s+\d+\s+ncols|dsaa\s|north:\s.*\s+south:)", re.IGNORECASE)


class Layout(NamedTuple):
    start: int  # the index of the first line after the header
    header: list[str] | None
    names: list[str] | None  # None if the values must tell
    width: int
    least: int  # the cells that a row must have; remarks at its end may be absent
    axes: list[int]  # the columns of x, y and z
    units: Sequence[str] = ("", "", "")  # theirs, as far as the header gives them
    quoted: Collection[int] = ()  # the columns in needless quotation marks beside bare coordinates
    texts: Collection[int] = ()  # and those with a quoted name too. Others may be integers, which GDAL quotes


def is_count(cells: list[str]) -> bool:
    """Whether a row is the number of points that follow, as in PTS."""
    return len(cells) == 1 and re.fullmatch(r"[0-9]{1,18}", cells[0]) is not None


def _has_pandas_header(rows: list[list[str]]) -> bool:
    """Whether the first row numbers the columns of an array, beside an index or above fractions."""
    cells = [cell for row in rows[:1] for cell in row if cell]
    numbering = len(cells) >= 3 and cells == list(map(str, range(len(cells))))
    return numbering and len(rows) > 1 and not (rows[0][0] and any(c.isdecimal() for row in rows[1:] for c in row[:3]))


def _header_cells(line: str, dialect: Dialect) -> list[str] | None:
    """Return a line's names if x, y and z are among them. A header may be a comment, and separated its own way."""
    line = line[marker.end() :] if (marker := COMMENT.match(line)) else line
    for delimiter in (dialect.delimiter, ",", " "):
        cells = Dialect(delimiter).cells(line)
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


def _first_point(rows: list[list[str]], dialect: Dialect) -> tuple[int, int, int]:
    """Return the first row that looks like the bulk of the points, their width, and where their numbers end."""
    patterns = [tuple(dialect.number.fullmatch(cell) is not None for cell in row) for row in rows]
    common = Counter(pattern for pattern in reversed(patterns) if sum(pattern) >= 3).most_common(1)
    if not common:
        return len(rows), 0, 0
    usual = common[0][0]
    # A damaged first point must not pass for a title, nor "Tile 12 7" for a point.
    first = next(
        at
        for at, pattern in enumerate(patterns)
        if sum(pattern) >= 2
        and (len(pattern) == len(usual) or all(pattern) or pattern[:3] == usual[:3])
        and not (dialect.delimiter == " " and usual[0] and not pattern[0] and rows[at][0].rstrip(":").isalpha())
    )
    width = len(usual) if all(usual) or dialect.delimiter == " " else max(map(len, rows[first:]))
    return first, width, len(usual) - usual[::-1].index(True)


def _check_unnamed(rows: list[list[str]], above: list[str], dialect: Dialect, source: Source) -> None:
    """Refuse to take the first three columns for x, y and z where something speaks against it."""
    width = len(rows[0])
    if len(above) == width:
        plain = width == 3 or dialect.delimiter == " "
        if not plain or AXIS_WORDS.intersection(map(simplified, above)):
            raise ValueError(f"its header, {above[:20]}, does not say which columns are x, y and z. {NAME_THEM}")
        source.note(f"the line {above[:20]} is taken as a title, and the first columns as x, y, z. {NAME_THEM}")
    odd = (cell for row in rows for cell in row[1:6:2])
    if dialect == Dialect(",") and width >= 6 and all(map(str.isdecimal, odd)):
        raise ValueError(
            f"the commas in {','.join(rows[0])[:80]!r} may separate whole numbers or be decimal marks. If the former, "
            "pass '.' as `decimal` (--decimal); otherwise save the file with semicolons between values."
        )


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
            elif width == 4 < len(cells) and dialect.delimiter == " " and "\t" not in line:  # a last name with spaces
                cells = [*cells[:3], " ".join(cells[3:])]
            # Of the wrong width, it is a header that the points contradict, unless it reads like a sentence.
            tabular = position_names(cells[:3]) or (dialect.delimiter != " " and len(row) == len(cells))
            if position_names(cells) and (tabular or width in (0, len(cells))):
                found.append((len(cells) == width, at, cells))
    return max(found)[1:] if found else None


def _quoting(
    points: str, header: str, names: dict[int, str], axes: list[int], dialect: Dialect
) -> tuple[list[int], list[int]]:
    """Return a layout's `quoted` and `texts`, by the first of the points."""
    cells = dialect.quoted(points)
    if not cells.keys().isdisjoint(axes):
        return [], []
    needless = [at for at, cell in cells.items() if dialect.delimiter not in cell]
    return needless, [at for at in cells if f'"{names.get(at)}"' in header]


def find(lines: list[str], dialect: Dialect, source: Source) -> Layout:
    if _RASTER.match("".join(lines[:3])):
        raise ValueError("it is a raster grid, not a table of points. Make one with: gdal_translate -of XYZ IN OUT.xyz")
    rows = [[] if COMMENT.match(line) else dialect.cells(line) for line in lines]
    if dialect.delimiter != " " and _has_pandas_header(rows):
        rows[0] = []
    first, width, least = _first_point(rows, dialect)
    above = [at for at in range(first) if rows[at]]
    points = [row for row in rows[first:] if len(row) == width] or rows[first : first + 1]
    if found := _find_header(lines, rows, width, dialect):
        at, header = found
        # Rows of words, such as one of units, may come between the header and the first point.
        start = next((row for row in range(at + 1, len(rows)) if dialect.numbers(rows[row])), at + 1)
        names: list[str] | None = source.columns or _names(header)
    else:
        counted = bool(above) and is_count(rows[above[-1]])
        if above and not width and not (counted and len(above) == 1):
            raise ValueError(
                f"none of its first lines has three numbers, x, y and z; one is {lines[above[-1]].strip()[:80]!r}. If "
                "it is a table of points, give its `delimiter` (--delimiter) and `decimal` mark (--decimal)."
            )
        if source.columns is None and width:
            title = next((rows[at] for at in above[::-1] if not is_count(rows[at])), [])
            _check_unnamed(points, title, dialect, source)
        start, names = above[-1] if counted else first, source.columns
    if names is None:
        axes = [at for at, cells in enumerate(zip(*points)) if any(cells)][:3] or [0, 1, 2]
        return Layout(start, None, None, width or 3, least, axes)
    if (positions := position_names(names)) is None:
        raise ValueError(f"`columns` (--columns) is {names[:20]}. Name three of the columns x, y and z.")
    # Where names may have been split at spaces, or are the caller's, a column that no row reaches is a mistake.
    if (dialect.delimiter == " " or source.columns) and all(len(row) < len(names) for row in rows[start:]):
        least = len(names)
    axes = [names.index(name) for name in positions]
    least = min(max(least, max(axes) + 1), len(names))
    if not found:
        return Layout(start, None, names, len(names), least, axes)
    own, below = dict(enumerate(header)), dict(enumerate(rows[at + 1] if start > at + 1 else ()))
    units = [stated_unit(own.get(axis, names[axis]), lines[at], below.get(axis, "")) for axis in axes]
    quoting = _quoting("".join(lines[first:]), lines[at], own, axes, dialect)
    return Layout(start, header, names, len(names), least, axes, units, *quoting)
