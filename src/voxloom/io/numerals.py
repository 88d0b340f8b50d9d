"""Lines of numbers as text. fastnumbers gives each the bits that `float` does, in under half of NumPy's time."""

import math
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, BinaryIO

import numpy as np

from voxloom.cloud import FAR
from voxloom.io import records
from voxloom.io.fields import Columns

# How programs built with Microsoft's C library print NaN.
WINDOWS_NAN = re.compile(r"[+-]?(1[.,]#(IND|[QS]NAN)0*|nan\(\w*\))", re.IGNORECASE)

_BLOCK = 2**17  # bytes, whose cells stay in cache
_LONGEST_LINE = 64 * records.MAX_VALUES
_BLANK_LINES = re.compile(rb"\n\s*\n")
_END = b"\0"  # a cell that marks the end of a line


def _without_blank_lines(text: bytes) -> bytes:
    return _BLANK_LINES.sub(b"\n", b"\n" + text)[1:]


def split_cells(text: bytes, width: int, delimiter: bytes | None = None) -> list[bytes] | None:
    """Return the cells of whole lines, row after row, or None unless each line has `width` or is blank."""
    return _split(text, width, delimiter) or _split(_without_blank_lines(text), width, delimiter)


def _split(text: bytes, width: int, delimiter: bytes | None) -> list[bytes] | None:
    """One split of all the lines takes half the time of one for each."""
    gap = delimiter or b" "
    marked = text.replace(b"\n", gap + _END + gap)
    cells, rows = marked.split(delimiter), (len(marked) - len(text)) // (2 * len(gap))
    if delimiter:
        cells.pop()
    ends = slice(width, None, width + 1)
    if _END in text or len(cells) != rows * (width + 1) or cells[ends].count(_END) != rows:
        return None
    del cells[ends]
    return cells


def to_numbers(
    cells: list[bytes], dtype: Any = np.float64, is_nan: Callable[[str], object] = WINDOWS_NAN.fullmatch
) -> np.ndarray | None:
    """Return cells as numbers, or None if `dtype` cannot hold one. `is_nan` judges those that are no number."""
    from fastnumbers import try_array

    def other(cell: bytes) -> float:
        if np.dtype(dtype).kind != "f" or not is_nan(cell.decode().strip()):
            raise ValueError(cell)
        return math.nan

    try:
        return try_array(cells, dtype=dtype, on_fail=other)
    except (ValueError, OverflowError):
        return None


def _next_block(file: BinaryIO, most: int) -> bytes:
    """Return from 1 to `most` whole lines, the first of them not blank, or nothing at the end of the file."""
    while (block := file.read(_BLOCK) + file.readline(_LONGEST_LINE)).isspace():
        pass
    block = block.lstrip()
    if most < len(block) and most <= block.count(b"\n"):
        beyond = len(block.split(b"\n", most)[-1])
        file.seek(-beyond, 1)
        return block[: len(block) - beyond]
    return block if not block or block.endswith(b"\n") else block + b"\n"


def line_blocks(file: BinaryIO, count: int) -> Iterator[bytes]:
    """Yield the next `count` lines that are not blank, or as many as there are, several at a time."""
    while count and (block := _without_blank_lines(_next_block(file, count))):
        count -= block.count(b"\n")
        yield block


def read_rows(file: BinaryIO, dtype: np.dtype, count: int, size: int) -> np.ndarray:
    """Parse `count` rows of numbers separated by spaces, from lines that take up at most `size` bytes.

    A float32 field becomes float64 if it is printed with more digits than float32 has, as map coordinates often are.
    """
    widths = {name: math.prod(dtype[name].shape) for name in dtype.names or ()}
    width = sum(widths.values())
    records.check_count(count, (size + 1) // (2 * width))
    rows, start = np.empty(count, dtype), 0
    while start < count and (block := _next_block(file, count - start)):
        cells, table = _parse(block, width, start)
        first, large = 0, (abs(table) >= FAR).any()
        for name, span in widths.items():
            given, kind = table[:, first : first + span], rows.dtype[name].base
            if large and kind.kind != "f" and kind.itemsize == 8 and (abs(given) >= 2**53).any():
                exact = to_numbers([cells[at] for at in range(len(cells)) if 0 <= at % width - first < span], kind.name)
                given = given if exact is None else exact
            elif large and kind.name == "float32" and not dtype[name].shape and _finer_than_float32(given):
                rows = rows.astype([(other, "f8" if other == name else rows.dtype[other]) for other in widths])
            _fill(rows[name][start : start + len(table)], given, start)
            first += span
        start += len(table)
    records.check_count(count, start)
    return rows


def _parse(block: bytes, width: int, start: int) -> tuple[list[bytes], np.ndarray]:
    """Return a block's cells and numbers. Commas are decimal: some writers follow their user's locale."""
    cells = split_cells(block.replace(b",", b"."), width)
    if cells is not None and (values := to_numbers(cells)) is not None:
        return cells, values.reshape(-1, width)
    lines = _without_blank_lines(block).split(b"\n")[:-1]
    for at, line in enumerate(lines[:-1]):
        _parse(line + b"\n", width, start + at)
    raise ValueError(
        f"point {start + len(lines):,} is {lines[-1].strip()[:80].decode('latin-1')!r}, not the {width} numbers that "
        "its header promises, so it is cut short or damaged."
    )


def _finer_than_float32(values: np.ndarray) -> bool:
    """Whether large numbers have digits that printing no float32 would have given."""
    for value in values[(abs(values) >= FAR) & (abs(values) < 1e9)][:16].tolist():
        printed = Decimal(repr(value)).normalize()
        last_digit = 10.0 ** int(printed.as_tuple().exponent)
        if abs(float(np.float32(value)) - value) > 0.6 * last_digit:  # rounding gives up to a half
            return True
    return False


def _fill(field: np.ndarray, given: np.ndarray, start: int) -> None:
    given = given.reshape(field.shape)
    with np.errstate(all="ignore"):
        field[...] = given
    if field.dtype.kind != "f" and (wrong := np.nonzero(field != given)[0]).size:
        at = wrong[0]
        raise ValueError(f"point {start + at + 1:,} has {given[at]} where its header promises {field.dtype}.")


def write_rows(file: BinaryIO, columns: Columns, delimiter: str = " ") -> None:
    """Write columns as lines, each number in the shortest form that reads back the same."""
    flat = [part for values in columns.values() for part in (values.T if values.ndim == 2 else [values])]
    for block in records.blocks(flat, _BLOCK // 2):
        words = [map(str, part if part.dtype.name == "float32" else part.tolist()) for part in block]
        file.write(("\n".join(map(delimiter.join, zip(*words))) + "\n").encode())
