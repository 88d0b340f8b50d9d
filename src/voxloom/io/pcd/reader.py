"""Reads PCD."""

import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from voxloom.io import numerals, records
from voxloom.io.fields import COLORS, named
from voxloom.io.lines import Rows
from voxloom.io.request import Columns, Source, Table

KEYWORDS = ("VERSION", "FIELDS", "SIZE", "TYPE", "COUNT", "WIDTH", "HEIGHT", "VIEWPOINT", "POINTS", "DATA")
ENCODINGS = {"text": "ascii", "binary": "binary", "compressed": "binary_compressed"}
_TYPES = {f"{kind}{size}" for kind in "iuf" for size in (1, 2, 4, 8)} - {"f1"}
PACKED = ("rgb", "rgba")  # four bytes: blue, green, red, alpha
_QUADS = ("f4", "u4", "i4")
NO_VIEWPOINT = (0, 0, 0, 1, 0, 0, 0)
SIZES = struct.Struct("<II")
_BEST_RATIO = 88  # LZF spends 3 bytes on a run of 264
MAX_COMPRESSED = 2**31 - 2**27  # the LZF library counts with signed 32 bits, and may expand its input


def _read_header(file: BinaryIO) -> dict[str, list[str]]:
    header: dict[str, list[str]] = {}
    for first, *rest in records.header_lines(file):
        keyword = "FIELDS" if first.upper() == "COLUMNS" else first.upper()
        if keyword in KEYWORDS:
            header[keyword] = rest
        elif not first.startswith("#"):
            raise ValueError(f"its header has a line that begins with {first[:40]!r}, so it is not a PCD file.")
        if keyword == "DATA":
            break
    return header


def _fields(header: dict[str, list[str]]) -> list[tuple[np.dtype, int]]:
    """Return each field's element type and number of values."""
    if not (names := header.get("FIELDS")):
        raise ValueError("its header has no FIELDS, so it is damaged.")
    defaults = {"TYPE": "F", "SIZE": "4", "COUNT": "1"}
    kinds, sizes, counts = lines = [header.get(key, [default] * len(names)) for key, default in defaults.items()]
    if any(len(line) != len(names) for line in lines):
        raise ValueError("the FIELDS, SIZE, TYPE and COUNT lines of its header differ in length.")
    codes = [kind.lower() + size for kind, size in zip(kinds, sizes)]
    if unknown := set(codes) - _TYPES:
        raise ValueError(f"its header has TYPE and SIZE {unknown.pop().upper()[:40]!r}, which is no PCD type.")
    return [(np.dtype(f"<{code}"), records.parse_count(count, "a COUNT")) for code, count in zip(codes, counts)]


def _layout(header: dict[str, list[str]]) -> tuple[int, dict[str, Any]]:
    """Return the number of points, and what else the header says of them."""
    keys = [key for key in ("WIDTH", "HEIGHT", "POINTS") if key in header]
    given = {key: records.parse_count(" ".join(header[key]), key) for key in keys}
    if "WIDTH" not in given and "POINTS" not in given:
        raise ValueError("its header has neither POINTS nor WIDTH, so the number of points is unknown.")
    height = given.get("HEIGHT", 1)
    width = given["WIDTH"] if "WIDTH" in given else given["POINTS"] // max(height, 1)
    count = given.get("POINTS", width * height)
    if width * height not in (0, count):
        raise ValueError(f"its header promises {count:,} points, but WIDTH times HEIGHT is {width * height:,}.")
    metadata: dict[str, Any] = {"grid": (width, height)} if min(width, height) > 1 else {}
    try:
        viewpoint = tuple(float(word.replace(",", ".")) for word in header.get("VIEWPOINT", ()))
    except ValueError:
        raise ValueError("the VIEWPOINT in its header is not all numbers, so it is damaged.") from None
    if len(viewpoint) == len(NO_VIEWPOINT) and viewpoint != NO_VIEWPOINT:
        metadata["viewpoint"] = viewpoint
    return count, metadata


