"""Headers and rows of fixed layout, binary or text, as several formats store them."""

import io
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, BinaryIO

import numpy as np

from voxloom.frameworks.checks import MAX_ROWS
from voxloom.io.fields import Columns

MAX_HEADER = 2**20
MAX_VALUES = 2**16  # per point
BLOCK = 2**16  # values or lines handled at a time, which bounds scratch memory and lets Ctrl-C through
LARGE = 2**24  # bytes of text that repay loading the compiled parser
SURPLUS = "more data follows what its header describes, and is not read. The header may be wrong."


def header_lines(file: BinaryIO) -> Iterator[list[str]]:
    """Yield the words of each line that has any, until the caller has seen the header's last."""
    while line := file.readline(MAX_HEADER):
        if file.tell() > MAX_HEADER:
            raise ValueError(f"its header does not end within {MAX_HEADER:,} bytes, so it is damaged.")
        if words := line.decode("utf-8-sig", "replace").split():
            yield words
    raise ValueError("it ends before its header does, so it is cut short or of another format.")


def parse_count(word: str, what: str) -> int:
    """Read a header's count of something."""
    if not (word.isascii() and word.isdecimal() and len(word) < 20):
        raise ValueError(f"its header gives {word[:40]!r} as {what}, which is no count.")
    return int(word)


def bytes_left(file: BinaryIO) -> int:
    return max(os.fstat(file.fileno()).st_size - file.tell(), 0)


def check_count(promised: int, present: int, what: str = "points") -> None:
    """Refuse a header that promises more than there is, or than voxloom can hold."""
    if promised > present:
        raise ValueError(
            f"its header promises {promised:,} {what}, but it holds {present:,} at most, so it is cut short or "
            "damaged. Copy or export it again."
        )
    if promised > MAX_ROWS:
        raise ValueError(f"it has {promised:,} {what}, and the limit is {MAX_ROWS:,}. Split it into tiles.")


def row_type(fields: Iterable[tuple[Any, int]]) -> np.dtype:
    """Return the packed type of a row, given each field's element type and number of values."""
    fields = list(fields)
    values = sum(count for _, count in fields)
    if not 0 < values <= MAX_VALUES:
        raise ValueError(f"it has {values:,} values per point, and from 1 to {MAX_VALUES:,} are allowed.")
    return np.dtype([(f"f{at}", dtype, () if count == 1 else (count,)) for at, (dtype, count) in enumerate(fields)])


def split_fields(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[name] for name in rows.dtype.names or ()]


def read_binary(file: BinaryIO, dtype: np.dtype, count: int) -> np.ndarray:
    """Read `count` rows, once it is clear that they are there."""
    check_count(count, bytes_left(file) // dtype.itemsize)
    rows = np.fromfile(file, dtype, count)
    check_count(count, len(rows))
    return rows


@contextmanager
def text_lines(file: BinaryIO) -> Iterator[Iterator[str]]:
    """Yield the rest of a file's lines, less the blank ones, and then close it."""
    with io.TextIOWrapper(file, "latin-1") as text:
        yield filter(str.strip, text)


def read_text(lines: Iterator[str], dtype: np.dtype, count: int, size: int) -> np.ndarray:
    """Parse `count` rows of numbers separated by spaces, from lines that take up `size` bytes."""
    widths = [math.prod(dtype[name].shape) for name in dtype.names or ()]
    check_count(count, (size + 1) // (2 * sum(widths)))
    rows = np.empty(count, dtype)
    step = BLOCK // sum(widths) + 1
    for start in range(0, count, step):
        block = list(islice(lines, min(step, count - start)))
        if len(block) < min(step, count - start):
            check_count(count, start + len(block))
        table, first = _parse(block, sum(widths), start, size), 0
        for field, width in zip(split_fields(rows[start : start + step]), widths):
            given = table[:, first : first + width].reshape(field.shape)
            if field.dtype.kind != "f" and field.itemsize == 8 and (abs(given) >= 2**53).any():
                given = np.loadtxt(block, field.dtype, usecols=range(first, first + width)).reshape(field.shape)
            with np.errstate(all="ignore"):
                field[...] = given
            if field.dtype.kind != "f" and (wrong := np.nonzero(field != given)[0]).size:
                at = wrong[0]
                raise ValueError(f"point {start + at + 1:,} has {given[at]} where its header promises {field.dtype}.")
            first += width
    return rows


def parse_table(lines: list[str], width: int, size: int, delimiter: str | None = None) -> np.ndarray | None:
    """Return lines from a file of `size` bytes as a float64 table, or None unless each has `width` numbers or none."""
    if size > LARGE:
        from voxloom.io.scanner import scan

        if (table := scan(lines, width, delimiter)) is not None:
            return table
    try:
        table = np.loadtxt(lines, comments=None, delimiter=delimiter, quotechar='"' if delimiter else None, ndmin=2)
    except ValueError:
        return None
    return table if table.shape[1] == width else None


def _parse(block: list[str], width: int, start: int, size: int) -> np.ndarray:
    table = parse_table(block, width, size)
    if table is None:
        at = next(at for at, line in enumerate(block) if parse_table([line], width, 0) is None)
        raise ValueError(
            f"point {start + at + 1:,} is {block[at].strip()[:80]!r}, not the {width} numbers that its header "
            "promises, so it is cut short or damaged."
        )
    return table


def _blocks(columns: Sequence[np.ndarray], values: int) -> Iterator[list[np.ndarray]]:
    step = values // len(columns) + 1
    for start in range(0, len(columns[0]), step):
        yield [column[start : start + step] for column in columns]


def write_binary(file: BinaryIO, columns: Columns) -> None:
    """Write columns as packed little-endian rows."""
    dtype = np.dtype([("", values.dtype.newbyteorder("<"), values.shape[1:]) for values in columns.values()])
    for block in _blocks(list(columns.values()), 4 * BLOCK):
        rows = np.empty(len(block[0]), dtype)
        for field, values in zip(split_fields(rows), block):
            field[...] = values
        file.write(rows.data)


def write_text(file: BinaryIO, columns: Columns, delimiter: str = " ") -> None:
    """Write columns as lines, each number in the shortest form that reads back the same."""
    flat = [part for values in columns.values() for part in (values.T if values.ndim == 2 else [values])]
    for block in _blocks(flat, BLOCK):
        words = [map(str, part if part.dtype.name == "float32" else part.tolist()) for part in block]
        file.write(("\n".join(map(delimiter.join, zip(*words))) + "\n").encode())
