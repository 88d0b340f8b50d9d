"""Lines of numbers as text. Arrow's CSV parser gives each the bits that `float` does, on several threads."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from voxloom.io import records
from voxloom.io.request import Columns
from voxloom.runtime.threads import get_num_threads

# How programs built with Microsoft's C library print NaN.
WINDOWS_NAN = r"[+-]?(?:1[.,]#(?:IND|[QS]NAN)0*|nan\(\w*\))"
BLOCK = 2**22  # bytes parsed at a time
_TASK = 2**17  # and by one thread, which stay in its cache


def parse(data: bytes, types: Sequence[str], delimiter: str = " ", decimal: str = ".") -> list[Any] | None:
    """Return lines as Arrow columns of "double", "int64" or "string", or None unless every line fits those types."""
    import pyarrow as pa
    from pyarrow import csv

    names = [str(at) for at in range(len(types))]
    task = max(_TASK, 4 * data.find(b"\n"))
    # Arrow's threads let go of their input after the call. With Python's memory, that aborts a process that is exiting.
    copy = pa.allocate_buffer(len(data))
    pa.FixedSizeBufferWriter(copy).write(data)
    try:
        return csv.read_csv(
            pa.BufferReader(copy),
            csv.ReadOptions(column_names=names, use_threads=get_num_threads() > 1, block_size=task),
            csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            csv.ConvertOptions(column_types=dict(zip(names, types)), null_values=[], decimal_point=decimal),
        ).columns
    except pa.ArrowInvalid:
        return None


def as_array(column: Any) -> np.ndarray:
    """Return Arrow's numbers as NumPy's. Its own `to_numpy` first imports pandas, where that is installed."""
    return np.concatenate([np.from_dlpack(chunk) for chunk in column.chunks])


def squeezed(data: bytes) -> bytes:
    """Leave one space between values, and none around them."""
    data = data.replace(b"\t", b" ").replace(b"\r", b" ")
    blank = np.frombuffer(data, np.uint8) <= ord(" ")
    if not (blank[:1].any() or (blank[1:] & blank[:-1]).any()):
        return data
    while len(data) > len(data := data.replace(b"  ", b" ")):
        pass
    return data.replace(b" \n", b"\n").replace(b"\n ", b"\n").lstrip(b" ")


def _stops_short(tail: bytes) -> bool:
    """Whether the last of some lines ends in a shorter number than any of the others, or where theirs begins."""
    mark = b"." if b"." in tail else b","
    lines = [line for line in tail.splitlines()[1:] if line.strip()][-100:]
    if len(lines) > 4 and lines[-1][-1:] in b",;|\t+-" and all(line[-1:].isdigit() for line in lines[-5:-1]):
        return re.search(rb"[,;|\t ][+-]?\Z|[eE][+-]\Z", tail[-2:]) is not None
    # Headers, comments and other elements begin otherwise, or have another number of values.
    shapes = [(line[:1].isalpha(), len(re.findall(rb"[\d%b]+" % mark, line))) for line in lines]
    alike = (line.rstrip()[-40:] for line, shape in zip(lines, shapes) if shape == shapes[-1])
    *others, last = [end[0] for line in alike if (end := re.search(rb"\d[\d%beE+-]*$" % mark, line))] or [b""]
    fractions = all(cell.count(mark) == 1 for cell in others)
    *sizes, size = (len(cell.partition(mark)[2] if fractions else cell.rpartition(mark)[2]) for cell in (*others, last))
    steady = len(set(sizes)) == 1
    return len(sizes) >= (4 if steady and fractions else 30) and size < min(sizes) - (0 if steady else 2)


def check_last_number(path: Path) -> None:
    """Refuse a file that stops inside its last number. One that has a line end after it is whole."""
    with path.open("rb") as file:
        file.seek(max(records.bytes_left(file) - 2**14, 0))
        tail = file.read().replace(b"\0", b"")  # which leaves the digits of UTF-16 too
    if re.fullmatch(rb"[\d.,;|\teE+-]", tail[-1:]) and _stops_short(tail):
        raise ValueError(
            f"it ends in {tail.split()[-1][-20:].decode('latin-1')!r}, with fewer digits than the lines before and no "
            "line end, so it seems to be cut short. Copy it again; or if that line is whole, end it with a line break."
        )


def write_rows(file: BinaryIO, columns: Columns, delimiter: str = " ") -> None:
    """Write columns as lines, each number in the shortest form that reads back the same."""
    flat = [part for values in columns.values() for part in (values.T if values.ndim == 2 else [values])]
    for block in records.blocks(flat, 2**16):
        words = [map(str, part if part.dtype.name == "float32" else part.tolist()) for part in block]
        file.write(("\n".join(map(delimiter.join, zip(*words))) + "\n").encode())
