"""Reads a LAS header. laspy trusts its counts and its extra bytes, so they are checked against the file first."""

import io
import struct
from typing import Any, BinaryIO

import laspy
import numpy as np
from laspy.vlrs.known import ExtraBytesStruct, ExtraBytesVlr

from voxloom.io.las import codec
from voxloom.io.records import check_count

DAMAGED = "it is cut short or damaged"
_RECORD_HEADER, _EXTENDED_RECORD_HEADER = 54, 60
_EXTRA_BYTES, _HIDDEN = 4, 65004  # their record's number, and one under which laspy leaves it alone


def peek(file: BinaryIO, position: int, layout: str) -> tuple[int, ...]:
    end = position + struct.calcsize(layout)
    check_count(end, file.seek(0, io.SEEK_END), "bytes")
    file.seek(position)
    return struct.unpack(layout, file.read(end - position))


def _hide_extra_bytes(data: bytearray, at: int, records: int) -> None:
    for _ in range(records):
        user, number, length = struct.unpack_from("<2x16sHH", data, at)
        if user.startswith(b"LASF_Spec\0") and number == _EXTRA_BYTES:
            struct.pack_into("<H", data, at + 18, _HIDDEN)
        at += _RECORD_HEADER + length


def _descriptions(data: bytes, point_format: Any, room: int) -> list[Any]:
    """Return those descriptions of extra fields that the points have bytes for, each under a name of its own."""
    size, found, used = ExtraBytesStruct.size(), list[Any](), 0
    taken = {"", *"xyz", *point_format.dimension_names, *point_format.dtype().names}
    for start in range(0, len(data) - size + 1, size):
        item = ExtraBytesStruct.from_buffer_copy(data, start)
        if used == room or item.data_type > 30 or not (item.data_type or item.options):
            break
        used += item.dtype().itemsize
        if used > room:  # fields were removed, and there is no telling which
            return []
        name = item.name.decode(errors="ignore")
        if name in taken:
            name = next(n for n in (f"extra_{name[:24]}", f"extra_{len(found)}_{name[:18]}") if n not in taken)
        taken.add(name)
        item.name, item.description = name.encode()[:32], item.description.decode(errors="ignore").encode()
        if item.data_type and item.scale is not None and not all(item.scale):
            item.scale = None
        found.append(item)
    return found


def _describe_extra_bytes(header: Any) -> None:
    """Give the header one record of extra fields that fits its points, from however many the file has."""
    lists = [header.vlrs, header.evlrs or []]
    found = [r for rs in lists for r in rs if r.user_id == "LASF_Spec" and r.record_id in (_EXTRA_BYTES, _HIDDEN)]
    for records in lists:
        records[:] = [record for record in records if not any(record is other for other in found)]
    fields, room = laspy.PointFormat(header.point_format.id), header.point_format.num_extra_bytes
    record = ExtraBytesVlr()
    data = b"".join(dict.fromkeys(bytes(other.record_data_bytes()) for other in found))
    record.extra_bytes_structs = _descriptions(data, fields, room)
    if not record.extra_bytes_structs:
        return
    for item, dimension in zip(record.extra_bytes_structs, record.type_of_extra_dims()):
        fields.add_extra_dimension(
            dimension if item.data_type else laspy.ExtraBytesParams(dimension.name, item.dtype())
        )
    if spare := room - fields.num_extra_bytes:
        fields.dimensions.append(header.point_format.dimensions[-1]._replace(num_bits=8 * spare, num_elements=spare))
    header.point_format.dimensions[:] = fields.dimensions
    header.vlrs.append(record)


def read_header(file: BinaryIO, size: int) -> tuple[Any, int]:
    """Return the header, and where the points must end."""
    if file.read(4) != b"LASF":
        raise ValueError("it does not begin with 'LASF', so it is not a LAS or LAZ file.")
    header_size, start, records = peek(file, 94, "<HII")
    if start > size or header_size + records * _RECORD_HEADER > start:
        raise ValueError(f"{DAMAGED}: its header promises {records:,} records in {start:,} of its {size:,} bytes.")
    file.seek(0)
    data = bytearray(file.read(start))
    with codec.refusing(DAMAGED):
        _hide_extra_bytes(data, header_size, records)
        header = laspy.LasHeader.read_from(io.BytesIO(data))
    position = header.start_of_first_evlr
    for _ in range(header.number_of_evlrs):
        position += _EXTENDED_RECORD_HEADER + peek(file, position + 20, "<Q")[0]
        if position > size:
            raise ValueError(f"{DAMAGED}: a record after the points runs past the end of the file.")
    if not (np.isfinite([header.scales, header.offsets]).all() and header.scales.all()):
        raise ValueError(f"{DAMAGED}: its scales are {header.scales} and its offsets {header.offsets}.")
    with codec.refusing(DAMAGED):
        header.read_evlrs(file)
        _describe_extra_bytes(header)
    return header, header.start_of_first_evlr if header.number_of_evlrs else size


def descriptions(header: Any) -> dict[str, Any]:
    """Return how the header describes each extra field."""
    records = header.vlrs.get("ExtraBytesVlr")
    return {item.format_name(): item for record in records for item in record.extra_bytes_structs}
