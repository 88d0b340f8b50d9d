"""Headers, their counts, and binary rows of fixed layout, as several formats store them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from voxloom.io.request import Columns

MAX_HEADER = 2**20
MAX_VALUES = 2**16  # per point
_BLOCK = 2**18  # values written at a time, which bounds scratch memory and lets Ctrl-C through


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
    """Refuse a header that promises more than there is."""
    if promised > present:
        raise ValueError(
            f"its header promises {promised:,} {what}, but it holds {present:,} at most, so it is cut short or "
            "damaged. Copy or export it again."
        )


def row_type(fields: Iterable[tuple[Any, int]]) -> np.dtype:
    """Return the packed type of a row, given each field's element type and number of values."""
    fields = list(fields)
    values = sum(count for _, count in fields)
    if not 0 < values <= MAX_VALUES:
        raise ValueError(f"it has {values:,} values per point, and from 1 to {MAX_VALUES:,} are allowed.")
    return np.dtype([(f"f{at}", dtype, () if count == 1 else (count,)) for at, (dtype, count) in enumerate(fields)])


def split_fields(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[name] for name in rows.dtype.names or ()]


def read_binary(path: Path, start: int, dtype: np.dtype, count: int, rows: int | None) -> Iterator[np.ndarray]:
    """Yield the `count` rows that begin at byte `start`, so many at a time, or all at once."""
    with path.open("rb") as file:
        file.seek(start)
        check_count(count, bytes_left(file) // dtype.itemsize)
        for done in range(0, count or 1, step := rows or count or 1):
            block = np.fromfile(file, dtype, wanted := min(step, count - done))
            if len(block) < wanted:  # the file has shrunk meanwhile
                check_count(count, done + len(block))
            yield block


def check_end(file: BinaryIO) -> None:
    """Refuse a file that goes on from here with more than padding or a closing comment."""
    rest = file.read(4096).strip(b"\0\r\n\t \x1a")
    if not all(line.startswith((b"#", b"comment")) for line in rest.splitlines()):
        raise ValueError(
            "more data follows what its header describes, so the header's count or layout is wrong. Mend the header, "
            "or export the file again."
        )


def blocks(columns: Sequence[np.ndarray], values: int) -> Iterator[list[np.ndarray]]:
    """Yield rows of all the columns, about so many values at a time."""
    step = values // len(columns) + 1
    for start in range(0, len(columns[0]), step):
        yield [column[start : start + step] for column in columns]


def write_binary(file: BinaryIO, columns: Columns) -> None:
    """Write columns as packed little-endian rows."""
    dtype = np.dtype([("", values.dtype.newbyteorder("<"), values.shape[1:]) for values in columns.values()])
    for block in blocks(list(columns.values()), _BLOCK):
        rows = np.empty(len(block[0]), dtype)
        for field, values in zip(split_fields(rows), block):
            field[...] = values
        file.write(rows.data)
