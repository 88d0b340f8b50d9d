"""A PLY header, and where the rows of its elements lie."""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import BinaryIO, Literal, NamedTuple

import numpy as np

from voxloom.io import records

NAMES = {
    "int32": "int",
    "uint32": "uint",
    "float64": "double",
    "float32": "float",
    "int16": "short",
    "uint16": "ushort",
    "int8": "char",
    "uint8": "uchar",
}
_TYPES = {word: name for name in [*NAMES, "int64", "uint64"] for word in (name, NAMES.get(name, name))}
_ORDERS: dict[str, Literal["=", "<", ">"]] = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}


class Property(NamedTuple):
    name: str
    dtype: np.dtype
    length: np.dtype | None  # the type of a list's length


class Element(NamedTuple):
    name: str
    rows: int
    properties: list[Property]


@dataclass(frozen=True, eq=False, repr=False)
class Mesh:
    """The elements beside a file's vertices, such as its faces, as they were stored."""

    vertices: int
    encoding: str
    elements: list[tuple[Element, bytes]]


def read_header(file: BinaryIO) -> tuple[str, list[Element], list[str]]:
    """Return the file's encoding, its elements, and the lines that are comments."""
    lines = records.header_lines(file)
    if next(lines)[0].lower() != "ply":
        raise ValueError("it does not begin with 'ply', so it is not a PLY file.")
    encoding, order, elements, comments = "", None, list[Element](), list[str]()
    for words in lines:
        keyword, *rest = (word.lower() for word in words)
        match keyword, rest:
            case "end_header", _:
                break
            case "format", [name, *_] if name in _ORDERS:
                encoding, order = name, _ORDERS[name]
            case "comment" | "obj_info", [_, *_]:
                comments.append(" ".join([keyword, *words[1:]]))
            case "element", [name, count]:
                elements.append(Element(name, records.parse_count(count, f"the size of {name[:40]!r}"), []))
            case "property", ["list", length, kind, _, *_] if (
                order and elements and kind in _TYPES and "int" in _TYPES.get(length, "")
            ):
                types = (np.dtype(_TYPES[word]).newbyteorder(order) for word in (kind, length))
                elements[-1].properties.append(Property(" ".join(words[4:]), *types))
            case "property", [kind, _, *_] if order and elements and kind in _TYPES:
                dtype = np.dtype(_TYPES[kind]).newbyteorder(order)
                elements[-1].properties.append(Property(" ".join(words[2:]), dtype, None))
            case "format" | "element" | "property", _:
                raise ValueError(f"its header has the line {' '.join(words)[:80]!r}, which is not valid there.")
    return encoding, [element for element in elements if element.properties], comments


def row_type(element: Element, lengths: list[int]) -> np.dtype:
    """The type of a row whose lists have these lengths. A list is two fields: its length, then its items."""
    fields, remaining = [], iter(lengths)
    for _, dtype, length in element.properties:
        fields += [(dtype, 1)] if length is None else [(length, 1), (dtype, next(remaining))]
    return records.row_type(fields)


def walk(data: mmap.mmap | bytes, at: int, element: Element) -> Iterator[tuple[int, list[int]]]:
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


def _list_lengths(element: Element, rows: np.ndarray) -> Iterator[np.ndarray]:
    fields = iter(records.split_fields(rows))
    for item in element.properties:
        if item.length is not None:
            yield next(fields)
        next(fields)


def measure(file: BinaryIO, element: Element) -> tuple[int, np.dtype | None]:
    """Return the bytes that a binary element takes from here, and its row type if all rows are alike."""
    what = "points" if element.name == "vertex" else f"rows of {element.name!r}"
    lists = sum(item.length is not None for item in element.properties)
    shortest = sum((item.dtype if item.length is None else item.length).itemsize for item in element.properties)
    records.check_count(element.rows, records.bytes_left(file) // shortest, what)
    if not lists or not element.rows:
        return element.rows * shortest, row_type(element, [1] * lists)
    start = file.tell()
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        end, lengths = next(walk(data, start, element))
        if element.rows * (end - start) <= records.bytes_left(file) and sum(lengths) < records.MAX_VALUES // 2:
            rows = np.memmap(file, row_type(element, lengths), "r", start, element.rows)
            file.seek(start)
            if all((found == length).all() for found, length in zip(_list_lengths(element, rows), lengths)):
                return rows.nbytes, rows.dtype
        return max(end for end, _ in walk(data, start, element)) - start, None


def split_line(line: bytes, element: Element) -> tuple[bytes, list[int]]:
    """Return a text row without its lists, and their lengths."""
    words, scalars, lengths = iter(line.split()), [], []
    for item in element.properties:
        if item.length is None:
            scalars.append(next(words, b"?"))
        else:
            length = records.parse_count(next(words, b"").decode("latin-1"), f"the length of the list {item.name!r}")
            lengths.append(len(list(islice(words, min(length, len(line))))))
    return b" ".join(scalars) + b"\n", lengths
