"""PCD files of the Point Cloud Library: text, binary, or compressed with LZF."""

import struct
from typing import Any, BinaryIO

import numpy as np

from voxloom.cloud import PointCloud
from voxloom.io import numerals, records
from voxloom.io.fields import COLORS, Columns, assemble, named
from voxloom.io.request import Source, Target
from voxloom.io.storage import attribute_columns, color_columns, geometry_columns

_KEYWORDS = ("VERSION", "FIELDS", "SIZE", "TYPE", "COUNT", "WIDTH", "HEIGHT", "VIEWPOINT", "POINTS", "DATA")
_ENCODINGS = {"text": "ascii", "binary": "binary", "compressed": "binary_compressed"}
_TYPES = {f"{kind}{size}" for kind in "iuf" for size in (1, 2, 4, 8)} - {"f1"}
_PACKED = ("rgb", "rgba")  # four bytes: blue, green, red, alpha
_NO_VIEWPOINT = (0, 0, 0, 1, 0, 0, 0)
_SIZES = struct.Struct("<II")
_BEST_RATIO = 88  # LZF spends 3 bytes on a run of 264
_MAX_COMPRESSED = 2**31 - 2**27  # the LZF library counts with signed 32 bits, and may expand its input


def _read_header(file: BinaryIO) -> dict[str, list[str]]:
    header: dict[str, list[str]] = {}
    for first, *rest in records.header_lines(file):
        keyword = "FIELDS" if first.upper() == "COLUMNS" else first.upper()
        if keyword in _KEYWORDS:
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
    if len(viewpoint) == len(_NO_VIEWPOINT) and viewpoint != _NO_VIEWPOINT:
        metadata["viewpoint"] = viewpoint
    return count, metadata


def _read_compressed(file: BinaryIO, names: list[str], row: np.dtype, count: int) -> list[np.ndarray]:
    """Compressed files store whole columns, one after another."""
    import lzf

    records.check_count(_SIZES.size, records.bytes_left(file), "bytes of sizes")
    stored, size = _SIZES.unpack(file.read(_SIZES.size))
    records.check_count(stored, records.bytes_left(file), "compressed bytes")
    types = [row[at] for at in range(len(names))]
    if size != count * row.itemsize:  # PCL leaves padding out, though a header may list it
        types = [np.dtype([]) if name == "_" else dtype for name, dtype in zip(names, types)]
    if size != count * sum(dtype.itemsize for dtype in types) or size > stored * _BEST_RATIO:
        raise ValueError(f"its header promises {count:,} points, which its compressed data cannot be. It is damaged.")
    if size > _MAX_COMPRESSED:
        raise ValueError(f"it unpacks to {size:,} bytes, and the limit is {_MAX_COMPRESSED:,}. Save it as binary.")
    try:
        data = lzf.decompress(file.read(stored), size)
    except ValueError:
        data = None
    if data is None or len(data) != size:
        raise ValueError("its compressed data is damaged. Copy or export it again.")
    starts = np.cumsum([0, *(count * dtype.itemsize for dtype in types)])
    return [np.ndarray(count, dtype, data, start) for dtype, start in zip(types, starts)]


def _read_text(file: BinaryIO, names: list[str], row: np.dtype, count: int) -> list[np.ndarray]:
    packed = [name.lower() in _PACKED and row[at].itemsize == 4 and not row[at].shape for at, name in enumerate(names)]
    wide = np.dtype([("", "f8" if is_packed else row[at]) for at, is_packed in enumerate(packed)])
    rows = numerals.read_rows(file, wide, count, records.bytes_left(file))
    parts = records.split_fields(rows)
    for at in np.flatnonzero(packed):
        # Some releases of PCL declare a float and print an integer. As a float, no opaque colour is that large.
        whole = row[at].kind != "f" or bool(((parts[at] >= 0xFF000000) & (parts[at] <= 0xFFFFFFFF)).all())
        with np.errstate(all="ignore"):
            parts[at] = parts[at].astype(np.int64).astype("<u4") if whole else parts[at].astype("<f4")
    return parts


