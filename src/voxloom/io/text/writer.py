"""Writes a table of points."""

import re

import numpy as np

from voxloom.cloud import units
from voxloom.cloud.names import find_attribute
from voxloom.io.clouds import Clouds
from voxloom.io.fields import AXES, NORMALS
from voxloom.io.numerals import write_rows
from voxloom.io.request import Target
from voxloom.io.storage import NUMBERS, Fields, attribute_fields, attributes_of, color_fields, then, vector_fields
from voxloom.io.text.dialect import disarmed

_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def _clean_name(name: str, delimiter: str) -> str:
    """Leave nothing at which any program would split the header."""
    words = re.split(r'[\s,;|"]+' if delimiter == " " else r'[,;|"]+|[^\S ]+', name.strip())
    name = "_".join("".join(filter(str.isprintable, word)) for word in words)
    return re.sub(r"^[(\[]", "_", name)[:200]


def _quoted(values: np.ndarray, delimiter: str) -> np.ndarray:
    texts = [disarmed(text).replace('"', '""') for text in values.tolist()]
    if delimiter == " ":  # such files have no cell that spans lines
        texts = [re.sub(r"[\r\n]", " ", text) for text in texts]
    return np.array([f'"{text}"' for text in texts], object)


def _tidied(values: np.ndarray) -> np.ndarray:
    """Scaling a LAS file's integers leaves noise in the last bit, which would print 17.02 as 17.020000000000003."""
    with np.errstate(all="ignore"):
        rounded = values.round(6)
        return np.where(np.isclose(rounded, values, 1e-15, 1e-11), rounded, values)


def _positions(clouds: Clouds) -> Fields:
    head = clouds.head
    stated = units.in_degrees(head) and clouds.in_degrees()  # and not merely their look
    fields = vector_fields(clouds, "points", ("lon", "lat", "z") if stated else AXES)
    noisy = "las" in head.metadata and head.points.dtype == np.float64
    return {name: then(field, _tidied) if noisy else field for name, field in fields.items()}


def _fixed_fields(target: Target, clouds: Clouds) -> Fields:
    """PTS, XYZN and XYZRGB have no header, and so only the columns that their readers expect."""
    fields, head, rest = _positions(clouds), clouds.head, attributes_of(clouds)
    wanted, other = ("normals", "colors") if target.suffix == ".xyzn" else ("colors", "normals")
    if target.suffix == ".pts":
        if (name := find_attribute(head.attributes, "intensity")) is not None:
            fields |= _attributes(target, clouds, {"intensity": rest.pop(name)}, fields, " ")
    elif getattr(head, wanted) is None:
        raise ValueError(f"the cloud has no {wanted}, which a {target.suffix} file must have. Write .xyz instead.")
    target.drop(*([other] if getattr(head, other) is not None else []), *map(repr, rest))
    if wanted == "normals":
        return fields | vector_fields(clouds, "normals", NORMALS)
    return fields | color_fields(target, clouds, 255 if target.suffix == ".pts" else 1)


def _attributes(target: Target, clouds: Clouds, attributes: Fields, taken: Fields, delimiter: str) -> Fields:
    fields = attribute_fields(
        target,
        clouds,
        attributes,
        [*AXES, *taken],
        types=(*NUMBERS, "str"),
        clean=lambda name: _clean_name(name, delimiter),
    )
    types = {name: field(clouds.head).dtype for name, field in fields.items()}
    numbers = {name: dtype.name for name, dtype in types.items() if dtype.kind in "iuf"}
    narrow = [f"{name!r} ({dtype})" for name, dtype in numbers.items() if dtype not in ("int64", "float64")]
    target.lose("keeps the values but not the types of {}", narrow)
    return {name: field if name in numbers else then(field, _quoted, delimiter) for name, field in fields.items()}


def write(target: Target, clouds: Clouds) -> None:
    delimiter = _DELIMITERS.get(target.suffix, " ")
    if target.suffix in (".pts", ".xyzn", ".xyzrgb"):
        fields = _fixed_fields(target, clouds)
        header = f"{clouds.count}\n" if target.suffix == ".pts" else ""
    else:
        scale = 255 if clouds.head.metadata.get("color_scale", 1 if target.exact else 255) == 255 else 1
        fields = _positions(clouds) | vector_fields(clouds, "normals", NORMALS) | color_fields(target, clouds, scale)
        fields |= _attributes(target, clouds, attributes_of(clouds), fields, delimiter)
        # A quoted name tells `read` that the quoted numbers below it are text.
        marks = ('"' * (field(clouds.head).dtype == object) for field in fields.values())
        header = delimiter.join(mark + disarmed(name) + mark for name, mark in zip(fields, marks)) + "\n"
        if delimiter == " ":  # readers of these files expect no header, but skip a comment
            header = "" if tuple(fields) == AXES else f"# {header}"
    with target.path.open("wb") as file:
        file.write(header.encode())
        for columns in clouds.columns(fields):
            write_rows(file, columns, delimiter)
