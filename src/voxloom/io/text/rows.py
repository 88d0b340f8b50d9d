"""Splits the lines below a table's head into columns of cells."""

from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest
from typing import Any, NamedTuple, TextIO

import pyarrow as pa

from voxloom.io import numerals
from voxloom.io.records import MAX_HEADER
from voxloom.io.request import Source
from voxloom.io.text.dialect import COMMENT, Dialect, detect, trimmed
from voxloom.io.text.layout import Layout, is_count

_BLOCK = numerals.BLOCK // 2  # characters
_LONGEST_QUOTATION = 1000  # lines
LONG = 2**53  # from here on, float64 rounds whole numbers


class Block(NamedTuple):
    columns: list[Any]  # Arrow strings, or numbers already
    lines: Sequence[int]  # the number of each row's line
    dialect: Dialect


def _may_be_rounded(column: Any) -> bool:
    return column.type == "double" and bool((abs(numerals.as_array(column)) >= LONG).any())


def _regular(text: str, layout: Layout, dialect: Dialect, expected: list[str]) -> list[Any] | None:
    """Let Arrow split lines that are all points. It turns down comments, gaps and the rarer spellings of x, y and z."""
    mark, quoted = dialect.delimiter, '"' in text
    data = numerals.squeezed(text.encode()) if mark == " " else text.encode()
    if not mark.isascii() or (quoted and (data != text.encode() if mark == " " else ' "' in text)):
        return None
    spare = [] if mark == " " or quoted else ["string"] * (text.count(mark, 0, text.find("\n")) + 1 - layout.width)
    for types in (expected, ["double" if at in layout.axes else "string" for at in range(layout.width)]):
        columns = numerals.parse(data, types + spare, mark, dialect.decimal or ".")
        if columns and not any(_may_be_rounded(cells) for at, cells in enumerate(columns) if at not in layout.axes):
            wider = any(any(column.unique().to_pylist()) for column in columns[layout.width :])
            return None if wider or (quoted and len(columns[0]) != text.count("\n")) else columns[: layout.width]
    return None


def _irregular(text: str, line: int, layout: Layout, dialect: Dialect, counts: list[int]) -> Block:
    """Go through lines one by one, leaving out those that are no points. Lines that count points go to `counts`."""
    rows, lines = [], []
    for raw in dialect.rows(part + "\n" for part in text.split("\n")):
        cells, further = trimmed(raw), "".join(raw).split("\n")[1:]
        number, line = line + 1, line + 1 + len(further)
        if any(dialect.numbers(dialect.cells(part)) >= 3 for part in further):
            raise ValueError(f"line {number:,} opens a quotation that runs over the points below. Close it.")
        if not cells or cells in (layout.header, ["\x1a"]):  # DOS ends a file so
            continue
        if is_count(cells) and (counts or number == layout.start + 1):
            counts.append(int(cells[0]))
        elif not COMMENT.match(",".join(cells[:2])) or (len(cells) == layout.width and 0 not in layout.axes):
            if len(cells) > layout.width or len(raw) < layout.least:
                cause = " The file may be cut short." if len(cells) < layout.width else ""
                raise ValueError(
                    f"line {number:,} has {len(cells)} value(s), not {layout.width}.{cause} Mend or remove that "
                    "line, or give the `delimiter` (--delimiter) or a name for each column (`columns`, --columns)."
                )
            rows.append(cells)
            lines.append(number)
    columns = list(zip_longest(*rows, [""] * layout.width, fillvalue=""))
    return Block([pa.chunked_array([cells[:-1]], pa.string()) for cells in columns], lines, dialect)


def _texts(file: TextIO) -> Iterator[str]:
    """Yield whole lines, several at a time. The first comes alone, since a count would slow its block down."""
    text = "".join(islice(file, 1))
    while text:
        if '"' in text and text.count('"') % 2:
            for line in islice(file, _LONGEST_QUOTATION):
                text += line
                if line.count('"') % 2:
                    break
        yield text.replace("\ufeff", "") + "\n" * (text[-1] != "\n")  # joined files keep their byte order marks
        text = file.read(_BLOCK) + file.readline(MAX_HEADER)


def blocks(file: TextIO, layout: Layout, dialect: Dialect, expected: list[str], source: Source) -> Iterator[Block]:
    """Yield the points of a file that stands at its start. `expected` has the types to try first, and may change."""
    line, points, counts = sum(1 for _ in islice(file, layout.start)), 0, list[int]()
    for text in _texts(file):
        if not dialect.decimal and ("." in text or ("," in text and dialect.delimiter != ",")):
            marked = (part for part in text.split("\n") if "." in part or "," in part)
            dialect = detect(list(islice(marked, 200)), dialect.delimiter, None)
        body = text.rstrip("\n") + "\n" if text.endswith("\n\n") else text
        if columns := _regular(body, layout, dialect, expected):
            block = Block(columns, range(line + 1, line + 1 + len(columns[0])), dialect)
            line += len(block.lines) + len(text) - len(body)
        else:
            block = _irregular(text, line, layout, dialect, counts)
            line += text.count("\n")
        points += len(block.lines)
        if block.lines:
            yield block
    if sum(counts) > points:
        raise ValueError(
            f"it promises {sum(counts):,} points in line {layout.start + 1}, but holds {points:,}, so it is cut short. "
            "Copy or export it again; or if that line is no count, remove it."
        )
    if counts and sum(counts) < points:
        source.note(f"it announces {sum(counts):,} points but holds {points:,}, all of which are read.")
