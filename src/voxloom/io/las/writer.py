"""Writes LAS and LAZ, under the header of the file that the cloud came from if there is one."""

import copy
import io
import re
from typing import Any, BinaryIO

import laspy
import numpy as np
from laspy.point.dims import DimensionKind

import voxloom
from voxloom.cloud import PointCloud
from voxloom.cloud.names import meaning
from voxloom.io.fields import AXES, COLORS, Columns
from voxloom.io.las import codec
from voxloom.io.las.projection import read_crs, set_crs
from voxloom.io.request import Target
from voxloom.io.storage import attribute_columns, color_columns, holds, vector_columns

_WITH_COLORS = {0: 2, 1: 3, 4: 5, 6: 7, 9: 10}  # point formats
_NORMALS = ("NormalX", "NormalY", "NormalZ")  # as PDAL and CloudCompare call them
_REACH = 2**31 - 1  # coordinates are int32
_FINE = 1e-4
_MAX_EXTRAS = 341  # as many descriptions as one record holds
_WAVEFORMS = ("LASF_Spec", 65535)


def _header(target: Target, cloud: PointCloud) -> Any:
    """Return a header with the right version, point format, records and coordinate system."""
    if "las" in cloud.metadata:
        header = copy.deepcopy(cloud.metadata["las"])
        header.version = max(header.version, type(header.version)(1, 1))  # laspy cannot write 1.0
    else:
        legacy = "scan_angle_rank" in cloud.attributes  # a field that formats from 6 on lack
        header = laspy.LasHeader(version="1.4", point_format=1 if legacy else 8 if "nir" in cloud.attributes else 6)
        header.generating_software = f"voxloom {voxloom.__version__}"
        header.global_encoding.wkt = not legacy
    if cloud.colors is not None and header.point_format.id in _WITH_COLORS:
        colored = laspy.PointFormat(_WITH_COLORS[header.point_format.id])
        colored.dimensions.extend(header.point_format.extra_dimensions)
        header.set_version_and_point_format(max(header.version, type(header.version)(1, 2)), colored)
    # These two point into the old file's bytes.
    if any(record.user_id == "copc" for record in header.vlrs):
        target.drop("the COPC index")
    if header.global_encoding.waveform_data_packets_internal:
        target.drop("the waveforms")
    header.global_encoding.waveform_data_packets_internal = False
    header.start_of_waveform_data_packet_record = 0
    for records in (header.vlrs, header.evlrs or []):
        records[:] = [r for r in records if r.user_id != "copc" and (r.user_id, r.record_id) != _WAVEFORMS]
    if cloud.crs != read_crs(header):
        set_crs(header, cloud.crs)
    return header


def _place(target: Target, header: Any, points: np.ndarray, inherited: bool) -> None:
    """Choose scales and offsets that reach every point, keeping inherited ones where they do."""
    points = points if len(points) else header.offsets[None]
    low, high = (np.array([bound(axis) for axis in points.T], np.float64) for bound in (np.min, np.max))

    def unreached() -> np.ndarray:
        return np.maximum(abs(low - header.offsets), abs(high - header.offsets)) > _REACH * abs(header.scales)

    if max(-low.min(), high.max()) > 1e15:
        raise ValueError(f"the points reach from {low} to {high}, which LAS cannot store. Drop the stray points.")
    middle = np.rint((low + high) / 2)
    if not inherited:
        # A ten-millionth of the extent or finer, which also serves small objects and degrees.
        across = max(*(high - low)[:2], 1e-2)
        exponent = np.floor(np.log10([across, across, max(across, high[2] - low[2])])) - 7
        header.offsets, header.scales = middle, np.minimum(10.0**exponent, _FINE)
    elif unreached().any():
        header.offsets = np.where(unreached(), middle, header.offsets)
        target.lose("needs new offsets to reach the points: {}", [str(header.offsets.tolist())])
    before = header.scales
    while unreached().any():
        header.scales = header.scales * np.where(unreached(), 10, 1)
    if ((header.scales != before) & (inherited | (header.scales > 1.5 * _FINE))).any():
        target.lose("needs coarser scales to span the points: {}", [str(header.scales.tolist())])


def _raw(values: np.ndarray, dimension: Any) -> np.ndarray | None:
    """Return what to store in a field of the point format, or None if it cannot hold the values."""
    shape = (dimension.num_elements,) if dimension.num_elements > 1 else ()
    if values.dtype.kind not in "biuf" or values.shape[1:] != shape:
        return None
    dtype = np.dtype(np.uint8) if dimension.kind == DimensionKind.BitField else dimension.dtype.base
    if dimension.is_scaled:
        with np.errstate(all="ignore"):
            exact = (values - dimension.offsets) / dimension.scales
            values = exact.astype(dtype) if dtype.kind == "f" else np.rint(exact)
        if not np.allclose(values, exact, rtol=1e-6 * (dtype.kind == "f"), atol=1e-3, equal_nan=True):
            return None
    if values.dtype != dtype and not holds(values, dtype):
        return None
    values = values.astype(dtype, copy=False)
    return None if dimension.kind == DimensionKind.BitField and values.max(initial=0) > dimension.max else values


