"""Reads LAS and LAZ."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from voxloom.io import records
from voxloom.io.clouds import BLOCK
from voxloom.io.fields import AXES
from voxloom.io.las import codec
from voxloom.io.las.compressed import decompressor, miscounted
from voxloom.io.las.header import DAMAGED, descriptions, read_header
from voxloom.io.las.projection import read_crs
from voxloom.io.request import Columns, Source, Table


def _check_size(file: BinaryIO, header: Any, end: int, source: Source) -> None:
    """Refuse an uncompressed file with fewer points than its header counts, or with more."""
    size = header.point_format.size
    records.check_count(header.point_count, max(end - header.offset_to_point_data, 0) // size)
    spare = end - file.seek(header.offset_to_point_data + header.point_count * size)
    if spare < size or header.global_encoding.waveform_data_packets_internal or not any(file.read(min(spare, 4096))):
        return
    if spare % size == 0 or not header.point_count:
        raise miscounted(header)
    source.note(f"{spare:,} bytes that are no whole points follow its points, and are not read.")


def _unpacked(path: Path, header: Any, make: Callable[[BinaryIO], Any], rows: int | None) -> Iterator[np.ndarray]:
    """Blocks grow piece by piece, so that memory is spent only on points that prove to be there."""
    count, size, step = header.point_count, header.point_format.size, rows or header.point_count
    with path.open("rb") as file:
        file.seek(header.offset_to_point_data)
        with codec.refusing(DAMAGED):
            unpacker = make(file)
        for start in range(0, count, step):
            data, stop = bytearray(), min(start + step, count)
            for first in range(start, stop, BLOCK):
                with codec.refusing(DAMAGED):
                    unpacker.decompress_many(piece := bytearray(min(BLOCK, stop - first) * size))
                data += piece
            yield np.frombuffer(data, header.point_format.dtype())


def _columns(header: Any, rows: np.ndarray) -> Columns:
    bits = codec.bit_fields(header.point_format)
    packed = {byte: rows[byte].copy() for byte in {byte for byte, _, _ in bits.values()}}
    with np.errstate(over="ignore", invalid="ignore"):
        columns = {
            name: rows[name.upper()] * scale + offset
            for name, scale, offset in zip(AXES, header.scales, header.offsets)
        }
        for dimension in list(header.point_format.dimensions)[3:]:
            name = dimension.name
            if dimension.is_scaled:
                values = rows[name] * dimension.scales + dimension.offsets
            elif name in bits:
                byte, mask, shift = bits[name]
                values = (packed[byte] & mask) >> shift
            else:
                values = rows[name]
            standard = name.removeprefix(codec.STAND_IN)
            if standard in columns and values.ndim == columns[standard].ndim:
                # What stands in the standard field is the same value, or another program's later edit.
                name, values = standard, np.where(columns[standard], columns[standard].astype(values.dtype), values)
            columns[name] = values
    return columns


def _no_data(header: Any) -> dict[str, Any]:
    """Return each extra field's `no_data` as it reads: scaled, and a list if the field is wide."""
    found = {}
    for name, item in descriptions(header).items():
        if item.data_type and item.no_data is not None:
            dimension = header.point_format.dimension_by_name(name)
            value = item.no_data * dimension.scales + dimension.offsets if dimension.is_scaled else item.no_data
            found[name.removeprefix(codec.STAND_IN)] = value.tolist() if len(value) > 1 else value.item()
    return found


def _check_strays(header: Any, blocks: Iterator[Columns]) -> Iterator[Columns]:
    """LAZ has no checksum, and a wrong byte scatters the rest of its chunk without an error.

    The first point is stored as it is. If that too is astray, then the bounds are out of date and prove nothing.
    """
    slack = header.maxs - header.mins + abs(header.scales)
    limits = list(zip(AXES, header.mins - slack, header.maxs + slack))
    trusted = None
    for columns in blocks:
        if trusted is None:
            trusted = all(header.mins < header.maxs) and all(a <= columns[axis][0] <= b for axis, a, b in limits)
        if trusted and any(columns[axis].min() < low or columns[axis].max() > high for axis, low, high in limits):
            raise ValueError(
                "some points lie far outside the bounds in its header, so its compressed data is damaged. Copy or "
                "export it again; or if the bounds are wrong, mend them, with `lasinfo -repair` for example."
            )
        yield columns


def tables(source: Source) -> list[Table]:
    with source.path.open("rb") as file:
        size = records.bytes_left(file)
        header, end = read_header(file, size)
        if header.are_points_compressed:
            make = decompressor(file, header, size)
        else:
            _check_size(file, header, end, source)
    with codec.refusing(DAMAGED), np.errstate(all="ignore"):
        crs, no_data, row = read_crs(header), _no_data(header), header.point_format.dtype()

    def blocks(rows: int | None) -> Iterator[Columns]:
        if header.are_points_compressed and header.point_count:
            unpacked = _unpacked(source.path, header, make, rows)
            return _check_strays(header, (_columns(header, block) for block in unpacked))
        stored = records.read_binary(source.path, header.offset_to_point_data, row, header.point_count, rows)
        return (_columns(header, block) for block in stored)

    deep = any((record.user_id, record.record_id) == codec.DEEP_COLORS for record in header.vlrs)
    metadata = {"las": header, "no_data": no_data} if no_data else {"las": header}
    return [Table(header.point_count, blocks, crs, metadata, 65535 if deep else 255)]
