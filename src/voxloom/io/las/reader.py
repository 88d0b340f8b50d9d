"""Reads LAS and LAZ. laspy trusts a header's counts, so they are checked against the file first."""

import io
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import laspy
import lazrs
import numpy as np

from voxloom.cloud import PointCloud
from voxloom.io.fields import AXES, Columns, assemble
from voxloom.io.las import codec
from voxloom.io.las.projection import read_crs
from voxloom.io.records import bytes_left, check_count, note_surplus
from voxloom.io.request import Source

_DAMAGED = "it is cut short or damaged"
_RECORD_HEADER, _EXTENDED_RECORD_HEADER = 54, 60
_ONE_STREAM, _LAYERED = 1, 3  # kinds of LAZ
_LAYERS = {6: 9, 7: 10, 8: 11, 9: 10, 10: 12}  # by point format


def _peek(file: BinaryIO, position: int, layout: str) -> tuple[int, ...]:
    end = position + struct.calcsize(layout)
    check_count(end, file.seek(0, io.SEEK_END), "bytes")
    file.seek(position)
    return struct.unpack(layout, file.read(end - position))


def _read_header(file: BinaryIO, size: int) -> tuple[Any, int]:
    """Return the header, and where the points must end."""
    if file.read(4) != b"LASF":
        raise ValueError("it does not begin with 'LASF', so it is not a LAS or LAZ file.")
    header_size, start, records = _peek(file, 94, "<HII")
    if start > size or header_size + records * _RECORD_HEADER > start:
        raise ValueError(f"{_DAMAGED}: its header promises {records:,} records in {start:,} of its {size:,} bytes.")
    file.seek(0)
    with codec.refusing(_DAMAGED):
        header = laspy.LasHeader.read_from(file)
    position = header.start_of_first_evlr
    for _ in range(header.number_of_evlrs):
        position += _EXTENDED_RECORD_HEADER + _peek(file, position + 20, "<Q")[0]
        if position > size:
            raise ValueError(f"{_DAMAGED}: a record after the points runs past the end of the file.")
    if not (np.isfinite([header.scales, header.offsets]).all() and header.scales.all()):
        raise ValueError(f"{_DAMAGED}: its scales are {header.scales} and its offsets {header.offsets}.")
    return header, header.start_of_first_evlr if header.number_of_evlrs else size


def _layered_counts(file: BinaryIO, header: Any, chunks: list[tuple[int, int]]) -> Iterator[int]:
    """Yield each chunk's count. After its first point come that and its layers' sizes, which lazrs allocates."""
    layers = _LAYERS.get(header.point_format.id, 0) + header.point_format.num_extra_bytes
    position = header.offset_to_point_data + 8
    for _, length in chunks:
        if length > header.point_format.size:
            count, *sizes = _peek(file, position + header.point_format.size, f"<{1 + layers}I")
            check_count(sum(sizes), length, "bytes in a chunk")
            yield count
        position += length


def _check_chunks(file: BinaryIO, header: Any, size: int) -> Any:
    """Check a LAZ file against its table of chunks, and return the codec for it."""
    with codec.refusing(_DAMAGED):
        data = header.vlrs.get("LasZipVlr")[0].record_data
        settings = lazrs.LazVlr(data)
    if settings.item_size() != header.point_format.size:
        raise ValueError(f"{_DAMAGED}: its header and its compressed data disagree on the size of a point.")
    if data[0] == _ONE_STREAM:  # as the first LASzip wrote, with no table
        return laspy.LazBackend.Lazrs
    (table,) = _peek(file, header.offset_to_point_data, "<q")
    if table == -1:  # a writer that cannot seek puts it last
        (table,) = _peek(file, size - 8, "<q")
    if table <= header.offset_to_point_data or _peek(file, table, "<II")[1] > size // header.point_format.size + 1:
        raise ValueError(f"{_DAMAGED}: its table of chunks is missing.")
    file.seek(header.offset_to_point_data)
    with codec.refusing(_DAMAGED):
        chunks = lazrs.read_chunk_table(file, settings)
    check_count(sum(length for _, length in chunks), table, "compressed bytes")
    counts = _layered_counts(file, header, chunks) if data[0] == _LAYERED else (count for count, _ in chunks)
    check_count(header.point_count, sum(counts))
    # The parallel codec allocates whole chunks at the size that the file states.
    return codec.backend() if max(count for count, _ in chunks) <= codec.BLOCK else laspy.LazBackend.Lazrs


def _read_rows(file: BinaryIO, backend: Any) -> tuple[Any, np.ndarray]:
    """Read block by block, so that memory is spent only on points that prove to be there."""
    file.seek(0)
    reader = laspy.LasReader(file, closefd=False, laz_backend=backend)
    data = bytearray()
    for points in reader.chunk_iterator(codec.BLOCK) if reader.header.point_count else ():
        data += points.array.data.cast("B") if points.array.size else b""
    return reader.header, np.frombuffer(data, reader.header.point_format.dtype())


def _columns(header: Any, rows: np.ndarray) -> Columns:
    points = laspy.ScaleAwarePointRecord(rows, header.point_format, header.scales, header.offsets)
    with np.errstate(over="ignore", invalid="ignore"):
        columns = {
            name: rows[name.upper()] * scale + offset
            for name, scale, offset in zip(AXES, header.scales, header.offsets)
        }
        for dimension in list(header.point_format.dimensions)[3:]:
            name = dimension.name
            if dimension.is_scaled:
                values = rows[name] * dimension.scales + dimension.offsets
            else:
                values = rows[name] if name in (rows.dtype.names or ()) else np.asarray(points[name])
            standard = name.removeprefix(codec.STAND_IN)
            if standard != name and standard in columns and not columns[standard].any():
                columns[standard] = values
            else:
                columns[f"extra_{name}" if name in columns else name] = values
    return columns


def _note_strays(header: Any, columns: Columns, source: Source) -> None:
    """LAZ has no checksum, and a wrong byte scatters the rest of its chunk without an error."""
    for axis, low, high, step in zip(AXES, header.mins.tolist(), header.maxs.tolist(), header.scales.tolist()):
        slack = high - low + abs(step)
        if low < high and (columns[axis].min() < low - slack or columns[axis].max() > high + slack):
            source.notes.append(
                "some points lie far outside the bounds in its header. Unless those are out of date, its compressed "
                "data is damaged: copy or export it again."
            )
            return


def read(source: Source) -> PointCloud:
    with source.path.open("rb") as file:
        size = bytes_left(file)
        header, end = _read_header(file, size)
        backend = None
        if not header.are_points_compressed:
            check_count(header.point_count, max(end - header.offset_to_point_data, 0) // header.point_format.size)
            last = file.seek(header.offset_to_point_data + header.point_count * header.point_format.size)
            if end - last >= header.point_format.size and not header.global_encoding.waveform_data_packets_internal:
                note_surplus(file, source)
        elif header.point_count:
            backend = _check_chunks(file, header, size)
        with codec.refusing(_DAMAGED):
            header, rows = _read_rows(file, backend)
            columns, crs = _columns(header, rows), read_crs(header)
    check_count(header.point_count, len(rows))
    if backend is not None:
        _note_strays(header, columns, source)
    return assemble(columns, crs=crs, metadata={"las": header})
