"""Puts colours, normals and attributes into a point format's own fields, or else into extra ones."""

import re
from operator import attrgetter
from typing import Any

import laspy
import numpy as np
from laspy.point.dims import DimensionKind

from voxloom.cloud.names import find_attribute, meaning
from voxloom.io.clouds import Clouds, Field
from voxloom.io.fields import AXES, COLORS
from voxloom.io.las import codec
from voxloom.io.las.header import descriptions
from voxloom.io.request import Target
from voxloom.io.storage import Fields, attribute, attribute_fields, attributes_of, color_fields, then, vector_fields

_NORMALS = ("NormalX", "NormalY", "NormalZ")  # as PDAL and CloudCompare call them
_MAX_EXTRAS = 341  # as many descriptions as one record holds
_ANGLE_STEP = 0.006  # degrees, from point format 6 on


def _converted(values: np.ndarray, dimension: Any) -> tuple[np.ndarray, Any]:
    """Return what a field would store, and where that is the value given."""
    bits = dimension.kind == DimensionKind.BitField
    dtype = np.dtype(np.uint8) if bits else dimension.dtype.base
    with np.errstate(all="ignore"):
        if dimension.is_scaled:
            exact = (values - dimension.offsets) / dimension.scales
            raw = (exact if dtype.kind == "f" else np.rint(exact)).astype(dtype)
            return raw, np.isclose(raw, exact, rtol=1e-6 * (dtype.kind == "f"), atol=1e-3, equal_nan=True)
        raw = values.astype(dtype, copy=False)
        same = (raw.astype(values.dtype) == values) & ((raw < 0) == (values < 0)) if raw is not values else np.True_
    if dtype.kind == "f":
        same = same | np.isnan(raw)
    return raw, same & (raw <= dimension.max) if bits else same


def _raw(values: np.ndarray, dimension: Any) -> np.ndarray:
    return _converted(values, dimension)[0]


def _raw_or_zero(values: np.ndarray, dimension: Any) -> np.ndarray:
    raw, same = _converted(values, dimension)
    return np.where(same, raw, 0)


def _suits(empty: np.ndarray, dimension: Any) -> bool:
    return empty.dtype.kind in "biuf" and empty.shape[1:] == (dimension.num_elements,) * (dimension.num_elements > 1)


def _fits(clouds: Clouds, field: Field, dimension: Any) -> bool:
    """Whether a field of the point format holds all these values."""
    suits = _suits(field(clouds.head), dimension)
    return suits and all(_converted(values, dimension)[1].all() for values in clouds.values(field))


def _fill(target: Target, header: Any, clouds: Clouds, attributes: Fields) -> Fields:
    """Move attributes into the fields that the header has already, where they fit."""
    fields: Fields = {}
    head = clouds.head
    for dimension in list(header.point_format.dimensions)[3:]:
        name = dimension.name
        if dimension.is_standard and name in COLORS:
            continue
        if (given := attributes.get(name)) is not None and _fits(clouds, given, dimension):
            before, after = given(head).dtype, _raw(given(head), dimension).dtype
            if before != after and not dimension.is_scaled:
                if not dimension.is_standard:
                    continue
                target.lose("needs other types: {}", [f"{name!r} ({before.name}) is now {after.name}"])
            fields[name] = then(attributes.pop(name), _raw, dimension)
        elif not dimension.is_standard:
            continue
        elif given is not None and _suits(given(head), dimension):
            if name == "classification" and not _fits(clouds, then(given, np.nan_to_num), dimension):
                raise ValueError(
                    "the classification runs from {} to {}, and LAS has only the whole classes 0 to 255. Renumber "
                    "them, or give the attribute another name.".format(*clouds.span(given))
                )
            fields[name] = then(given, _raw_or_zero, dimension)
            if codec.STAND_IN + name not in attributes:
                attributes[codec.STAND_IN + name] = attributes.pop(name)
                target.lose(
                    "cannot hold these values in a standard field: {}", [f"{name!r} is in {codec.STAND_IN}{name}"]
                )
        elif (alike := find_attribute(head.attributes, meaning(name))) and _fits(clouds, attribute(alike), dimension):
            fields[name] = then(attribute(alike), _raw, dimension)  # such as scalar_Classification, which also stays
        elif name == "scan_angle" and (rank := find_attribute(head.attributes, "scananglerank")):
            fields[name] = then(attribute(rank), lambda degrees: np.rint(np.nan_to_num(degrees) / _ANGLE_STEP))
    return fields


