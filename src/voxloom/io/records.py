"""Headers and rows of fixed layout, binary or text, as several formats store them."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, BinaryIO

import numpy as np

from voxloom.frameworks.checks import MAX_ROWS
from voxloom.io.fields import Columns

MAX_HEADER = 2**20
MAX_VALUES = 2**16  # per point
BLOCK = 2**16  # values or lines handled at a time, which bounds scratch memory and lets Ctrl-C through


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


def text_lines(file: BinaryIO) -> Iterator[str]:
    """Iterate over the rest of a file's lines, less the blank ones. The file closes with the iterator."""
    return filter(str.strip, io.TextIOWrapper(file, "latin-1"))


def read_text(lines: Iterator[str], dtype: np.dtype, count: int, size: int) -> np.ndarray:
    """Parse `count` rows of numbers separated by spaces, from lines that take up `size` bytes."""
    values = sum(int(np.prod(dtype[at].shape)) for at in range(len(dtype)))
    check_count(count, (size + 1) // (2 * values))
    rows = np.empty(count, dtype)
    step = BLOCK // values + 1
    for start in range(0, count, step):
        wanted = min(step, count - start)
        block = list(islice(lines, wanted))
        if len(block) < wanted:
            check_count(count, start + len(block))
        try:
            rows[start : start + wanted] = np.loadtxt(block, dtype, comments=None, ndmin=1)
        except ValueError:
            rows[start : start + wanted] = _parse_loosely(block, dtype, values, start)
    return rows


def _parse_loosely(block: list[str], dtype: np.dtype, values: int, start: int) -> np.ndarray:
    """Accept integers written as 255.0, and name the point that is wrong in any other way."""
    table = np.empty((len(block), values))
    for at, line in enumerate(block):
        try:
            table[at] = np.reshape([float(word) for word in line.split()], values)
        except ValueError:
            raise ValueError(
                f"point {start + at + 1:,} is {line.strip()[:80]!r}, not the {values} numbers that its header "
                "promises, so it is cut short or damaged."
            ) from None
    rows, first = np.empty(len(block), dtype), 0
    for field in split_fields(rows):
        given = table[:, first : first + field[0].size].reshape(field.shape)
        first += field[0].size
        with np.errstate(all="ignore"):
            field[...] = given
        if field.dtype.kind != "f" and (wrong := np.argwhere((field != given) | (abs(given) > 2**53))).size:
            at = wrong[0, 0]
            raise ValueError(f"point {start + at + 1:,} has {given[at]} where its header promises {field.dtype.name}.")
    return rows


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
