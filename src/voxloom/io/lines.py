"""The body of a text PLY, PCD or PTX file: a known number of lines, with numbers of known types."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from voxloom.cloud import FAR
from voxloom.io import records
from voxloom.io.numerals import BLOCK, WINDOWS_NAN, as_array, parse, squeezed

_LONGEST_LINE = 64 * records.MAX_VALUES
_BLANK_LINES = re.compile(rb"\n\s*\n")


def _without_blank_lines(text: bytes) -> bytes:
    return _BLANK_LINES.sub(b"\n", b"\n" + text)[1:]


def _next_block(file: BinaryIO, most: int) -> bytes:
    """Return from 1 to `most` whole lines, the first of them not blank, or nothing at the end of the file."""
    size = min(BLOCK, 256 * most, records.bytes_left(file))
    while (block := file.read(size) + file.readline(_LONGEST_LINE)).isspace():
        pass
    block = block.lstrip()
    if most < len(block) and most <= block.count(b"\n"):
        beyond = len(block.split(b"\n", most)[-1])
        file.seek(-beyond, 1)
        return block[: len(block) - beyond]
    return block if not block or block.endswith(b"\n") else block + b"\n"


def line_blocks(file: BinaryIO, count: int, what: str = "points") -> Iterator[bytes]:
    """Yield the next `count` lines that are not blank, several at a time."""
    done = 0
    while done < count and (block := _without_blank_lines(_next_block(file, count - done))):
        done += block.count(b"\n")
        yield block
    records.check_count(count, done, what)


def _parse_block(block: bytes, types: list[str], start: int, mend: Callable[[bytes], bytes]) -> list[Any]:
    """Commas are decimal: some writers follow their user's locale."""
    if (columns := parse(block, types)) is not None:
        return columns
    block = _without_blank_lines(squeezed(block))
    tidy = mend(block).replace(b",", b".")
    if (columns := parse(re.sub(WINDOWS_NAN.encode(), b"nan", tidy) if b"#" in tidy else tidy, types)) is not None:
        return columns
    lines = block.split(b"\n")[:-1]
    for first, last in ((0, len(lines) // 2), (len(lines) // 2, len(lines))) if len(lines) > 1 else ():
        _parse_block(b"\n".join([*lines[first:last], b""]), types, start + first, mend)
    raise ValueError(
        f"point {start + 1:,} is {block[:80].strip().decode('latin-1')!r}, not the {len(types)} numbers that its "
        "header promises, so it is cut short or damaged."
    )


def _finer_than_float32(values: np.ndarray) -> bool:
    """Whether large numbers have digits that printing no float32 would have given."""
    sizes = abs(values)
    for value in values[(sizes >= FAR) & (sizes < 1e9)][:16].tolist():
        printed = Decimal(repr(value)).normalize()
        last_digit = 10.0 ** int(printed.as_tuple().exponent)
        if abs(float(np.float32(value)) - value) > 0.6 * last_digit:  # rounding gives up to a half
            return True
    return False


def _typed(cells: Any, dtype: np.dtype, start: int) -> np.ndarray:
    """A float32 field becomes float64 if it is printed with more digits than that has, as map coordinates often are."""
    if cells.type == "string":  # 64-bit integers, which a float would round
        try:
            return as_array(cells.cast(dtype.name))
        except ValueError:
            cells = cells.cast("double")
    given = as_array(cells)
    if dtype.name == "float32" and _finer_than_float32(given):
        return given
    with np.errstate(all="ignore"):
        values = given.astype(dtype, copy=False)
    if dtype.kind != "f" and (wrong := np.flatnonzero(values != given)).size:
        raise ValueError(f"point {start + wrong[0] + 1:,} has {given[wrong[0]]} where its header promises {dtype}.")
    return values


class Rows:
    """So many lines of numbers separated by spaces, from a byte of a file on.

    `row` gives their fields. `special` has, by field, a function that takes its cells as Arrow strings instead.
    `mend` rewrites lines that do not fit as they are. With `last`, nothing may follow them.
    """

    def __init__(
        self,
        path: Path,
        start: int,
        row: np.dtype,
        count: int,
        *,
        last: bool,
        special: Mapping[int, Callable[[Any], np.ndarray]] = {},
        mend: Callable[[bytes], bytes] = bytes,
    ) -> None:
        self._path, self._start, self._count = path, start, count
        self._last, self._special, self._mend = last, special, mend
        self._fields = [row[at] for at in range(len(row.names or ()))]
        self._types = [
            "string" if at in special or field.base.name in ("int64", "uint64") else "double"
            for at, field in enumerate(self._fields)
            for _ in range(math.prod(field.shape))
        ]
        self._widest: list[np.dtype] | None = None
        records.check_count(count, (path.stat().st_size - start + 1) // (2 * len(self._types)))

    def blocks(self, rows: int | None) -> Iterator[list[np.ndarray]]:
        """Yield the fields block by block, as `Table.blocks` asks."""
        if rows is None or not any(field.base.name == "float32" for field in self._fields):
            return self._parsed()
        if self._widest is None:
            found = {tuple(part.dtype for part in parts) for parts in self._parsed()}
            self._widest = [np.result_type(*types) for types in zip(*found)]
        widest = self._widest
        return ([part.astype(dtype, copy=False) for part, dtype in zip(parts, widest)] for parts in self._parsed())

    def _parsed(self) -> Iterator[list[np.ndarray]]:
        done = 0
        with self._path.open("rb") as file:
            file.seek(self._start)
            while done < self._count and (block := _next_block(file, self._count - done)):
                columns = _parse_block(block, self._types, done, self._mend)
                cells, rows = iter(columns), len(columns[0])
                yield [self._field(at, cells, done, rows) for at in range(len(self._fields))]
                done += rows
            records.check_count(self._count, done)
            if self._last:
                records.check_end(file)
        if not done:
            yield [np.empty(0, field) for field in self._fields]

    def _field(self, at: int, cells: Iterator[Any], start: int, rows: int) -> np.ndarray:
        field = self._fields[at]
        if at in self._special:
            return self._special[at](next(cells))
        if not field.shape:
            return _typed(next(cells), field, start)
        parts = [_typed(next(cells), field.base, start) for _ in range(field.shape[0])]
        return np.stack(parts, 1) if parts else np.empty(rows, field)