def _read_compressed(file: BinaryIO, names: list[str], row: np.dtype, count: int) -> list[np.ndarray]:
    """Compressed files store whole columns, one after another."""
    import lzf

    records.check_count(SIZES.size, records.bytes_left(file), "bytes of sizes")
    stored, size = SIZES.unpack(file.read(SIZES.size))
    records.check_count(stored, records.bytes_left(file), "compressed bytes")
    types = [row[at] for at in range(len(names))]
    if size != count * row.itemsize:  # PCL leaves padding out, though a header may list it
        types = [np.dtype([]) if name == "_" else dtype for name, dtype in zip(names, types)]
    if size != count * sum(dtype.itemsize for dtype in types) or size > stored * _BEST_RATIO:
        raise ValueError(f"its header promises {count:,} points, which its compressed data cannot be. It is damaged.")
    if size > MAX_COMPRESSED:
        raise ValueError(f"it unpacks to {size:,} bytes, and the limit is {MAX_COMPRESSED:,}. Save it as binary.")
    try:
        data = lzf.decompress(file.read(stored), size)
    except ValueError:
        data = None
    if data is None or len(data) != size:
        raise ValueError("its compressed data is damaged. Copy or export it again.")
    starts = np.cumsum([0, *(count * dtype.itemsize for dtype in types)])
    return [np.ndarray(count, dtype, data, start) for dtype, start in zip(types, starts)]


def _packed_text(cells: Any) -> np.ndarray:
    """Whatever type is declared, some writers print the four bytes as an integer, and others as a float."""
    import pyarrow.compute as pc

    values = cells.cast("double").to_numpy()
    whole = pc.match_substring_regex(cells, r"^-?\d{1,10}(\.0*)?$").to_numpy()
    with np.errstate(all="ignore"):
        return np.where(whole, values.astype(np.int64).astype("<u4"), values.astype("<f4").view("<u4"))


def _unpack_colors(columns: Columns) -> Columns:
    for name, values in columns.items():
        if name.lower() in PACKED and values.ndim == 1 and values.itemsize == 4 and not columns.keys() & COLORS:
            blue, green, red, alpha = np.ascontiguousarray(values)[:, None].view(np.uint8).T
            rest = {other: part for other, part in columns.items() if other != name}
            return {"red": red, "green": green, "blue": blue, **({"alpha": alpha} if len(name) == 4 else {}), **rest}
    return columns


def tables(source: Source) -> list[Table]:
    path = source.path
    with path.open("rb") as file:
        header = _read_header(file)
        row, (count, metadata) = records.row_type(_fields(header)), _layout(header)
        names, encoding, start = header["FIELDS"], " ".join(header["DATA"]).lower(), file.tell()
        if encoding not in ENCODINGS.values():
            raise ValueError(f"its DATA is {encoding[:40]!r}, not one of {', '.join(ENCODINGS.values())}.")
        if encoding == "ascii":
            numerals.check_last_number(path)
            packed = [at for at, name in enumerate(names) if name.lower() in PACKED and row[at].str[1:] in _QUADS]
            lines = Rows(path, start, row, count, last=True, special=dict.fromkeys(packed, _packed_text))
        elif encoding == "binary" or not count:
            records.check_count(count, records.bytes_left(file) // row.itemsize)
            file.seek(count * row.itemsize, 1)
            records.check_end(file)
        else:
            unpacked = _read_compressed(file, names, row, count)
            records.check_end(file)

    def fields(rows: int | None) -> Iterator[list[np.ndarray]]:
        if encoding == "ascii":
            return lines.blocks(rows)
        if encoding == "binary" or not count:
            return map(records.split_fields, records.read_binary(path, start, row, count, rows))
        step = rows or count
        return ([part[first : first + step] for part in unpacked] for first in range(0, count, step))

    def blocks(rows: int | None) -> Iterator[Columns]:
        return (_unpack_colors(named(zip(names, parts))) for parts in fields(rows))

    return [Table(count, blocks, metadata=metadata)]