def _fill_fields(target: Target, header: Any, attributes: Columns, taken: Columns) -> Columns:
    """Move attributes into the point format's own fields, where they fit."""
    fields: Columns = {}
    loose = {meaning(name): values for name, values in attributes.items()}
    for dimension in list(header.point_format.dimensions)[3:]:
        name = dimension.name
        if name in taken or (dimension.is_standard and name in COLORS):
            continue
        values = attributes.get(name)
        if values is not None and (raw := _raw(values, dimension)) is not None:
            if raw.dtype != values.dtype and not dimension.is_scaled:
                if not dimension.is_standard:
                    continue
                target.lose("needs other types: {}", [f"{name!r} ({values.dtype.name}) is now {raw.dtype.name}"])
            fields[name] = raw
            del attributes[name]
        elif not dimension.is_standard:
            continue
        elif values is not None and codec.STAND_IN + name not in attributes:
            attributes[codec.STAND_IN + name] = attributes.pop(name)
            target.lose("cannot hold these values in a standard field: {}", [f"{name!r} is in {codec.STAND_IN}{name}"])
        elif (alike := loose.get(meaning(name))) is not None and (raw := _raw(alike, dimension)) is not None:
            fields[name] = raw  # from CloudCompare's scalar_Classification, say, which also keeps its own name
    return fields


def _declare_extras(header: Any, kept: Columns, added: Columns) -> None:
    """Make the header's extra fields those in `kept`, as they were described, and those in `added`."""

    def descriptions() -> list[Any]:
        return [item for record in header.vlrs.get("ExtraBytesVlr") for item in record.extra_bytes_structs]

    old = {item.format_name(): item for item in descriptions() if item.format_name() in kept}
    gone = [name for name in header.point_format.extra_dimension_names if name not in kept]
    if gone or added:
        types = {name: np.dtype((values.dtype.name, values.shape[1:])) for name, values in added.items()}
        header.remove_extra_dims(gone)
        header.add_extra_dims([laspy.ExtraBytesParams(name, dtype) for name, dtype in types.items()])
    for record in header.vlrs.get("ExtraBytesVlr"):
        record.extra_bytes_structs = [old.get(item.format_name(), item) for item in record.extra_bytes_structs]
    for item in descriptions():
        if item.data_type:  # laspy would give the first point's value as each field's range
            item.options &= ~(item.MIN_BIT_MASK | item.MAX_BIT_MASK)


def _fields(target: Target, header: Any, cloud: PointCloud) -> Columns:
    """Return what to store in each field but the coordinates, and declare the extra ones."""
    # Many files keep 8-bit colours in these 16-bit fields. They stay so; others get the full range.
    narrow = "las" in cloud.metadata and cloud.metadata.get("color_scale") == 255
    colors = color_columns(target, cloud, 255 if narrow else 65535)
    attributes = vector_columns(_NORMALS, cloud.normals)
    attributes |= {f"{name}_" if name in attributes else name: values for name, values in cloud.attributes.items()}
    fields = colors | _fill_fields(target, header, attributes, colors)
    standard = laspy.PointFormat(header.point_format.id)
    taken = [*AXES, *fields, *standard.dimension_names, *standard.dtype().names, *laspy.point.dims.OLD_LASPY_NAMES]
    extras = attribute_columns(
        target, attributes.items(), taken, widest=3, clean=lambda name: re.sub(r"[^ -~]+", "_", name)[:31]
    )
    room = _MAX_EXTRAS - sum(name in fields for name in header.point_format.extra_dimension_names)
    target.drop(*map(repr, list(extras)[room:]))
    extras = dict(list(extras.items())[:room])
    _declare_extras(header, fields, extras)
    # Zero is no valid return, and some programs hide such points.
    returns = [name for name in ("return_number", "number_of_returns") if name not in cloud.attributes]
    return dict.fromkeys(returns, np.ones(len(cloud), np.uint8)) | fields | extras


def write(target: Target, cloud: PointCloud) -> None:
    if not np.isfinite(cloud.points).all():
        finite = np.isfinite(cloud.points).all(1)
        target.drop(f"the {len(cloud) - finite.sum():,} point(s) with NaN or infinite coordinates")
        cloud = cloud.select(finite)
    header = _header(target, cloud)
    _place(target, header, cloud.points, "las" in cloud.metadata)
    fields = _fields(target, header, cloud)
    if (
        target.encoding == "compressed"
        and header.point_format.id > 8
        and len(np.unique(fields.get("scanner_channel", ()))) > 1
    ):
        raise ValueError(
            "lazrs garbles the waveform fields of a cloud with several scanner channels. Write .las instead."
        )
    with target.path.open("w+b") as file:
        if target.encoding == "compressed":
            # lazrs hides whatever a write raises, be it a full disk or Ctrl-C, so it writes to memory.
            _write_points(memory := io.BytesIO(), header, cloud, fields, do_compress=True, laz_backend=codec.backend())
            file.write(memory.getbuffer())
        else:
            _write_points(file, header, cloud, fields, do_compress=False)


def _write_points(file: BinaryIO, header: Any, cloud: PointCloud, fields: Columns, **options: Any) -> None:
    with (
        codec.refusing("laspy cannot write this cloud"),
        laspy.LasWriter(file, header, closefd=False, encoding_errors="replace", **options) as writer,
    ):
        for start in range(0, len(cloud), codec.BLOCK):
            rows = slice(start, start + codec.BLOCK)
            steps = np.rint((cloud.points[rows] - header.offsets) / header.scales)
            block = laspy.PackedPointRecord.zeros(len(steps), header.point_format)
            for name, values in [*zip("XYZ", steps.T), *((name, values[rows]) for name, values in fields.items())]:
                (block.array if name in block.array.dtype.names else block)[name] = values
            writer.write_points(block)
        if header.evlrs:
            writer.write_evlrs(header.evlrs)