def _unpack_colors(columns: Columns) -> Columns:
    for name, values in columns.items():
        if name.lower() in _PACKED and values.ndim == 1 and values.itemsize == 4 and not columns.keys() & COLORS:
            blue, green, red, alpha = values[:, None].view(np.uint8).T
            rest = {other: part for other, part in columns.items() if other != name}
            return {"red": red, "green": green, "blue": blue, **({"alpha": alpha} if len(name) == 4 else {}), **rest}
    return columns


def read(source: Source) -> PointCloud:
    with source.path.open("rb") as file:
        header = _read_header(file)
        row, (count, metadata) = records.row_type(_fields(header)), _layout(header)
        names, encoding = header["FIELDS"], " ".join(header["DATA"]).lower()
        if encoding not in _ENCODINGS.values():
            raise ValueError(f"its DATA is {encoding[:40]!r}, not one of {', '.join(_ENCODINGS.values())}.")
        if encoding == "ascii":
            parts = _read_text(file, names, row, count)
        elif encoding == "binary" or not count:
            parts = records.split_fields(records.read_binary(file, row, count))
        else:
            parts = _read_compressed(file, names, row, count)
        records.note_surplus(file, source)
    return assemble(_unpack_colors(named(zip(names, parts))), metadata=metadata)


def _columns(target: Target, cloud: PointCloud) -> Columns:
    columns, attributes = geometry_columns(cloud, ("normal_x", "normal_y", "normal_z")), dict(cloud.attributes)
    if colors := color_columns(target, cloud, 255):
        alpha = attributes.get("alpha")
        has_alpha = alpha is not None and alpha.dtype == np.uint8 and alpha.ndim == 1
        fourth = attributes.pop("alpha") if has_alpha else np.zeros(len(cloud), np.uint8)
        packed = np.stack([*reversed(colors.values()), fourth], 1)
        # The types that PCL itself uses.
        columns["rgba" if has_alpha else "rgb"] = packed.view(
            "<u4" if has_alpha or target.encoding == "text" else "<f4"
        )[:, 0]
    taken = [*columns, *colors, *_PACKED, *map(str.upper, _PACKED)]
    return columns | attribute_columns(target, attributes.items(), taken, widest=records.MAX_VALUES)


def _compress(columns: Columns) -> bytes:
    import lzf

    size = sum(values.nbytes for values in columns.values())
    if size > _MAX_COMPRESSED:
        raise ValueError(f"the cloud takes {size:,} bytes, and the limit is {_MAX_COMPRESSED:,}. Write it as binary.")
    data = b"".join(values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes() for values in columns.values())
    stored = lzf.compress(data, size + size // 16 + 64) if size else b""
    return _SIZES.pack(len(stored), size) + stored


def write(target: Target, cloud: PointCloud) -> None:
    columns = _columns(target, cloud)
    width, height = cloud.metadata.get("grid", (0, 1))
    if width * height != len(cloud):
        width, height = len(cloud), 1
    lines = [
        ["0.7"],
        columns,
        [values.itemsize for values in columns.values()],
        [values.dtype.kind.upper() for values in columns.values()],
        [values.shape[1] if values.ndim == 2 else 1 for values in columns.values()],
        [width],
        [height],
        map(float, cloud.metadata["viewpoint"]) if "viewpoint" in cloud.metadata else _NO_VIEWPOINT,
        [len(cloud)],
        [_ENCODINGS[target.encoding]],
    ]
    with target.path.open("wb") as file:
        file.write(b"# .PCD v0.7\n")
        file.writelines(f"{keyword} {' '.join(map(str, line))}\n".encode() for keyword, line in zip(_KEYWORDS, lines))
        if target.encoding == "compressed":
            file.write(_compress(columns))
        else:
            (numerals.write_rows if target.encoding == "text" else records.write_binary)(file, columns)
