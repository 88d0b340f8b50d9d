"""Writes PLY, with the faces of the file that the cloud came from while its vertices are still all there."""

import io
import struct
from collections.abc import Iterator
from typing import Any

from voxloom.io import numerals, records
from voxloom.io.clouds import Clouds
from voxloom.io.ply.elements import NAMES, Element, Mesh, split_line, walk
from voxloom.io.request import Target
from voxloom.io.storage import attribute_fields, attributes_of, color_fields, geometry_fields, header_word

_CODES = dict(zip([*NAMES, "int64", "uint64"], "iIdfhHbBqQ"))


def _layout(element: Element, lengths: list[int]) -> str:
    """Return the `struct` code of each value in a row whose lists have these lengths."""
    remaining = iter(lengths)
    return "".join(
        _CODES[dtype.name] if length is None else _CODES[length.name] + _CODES[dtype.name] * next(remaining)
        for _, dtype, length in element.properties
    )


def _rows(mesh: Mesh, element: Element, data: bytes) -> Iterator[tuple[str, Any]]:
    """Yield the layout and the values of each row."""
    if mesh.encoding == "ascii":
        for line in io.BytesIO(data.replace(b",", b".")):
            layout = _layout(element, split_line(line, element)[1])
            yield layout, [float(word) if code in "df" else int(word) for code, word in zip(layout, line.split())]
        return
    start, order = 0, ">" if "big" in mesh.encoding else "<"
    for end, lengths in walk(data, 0, element):
        yield (layout := _layout(element, lengths)), struct.unpack_from(order + layout, data, start)
        start = end


def _encoded(mesh: Mesh, element: Element, data: bytes, encoding: str) -> Iterator[bytes]:
    if encoding == mesh.encoding:
        yield data
        return
    try:
        for layout, values in _rows(mesh, element, data):
            yield (
                f"{' '.join(map(str, values))}\n".encode()
                if encoding == "ascii"
                else struct.pack(f"<{layout}", *values)
            )
    except (struct.error, ValueError) as error:
        raise ValueError(f"the rows of {element.name!r} in the mesh that was read are damaged ({error}).") from None


def _declaration(element: Element) -> Iterator[str]:
    yield f"element {header_word(element.name)} {element.rows}"
    for name, dtype, length in element.properties:
        types = [NAMES.get(kind.name, kind.name) for kind in (length, dtype) if kind is not None]
        yield f"property {'list ' * (length is not None)}{' '.join(types)} {header_word(name)}"


def write(target: Target, clouds: Clouds) -> None:
    head = clouds.head
    # Open3D, MeshLab and PCL take every colour to be out of 255.
    scale = 1 if target.exact and head.metadata.get("color_scale") != 255 else 255
    fields = geometry_fields(clouds) | color_fields(target, clouds, scale)
    fields |= attribute_fields(target, clouds, attributes_of(clouds), fields, types=list(NAMES))
    encoding = "ascii" if target.encoding == "text" else "binary_little_endian"
    mesh = head.metadata.get("mesh", Mesh(clouds.count, encoding, []))
    header = [
        "ply",
        f"format {encoding} 1.0",
        *head.metadata.get("comments", ()),
        f"element vertex {clouds.count}",
        *(f"property {NAMES[field(head).dtype.name]} {name}" for name, field in fields.items()),
        *(line for element, _ in mesh.elements for line in _declaration(element)),
        "end_header\n",
    ]
    with target.path.open("wb") as file:
        file.write("\n".join(header).encode())
        for columns in clouds.columns(fields):
            (numerals.write_rows if encoding == "ascii" else records.write_binary)(file, columns)
        for element, data in mesh.elements:
            file.writelines(_encoded(mesh, element, data, encoding))
