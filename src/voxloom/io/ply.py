"""PLY files: text, or binary in either byte order. Only the vertices are read."""

import io
import mmap
from collections.abc import Iterator
from itertools import islice
from typing import BinaryIO, Literal, NamedTuple

import numpy as np

from voxloom.cloud import PointCloud
from voxloom.io import numerals, records
from voxloom.io.fields import COLORS, assemble, named
from voxloom.io.request import Source, Target
from voxloom.io.storage import attribute_columns, color_columns, geometry_columns

_NAMES = {
    "int32": "int",
    "uint32": "uint",
    "float64": "double",
    "float32": "float",
    "int16": "short",
    "uint16": "ushort",
    "int8": "char",
    "uint8": "uchar",
}
_TYPES = {word: name for name in [*_NAMES, "int64", "uint64"] for word in (name, _NAMES.get(name, name))}
_ORDERS: dict[str, Literal["=", "<", ">"]] = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}


class _Property(NamedTuple):
    name: str
    dtype: np.dtype
    length: np.dtype | None  # the type of a list's length


class _Element(NamedTuple):
    name: str
    rows: int
    properties: list[_Property]


def _read_header(file: BinaryIO) -> tuple[bool, list[_Element]]:
    """Return whether the file is text, and its elements."""
    lines = records.header_lines(file)
    if next(lines)[0].lower() != "ply":
        raise ValueError("it does not begin with 'ply', so it is not a PLY file.")
    order, elements = None, list[_Element]()
    for words in lines:
        keyword, *rest = (word.lower() for word in words)
        match keyword, rest:
            case "end_header", _:
                break
            case "format", [name, *_] if name in _ORDERS:
                order = _ORDERS[name]
            case "element", [name, count]:
                elements.append(_Element(name, records.parse_count(count, f"the size of {name[:40]!r}"), []))
            case "property", ["list", length, kind, _, *_] if (
                order and elements and kind in _TYPES and "int" in _TYPES.get(length, "")
            ):
                types = (np.dtype(_TYPES[word]).newbyteorder(order) for word in (kind, length))
                elements[-1].properties.append(_Property(" ".join(words[4:]), *types))
            case "property", [kind, _, *_] if order and elements and kind in _TYPES:
                dtype = np.dtype(_TYPES[kind]).newbyteorder(order)
                elements[-1].properties.append(_Property(" ".join(words[2:]), dtype, None))
            case "format" | "element" | "property", _:
                raise ValueError(f"its header has the line {' '.join(words)[:80]!r}, which is not valid there.")
    return order == "=", [element for element in elements if element.properties]


def _row_type(element: _Element, lengths: list[int]) -> np.dtype:
    """The type of a row whose lists have these lengths. A list is two fields: its length, then its items."""
    fields, remaining = [], iter(lengths)
    for _, dtype, length in element.properties:
        fields += [(dtype, 1)] if length is None else [(length, 1), (dtype, next(remaining))]
    return records.row_type(fields)


def _walk(data: mmap.mmap, at: int, element: _Element) -> Iterator[tuple[int, list[int]]]:
    """Yield where each binary row ends, and the lengths of its lists."""
    steps = [
        (p.dtype.itemsize, p.length and p.length.itemsize, p.length and p.length.str[0]) for p in element.properties
    ]
    for row in range(element.rows):
        lengths = []
        for size, length_size, order in steps:
            if length_size:
                lengths.append(int.from_bytes(data[at : at + length_size], "big" if order == ">" else "little"))
                size = length_size + size * lengths[-1]
            at += size
        if at > len(data):
            records.check_count(element.rows, row, f"rows of {element.name!r}")
        yield at, lengths


def _list_lengths(element: _Element, rows: np.ndarray) -> Iterator[np.ndarray]:
    fields = iter(records.split_fields(rows))
    for item in element.properties:
        if item.length is not None:
            yield next(fields)
        next(fields)


