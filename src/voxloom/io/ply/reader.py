"""Reads the vertices of a PLY file, and keeps its other elements and its comments for `write`."""

import io
import mmap
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from voxloom.io import lines, numerals, records
from voxloom.io.fields import named
from voxloom.io.ply.elements import Element, Mesh, measure, read_header, row_type, split_line, walk
from voxloom.io.request import Columns, Source, Table

Parts = Callable[[int | None], Iterator[list[np.ndarray]]]

_IN_SPACE = re.compile(r"(n|normal_|view_p)?x")  # an element with such a property would not follow a transform


def _scalars_only(element: Element, source: Source) -> Element:
    lists = [item.name for item in element.properties if item.length is not None]
    source.note(f"the lists {lists} differ in length from point to point, so they are left out.")
    return element._replace(properties=[item for item in element.properties if item.length is None])


def _ragged_rows(path: Path, start: int, vertex: Element, row: np.dtype, rows: int | None) -> Iterator[np.ndarray]:
    """Yield binary rows without their lists."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        file.seek(start)
        remaining = walk(data, start, vertex)
        while block := list(islice(remaining, rows)):
            packed = bytearray()
            for _, lengths in block:
                for _, dtype, length in vertex.properties:
                    if length is None:
                        packed += file.read(dtype.itemsize)
                    else:
                        file.seek(length.itemsize + lengths.pop(0) * dtype.itemsize, 1)
            yield np.frombuffer(packed, row)


def _binary_vertices(file: BinaryIO, vertex: Element, source: Source) -> tuple[Element, Parts]:
    """Pass over the vertices. Return them less any ragged lists, and the way to read them."""
    start, (size, row) = file.tell(), measure(file, vertex)
    file.seek(start + size)
    if row is not None:
        return vertex, lambda n: map(records.split_fields, records.read_binary(source.path, start, row, vertex.rows, n))
    kept = _scalars_only(vertex, source)
    return kept, lambda n: map(records.split_fields, _ragged_rows(source.path, start, vertex, row_type(kept, []), n))


def _text_vertices(file: BinaryIO, vertex: Element, source: Source, last: bool) -> tuple[Element, Parts]:
    """Likewise for text. Plain vertices at the end of the file need no passing over."""
    start, kept, found = file.tell(), vertex, set[tuple[int, ...]]()
    has_lists = any(item.length is not None for item in vertex.properties)
    for block in lines.line_blocks(file, vertex.rows) if has_lists or not last else ():
        if has_lists and len(found) < 2:
            found.update(tuple(split_line(line, vertex)[1]) for line in io.BytesIO(block))
    if len(found) > 1:
        kept = _scalars_only(vertex, source)

    def mend(block: bytes) -> bytes:
        return block if kept is vertex else b"".join(split_line(line, vertex)[0] for line in io.BytesIO(block))

    row = row_type(kept, list(found.pop()) if found else [1] * len(kept.properties))
    return kept, lines.Rows(source.path, start, row, vertex.rows, last=last, mend=mend).blocks


def tables(source: Source) -> list[Table]:
    with source.path.open("rb") as file:
        encoding, elements, comments = read_header(file)
        vertex = next((element for element in elements if element.name == "vertex"), None)
        if vertex is None:
            raise ValueError("its header has no 'vertex' element, so it holds no points.")
        elements = [element for element in elements if element.rows or element is vertex]
        text, others, lost = encoding == "ascii", [], set()
        if text:
            numerals.check_last_number(source.path)
        for element in elements:  # all of them, so that a file cut short anywhere is refused
            if element is vertex:
                last = vertex is elements[-1]
                kept, parts = (
                    _text_vertices(file, vertex, source, last) if text else _binary_vertices(file, vertex, source)
                )
                continue
            rows = f"rows of {element.name!r}"
            data = (
                b"".join(lines.line_blocks(file, element.rows, rows)) if text else file.read(measure(file, element)[0])
            )
            if any(_IN_SPACE.fullmatch(item.name) for item in element.properties):
                lost.add(f"the {element.name!r} element of the PLY file")
            else:
                others.append((element, data))
        if not (text and last):
            records.check_end(file)
    names = [name for item in kept.properties for name in ([item.name] if item.length is None else ["_", item.name])]
    metadata: dict[str, Any] = {"lost": lost} if lost else {}
    if comments:
        metadata["comments"] = tuple(comments)
    if others:
        metadata["mesh"] = Mesh(vertex.rows, encoding, others)

    def blocks(rows: int | None) -> Iterator[Columns]:
        return (named(zip(names, block)) for block in parts(rows))

    return [Table(vertex.rows, blocks, metadata=metadata)]
