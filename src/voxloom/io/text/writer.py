"""Writes a table of points."""

import re
from dataclasses import replace

import numpy as np

from voxloom.cloud import PointCloud
from voxloom.cloud.names import find_attribute
from voxloom.io.fields import AXES, NORMALS, Columns
from voxloom.io.numerals import write_rows
from voxloom.io.request import Target
from voxloom.io.storage import NUMBERS, attribute_columns, color_columns, geometry_columns, vector_columns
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


def _fixed_columns(target: Target, cloud: PointCloud) -> Columns:
    """PTS, XYZN and XYZRGB have no header, and so only the columns that their readers expect."""
    columns, rest = vector_columns(AXES, cloud.points), dict(cloud.attributes)
    wanted, other = ("normals", "colors") if target.suffix == ".xyzn" else ("colors", "normals")
    if target.suffix == ".pts":
        if (name := find_attribute(rest, "intensity")) is not None:
            columns |= _attributes(target, {"intensity": rest.pop(name)}, columns, " ")
    elif getattr(cloud, wanted) is None:
        raise ValueError(f"the cloud has no {wanted}, which a {target.suffix} file must have. Write .xyz instead.")
    target.drop(*([other] if getattr(cloud, other) is not None else []), *map(repr, rest))
    if wanted == "normals":
        return columns | vector_columns(NORMALS, cloud.normals)
    return columns | color_columns(target, cloud, 255 if target.suffix == ".pts" else 1)


def _attributes(target: Target, attributes: Columns, taken: Columns, delimiter: str) -> Columns:
    columns = attribute_columns(
        target, attributes.items(), taken, types=(*NUMBERS, "str"), clean=lambda name: _clean_name(name, delimiter)
    )
    numbers = {name: values.dtype.name for name, values in columns.items() if values.dtype.kind in "iuf"}
    narrow = [f"{name!r} ({dtype})" for name, dtype in numbers.items() if dtype not in ("int64", "float64")]
    target.lose("keeps the values but not the types of {}", narrow)
    return {name: values if name in numbers else _quoted(values, delimiter) for name, values in columns.items()}


def _tidied(cloud: PointCloud) -> PointCloud:
    """Scaling a LAS file's integers leaves noise in the last bit, which would print 17.02 as 17.020000000000003."""
    if "las" not in cloud.metadata or cloud.points.dtype != np.float64:
        return cloud
    with np.errstate(all="ignore"):
        rounded = cloud.points.round(6)
        return replace(cloud, points=np.where(np.isclose(rounded, cloud.points, 1e-15, 1e-11), rounded, cloud.points))


def write(target: Target, cloud: PointCloud) -> None:
    cloud = _tidied(cloud)
    delimiter = _DELIMITERS.get(target.suffix, " ")
    if target.suffix in (".pts", ".xyzn", ".xyzrgb"):
        columns = _fixed_columns(target, cloud)
        header = f"{len(cloud)}\n" if target.suffix == ".pts" else ""
    else:
        scale = 255 if cloud.metadata.get("color_scale", 255) == 255 else 1
        columns = geometry_columns(cloud) | color_columns(target, cloud, scale)
        columns |= _attributes(target, dict(cloud.attributes), columns, delimiter)
        header = delimiter.join(map(disarmed, columns)) + "\n"
        if delimiter == " ":  # readers of these files expect no header, but skip a comment
            header = f"# {header}" if len(columns) > 3 else ""
    with target.path.open("wb") as file:
        file.write(header.encode())
        write_rows(file, columns, delimiter)