def _measure(file: BinaryIO, element: _Element) -> tuple[int, np.dtype | None]:
    """Return the bytes that a binary element takes from here, and its row type if all rows are alike."""
    what = "points" if element.name == "vertex" else f"rows of {element.name!r}"
    lists = sum(item.length is not None for item in element.properties)
    shortest = sum((item.dtype if item.length is None else item.length).itemsize for item in element.properties)
    records.check_count(element.rows, records.bytes_left(file) // shortest, what)
    if not lists or not element.rows:
        return element.rows * shortest, _row_type(element, [1] * lists)
    start = file.tell()
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        end, lengths = next(_walk(data, start, element))
        if element.rows * (end - start) <= records.bytes_left(file) and sum(lengths) < records.MAX_VALUES // 2:
            rows = np.memmap(file, _row_type(element, lengths), "r", start, element.rows)
            file.seek(start)
            if all((found == length).all() for found, length in zip(_list_lengths(element, rows), lengths)):
                return rows.nbytes, rows.dtype
        return max(end for end, _ in _walk(data, start, element)) - start, None


def _scalars_only(element: _Element, source: Source) -> _Element:
    lists = [item.name for item in element.properties if item.length is not None]
    source.notes.append(f"the lists {lists} differ in length from point to point, so they are left out.")
    return element._replace(properties=[item for item in element.properties if item.length is None])


def _binary_vertices(file: BinaryIO, elements: list[_Element], vertex: _Element, source: Source) -> PointCloud:
    for element in elements:  # all of them, so that a file cut short anywhere is refused
        size, row = _measure(file, element)
        if element is vertex:
            start, dtype = file.tell(), row
        file.seek(size, 1)
    records.note_surplus(file, source)
    file.seek(start)
    if dtype is not None:
        return _cloud(vertex, records.read_binary(file, dtype, vertex.rows))
    packed = bytearray()
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for _, lengths in _walk(data, start, vertex):
            for _, dtype, length in vertex.properties:
                if length is None:
                    packed += file.read(dtype.itemsize)
                else:
                    file.seek(length.itemsize + lengths.pop(0) * dtype.itemsize, 1)
    vertex = _scalars_only(vertex, source)
    return _cloud(vertex, np.frombuffer(packed, _row_type(vertex, [])))


def _split_line(line: bytes, element: _Element) -> tuple[bytes, list[int]]:
    """Return a text row without its lists, and their lengths."""
    words, scalars, lengths = iter(line.split()), [], []
    for item in element.properties:
        if item.length is None:
            scalars.append(next(words, b"?"))
        else:
            length = records.parse_count(next(words, b"").decode("latin-1"), f"the length of the list {item.name!r}")
            lengths.append(len(list(islice(words, min(length, len(line))))))
    return b" ".join(scalars) + b"\n", lengths


def _text_vertices(file: BinaryIO, elements: list[_Element], vertex: _Element, source: Source) -> PointCloud:
    size = records.bytes_left(file)
    for element in elements:
        blocks = numerals.line_blocks(file, element.rows)
        if element is not vertex:
            present = sum(block.count(b"\n") for block in blocks)
            records.check_count(element.rows, present, f"rows of {element.name!r}")
            continue
        rows, lengths = file, [1] * len(element.properties)
        if element.rows and any(item.length is not None for item in element.properties):
            text = b"".join(blocks)
            records.check_count(element.rows, text.count(b"\n"))
            scalars, every = zip(*(_split_line(line, element) for line in io.BytesIO(text)))
            rows, lengths = io.BytesIO(text), every[0]
            if any(found != lengths for found in every):
                element, rows = _scalars_only(element, source), io.BytesIO(b"".join(scalars))
        cloud = _cloud(element, numerals.read_rows(rows, _row_type(element, lengths), element.rows, size))
    records.note_surplus(file, source)
    return cloud


def _cloud(vertex: _Element, rows: np.ndarray) -> PointCloud:
    names = [name for item in vertex.properties for name in ([item.name] if item.length is None else ["_", item.name])]
    columns = named(zip(names, records.split_fields(rows)))
    deep = all(name in columns and columns[name].dtype.name == "uint16" for name in COLORS)
    return assemble(columns, color_scale=65535 if deep else 255)


def read(source: Source) -> PointCloud:
    with source.path.open("rb") as file:
        text, elements = _read_header(file)
        vertex = next((element for element in elements if element.name == "vertex"), None)
        if vertex is None:
            raise ValueError("its header has no 'vertex' element, so it holds no points.")
        return (_text_vertices if text else _binary_vertices)(file, elements, vertex, source)


def write(target: Target, cloud: PointCloud) -> None:
    columns = geometry_columns(cloud) | color_columns(target, cloud)
    columns |= attribute_columns(target, cloud.attributes.items(), columns, types=list(_NAMES))
    text = target.encoding == "text"
    header = [
        "ply",
        f"format {'ascii' if text else 'binary_little_endian'} 1.0",
        f"element vertex {len(cloud)}",
        *(f"property {_NAMES[values.dtype.name]} {name}" for name, values in columns.items()),
        "end_header\n",
    ]
    with target.path.open("wb") as file:
        file.write("\n".join(header).encode())
        (numerals.write_rows if text else records.write_binary)(file, columns)