def _declare(header: Any, kept: Fields, added: dict[str, np.ndarray], no_data: dict[str, Any]) -> None:
    """Make the header's extra fields those in `kept`, as they were described, and those in `added`."""
    old = {name: item for name, item in descriptions(header).items() if name in kept}
    gone = [name for name in header.point_format.extra_dimension_names if name not in kept]
    if gone or added:
        types = {name: np.dtype((empty.dtype.name, empty.shape[1:])) for name, empty in added.items()}
        header.remove_extra_dims(gone)
        header.add_extra_dims([laspy.ExtraBytesParams(name, dtype) for name, dtype in types.items()])
    for record in header.vlrs.get("ExtraBytesVlr"):
        record.extra_bytes_structs = [old.get(item.format_name(), item) for item in record.extra_bytes_structs]
    for name, item in descriptions(header).items():
        if item.data_type:
            item.options &= ~(item.MIN_BIT_MASK | item.MAX_BIT_MASK)  # laspy would give the first point's value
            item.no_data = None
            if name in no_data:
                values = np.broadcast_to(no_data[name], item.num_elements())
                raw, same = _converted(values, header.point_format.dimension_by_name(name))
                item.no_data = raw if same.all() or raw.dtype.kind == "f" else None


def _colors(target: Target, header: Any, clouds: Clouds) -> Fields:
    """Many files keep 8-bit colours in these 16-bit fields. They stay so; others get the full range."""
    metadata = clouds.head.metadata
    had_colors = "las" in metadata and "red" in metadata["las"].point_format.standard_dimension_names
    narrow = had_colors and metadata.get("color_scale") == 255
    colors = color_fields(target, clouds, 255 if narrow else 65535)
    header.vlrs[:] = [record for record in header.vlrs if (record.user_id, record.record_id) != codec.DEEP_COLORS]
    peaks = (field(cloud).max() for cloud in clouds for field in colors.values())
    if colors and not narrow and all(peak <= 256 for peak in peaks) and clouds.span(attrgetter("colors"))[1] > 0:
        header.vlrs.append(laspy.VLR(*codec.DEEP_COLORS, "Colours are 16-bit"))
    return colors


def lay_out(target: Target, header: Any, clouds: Clouds) -> Fields:
    """Return what to store in each field but the coordinates, and declare the extra ones."""
    head, own = clouds.head, attributes_of(clouds)
    attributes = vector_fields(clouds, "normals", _NORMALS)
    attributes |= {f"{name}_" if name in attributes else name: field for name, field in own.items()}
    fields = _colors(target, header, clouds) | _fill(target, header, clouds, attributes)
    standard = laspy.PointFormat(header.point_format.id)
    taken = [*AXES, *fields, *standard.dimension_names, *standard.dtype().names, *laspy.point.dims.OLD_LASPY_NAMES]
    extras = attribute_fields(
        target, clouds, attributes, taken, widest=3, clean=lambda name: re.sub(r"[^ -~]+", "_", name)[:31]
    )
    room = _MAX_EXTRAS - sum(name in fields for name in header.point_format.extra_dimension_names)
    target.drop(*map(repr, list(extras)[room:]))
    extras = dict(list(extras.items())[:room])
    gaps = {own[name]: value for name, value in head.no_data.items()}
    no_data = head.no_data | {name: gaps[field] for name, field in extras.items() if field in gaps}
    _declare(header, fields, {name: field(head) for name, field in extras.items()}, no_data)
    # Zero is no valid return, and some programs hide such points.
    returns = [name for name in ("return_number", "number_of_returns") if name not in head.attributes]
    return dict.fromkeys(returns, lambda cloud: np.ones(len(cloud), np.uint8)) | fields | extras
