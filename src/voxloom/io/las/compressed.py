"""Checks a LAZ file against its table of chunks, and unpacks its points."""

import struct
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import lazrs

from voxloom.io.clouds import BLOCK
from voxloom.io.las import codec
from voxloom.io.las.header import DAMAGED, peek
from voxloom.io.records import check_count

_ONE_STREAM, _LAYERED = 1, 3  # kinds of LAZ
_LAYERS = {6: 9, 7: 10, 8: 11, 9: 10, 10: 12}  # by point format
_CHUNK_SIZE = 12  # where the settings hold it
_SPARE_BYTES = 8  # more than a chunk has beyond what its points need


def miscounted(header: Any) -> ValueError:
    return ValueError(
        f"its header counts {header.point_count:,} points, but more follow. The program that wrote it may have been "
        "stopped. Export it again, or mend the count, with `lasinfo -repair` for example."
    )


def _layered_counts(file: BinaryIO, header: Any, chunks: list[tuple[int, int]]) -> Iterator[int]:
    """Yield each chunk's count. After its first point come that and its layers' sizes, which lazrs allocates."""
    layers = _LAYERS.get(header.point_format.id, 0) + header.point_format.num_extra_bytes
    position = header.offset_to_point_data + 8
    for _, length in chunks:
        if length > header.point_format.size:
            count, *sizes = peek(file, position + header.point_format.size, f"<{1 + layers}I")
            check_count(sum(sizes), length, "bytes in a chunk")
            yield count
        position += length


def _last_chunk_has_more(file: BinaryIO, header: Any, settings: bytes, chunks: list[tuple[int, int]]) -> bool:
    """Whether the points that the header leaves for the last chunk, which has no count, unpack without its end."""
    count = header.point_count - sum(count for count, _ in chunks[:-1])
    if count <= 0:
        return chunks[-1][1] > header.point_format.size
    file.seek(header.offset_to_point_data + 8 + sum(length for _, length in chunks[:-1]))
    data = file.read(max(chunks[-1][1] - _SPARE_BYTES, 0))
    try:
        with codec.refusing(DAMAGED):
            points = bytearray(min(count, BLOCK) * header.point_format.size)
            lazrs.decompress_points_with_chunk_table(data, settings, points, [(min(count, BLOCK), len(data))])
    except ValueError:
        return False
    return count <= BLOCK


def decompressor(file: BinaryIO, header: Any, size: int) -> Callable[[BinaryIO], Any]:
    """Check the file, and return what makes a decompressor of it once it stands at its points."""
    with codec.refusing(DAMAGED):
        settings = bytes(header.vlrs.pop(header.vlrs.index("LasZipVlr")).record_data)
        if settings[0] == _ONE_STREAM:  # as the first LASzip wrote, with no table and any chunk size
            settings = settings[:_CHUNK_SIZE] + struct.pack("<I", 2**32 - 2) + settings[_CHUNK_SIZE + 4 :]
        parsed = lazrs.LazVlr(settings)
    if parsed.item_size() != header.point_format.size:
        raise ValueError(f"{DAMAGED}: its header and its compressed data disagree on the size of a point.")

    def serial(file: BinaryIO) -> Any:
        return lazrs.LasZipDecompressor(file, settings)

    if settings[0] == _ONE_STREAM or (
        not header.point_count and size < header.offset_to_point_data + 8 + parsed.item_size()
    ):
        return serial
    (table,) = peek(file, header.offset_to_point_data, "<q")
    if table == -1:  # a writer that cannot seek puts it last
        (table,) = peek(file, size - 8, "<q")
    if table <= header.offset_to_point_data or peek(file, table, "<II")[1] > size // header.point_format.size + 1:
        raise ValueError(f"{DAMAGED}: its table of chunks is missing.")
    file.seek(header.offset_to_point_data)
    with codec.refusing(DAMAGED):
        chunks = lazrs.read_chunk_table(file, parsed)
    check_count(sum(length for _, length in chunks), table, "compressed bytes")
    counts = list(_layered_counts(file, header, chunks)) if settings[0] == _LAYERED else [count for count, _ in chunks]
    check_count(header.point_count, sum(counts))
    if sum(counts) > header.point_count:
        counted = settings[0] == _LAYERED or parsed.uses_variable_size_chunks()
        doubtful = (
            header.point_count != sum(header.number_of_points_by_return) or sum(counts[:-1]) >= header.point_count
        )
        if counted or (doubtful and _last_chunk_has_more(file, header, settings, chunks)):
            raise miscounted(header)
    # The parallel codec allocates whole chunks at the size that the file states.
    if codec.parallel() and max((count for count, _ in chunks), default=0) <= BLOCK:
        return lambda file: lazrs.ParLasZipDecompressor(file, settings)
    return serial
