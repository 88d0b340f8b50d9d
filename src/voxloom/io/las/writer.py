"""Writes LAS and LAZ, under the header of the file that the cloud came from if there is one."""

import copy
import io
from typing import Any

import laspy
import numpy as np

import voxloom
from voxloom.cloud import crs
from voxloom.cloud.names import find_attribute
from voxloom.io.clouds import Clouds
from voxloom.io.las import codec
from voxloom.io.las.dimensions import lay_out
from voxloom.io.las.projection import read_crs, set_crs
from voxloom.io.las.scaling import place
from voxloom.io.request import Columns, Target
from voxloom.io.storage import Fields, attribute, finite_points

_WITH_COLORS = {0: 2, 1: 3, 4: 5, 6: 7, 9: 10}  # point formats
_WIDENED = {0: 6, 1: 6, 2: 7, 3: 7, 4: 9, 5: 10}  # with room for classes up to 255 and returns up to 15
_WAVEFORMS = ("LASF_Spec", 65535)
_WEEK = 604_800  # seconds
_ROWS = 2**14  # packed at a time, which stay in cache


def _change_format(header: Any, number: int, minor: int) -> None:
    changed = laspy.PointFormat(number)
    changed.dimensions.extend(d for d in header.point_format.extra_dimensions if d.name not in changed.dimension_names)
    records = list(header.vlrs)  # laspy would describe the extra fields anew, and less fully
    kept = changed.num_extra_bytes == header.point_format.num_extra_bytes
    header.set_version_and_point_format(max(header.version, type(header.version)(1, minor)), changed)
    if kept:
        header.vlrs[:] = records


def _outgrown(header: Any, clouds: Clouds) -> list[str]:
    """Return the attributes that need a point format of LAS 1.4."""
    names = ("classification", "return_number", "number_of_returns") if header.point_format.id in _WIDENED else ()
    found = {name: find_attribute(clouds.head.attributes, name, name.replace("_", "")) for name in names}
    return [
        repr(given)
        for name, given in found.items()
        if given and clouds.span(attribute(given))[1] > header.point_format.dimension_by_name(name).max
    ]


def _header(target: Target, clouds: Clouds) -> Any:
    """Return a header with the right version, point format, records and coordinate system."""
    head = clouds.head
    if "las" in head.metadata:
        header = copy.deepcopy(head.metadata["las"])
        header.version = max(header.version, type(header.version)(1, 1))  # laspy cannot write 1.0
    else:
        legacy = "scan_angle_rank" in head.attributes  # a field that formats from 6 on lack
        header = laspy.LasHeader(version="1.4", point_format=1 if legacy else 8 if "nir" in head.attributes else 6)
        header.generating_software = f"voxloom {voxloom.__version__}"
        header.global_encoding.wkt = not legacy
    if head.colors is not None and header.point_format.id in _WITH_COLORS:
        _change_format(header, _WITH_COLORS[header.point_format.id], 2)
    if outgrown := _outgrown(header, clouds):
        _change_format(header, _WIDENED[header.point_format.id], 4)
        target.lose(f"needs LAS 1.4 and point format {header.point_format.id} for {{}}", outgrown)
    # These two point into the old file's bytes.
    if any(record.user_id == "copc" for record in header.vlrs):
        target.drop("the COPC index")
    if header.global_encoding.waveform_data_packets_internal:
        target.drop("the waveforms")
    header.global_encoding.waveform_data_packets_internal = False
    header.start_of_waveform_data_packet_record = 0
    for records in (header.vlrs, header.evlrs or []):
        records[:] = [r for r in records if r.user_id != "copc" and (r.user_id, r.record_id) != _WAVEFORMS]
    if head.crs != read_crs(header) or (outgrown and not header.global_encoding.wkt and crs.parse(head.crs)):
        set_crs(header, head.crs)
    return header


def _packed(header: Any, points: np.ndarray, columns: Columns) -> Any:
    for name, (byte, _, shift) in codec.bit_fields(header.point_format).items():
        if name in columns:
            columns[byte] = columns.get(byte, 0) | columns.pop(name) << shift
    block = laspy.PackedPointRecord.zeros(len(points), header.point_format)
    for start in range(0, len(points), _ROWS):
        rows = slice(start, start + _ROWS)
        for axis, name in enumerate("XYZ"):
            shifted = np.subtract(points[rows, axis], header.offsets[axis], dtype=np.float64)
            block.array[name][rows] = np.rint(shifted / header.scales[axis])
        for name, values in columns.items():
            block.array[name][rows] = values[rows]
    return block


def _write_points(file: Any, header: Any, clouds: Clouds, fields: Fields, compress: bool) -> None:
    backend = laspy.LazBackend.LazrsParallel if codec.parallel() else laspy.LazBackend.Lazrs
    with codec.refusing("laspy cannot write this cloud"):
        writer = laspy.LasWriter(file, header, compress, backend, closefd=False, encoding_errors="replace")
    for columns in clouds.columns({"": lambda cloud: cloud.points, **fields}):
        block = _packed(header, columns.pop(""), columns)
        with codec.refusing("laspy cannot write this cloud"):
            writer.write_points(block)
    with codec.refusing("laspy cannot write this cloud"):
        if header.evlrs:
            writer.write_evlrs(header.evlrs)
        writer.close()


def write(target: Target, clouds: Clouds) -> None:
    clouds = finite_points(target, clouds)
    header, compress = _header(target, clouds), target.encoding == "compressed"
    place(target, header, clouds)
    fields = lay_out(target, header, clouds)
    if "gps_time" in fields:
        first, last = clouds.span(fields["gps_time"])
        # Some surveys count on past the end of their week. Only their own header can say so.
        if first < 0 or last > _WEEK * (2 if "las" in clouds.head.metadata else 1):
            header.global_encoding.gps_time_type = laspy.header.GpsTimeType.STANDARD
    channels = (
        clouds.span(fields["scanner_channel"]) if header.point_format.id > 8 and "scanner_channel" in fields else ()
    )
    if compress and len(set(channels)) > 1:
        raise ValueError(
            "lazrs garbles the waveform fields of a cloud with several scanner channels. Write .las instead."
        )
    # lazrs hides whatever a write raises. An unbuffered file leaves Ctrl-C for Python to raise afterwards,
    # and a byte more shows whether the disk is full.
    with target.path.open("w+b", buffering=0 if compress else -1) as file:
        try:
            _write_points(file, header, clouds, fields, compress)
        finally:
            size = file.seek(0, io.SEEK_END)
            file.write(b"\0")
            file.truncate(size)
