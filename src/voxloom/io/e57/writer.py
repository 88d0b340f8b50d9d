"""Writes E57. A cloud whose attribute `scan` never falls from row to row is split into its stations again."""

import re
import uuid
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import voxloom
from voxloom.cloud import PointCloud, crs
from voxloom.cloud.motion import quaternion, rotation_matrix
from voxloom.cloud.names import find_attribute
from voxloom.io.clouds import BLOCK, Clouds
from voxloom.io.e57.library import EXTENSIONS, FIELDS, OURS, buffers, libe57
from voxloom.io.fields import AXES, COLORS, NORMALS
from voxloom.io.request import Target
from voxloom.io.storage import (
    NUMBERS,
    Fields,
    attribute,
    attribute_fields,
    attributes_of,
    color_fields,
    finite_points,
    then,
    vector_fields,
)

_TYPES = [dtype for dtype in NUMBERS if dtype != "uint64"]
_MOST_STATIONS = 10_000


def _node(image: Any, value: Any) -> Any:
    """Return text, a number, or a mapping of such as an element of the file."""
    if isinstance(value, Mapping):
        node = libe57.StructureNode(image)
        for name, item in value.items():
            node.set(name, _node(image, item))
        return node
    kinds = {str: libe57.StringNode, int: libe57.IntegerNode, float: libe57.FloatNode}
    return kinds[type(value)](image, value) if type(value) in kinds else value


def _prototype(image: Any, dtype: np.dtype) -> Any:
    if dtype.kind != "f":
        return libe57.IntegerNode(image, 0, np.iinfo(dtype).min, np.iinfo(dtype).max)
    limit = float(np.finfo(dtype).max)
    return libe57.FloatNode(image, 0.0, libe57.E57_SINGLE if dtype.itemsize == 4 else libe57.E57_DOUBLE, -limit, limit)


def _stations(clouds: Clouds) -> list[int] | None:
    """Return the values of `scan`, if the points come station by station."""
    empty, found = clouds.head.attributes.get("scan"), list[int]()
    if empty is None or empty.ndim != 1 or empty.dtype.kind not in "iu":
        return None
    for values in clouds.values(attribute("scan")):
        found += [value for value in np.unique(values).tolist() if [value] != found[-1:]]
        if (values[1:] < values[:-1]).any() or found != sorted(found) or len(found) > _MOST_STATIONS:
            return None
    return found or None


def _name_and_pose(clouds: Clouds, number: int) -> tuple[str, np.ndarray]:
    """Return those that a station was read with. E57 takes only a rigid pose; any other stays in the points."""
    stations = dict(enumerate(clouds.head.metadata.get("stations", ())))
    name, stated = stations.get(number, (f"scan {number}", np.eye(4)))
    pose = np.reshape(stated, (4, 4)).copy()
    turn = rotation_matrix(quaternion(pose[:3, :3]).tolist())
    if not np.allclose(turn, pose[:3, :3], atol=1e-3):
        return name, np.eye(4)
    pose[:3, :3] = turn
    return name, pose


def _xml_name(name: str) -> str:
    return re.sub(r"[^\w.-]+|^(?=[\d.-])", "_", name, flags=re.ASCII)[:200]


def _fields(target: Target, clouds: Clouds, attributes: Fields) -> Fields:
    head = clouds.head
    fields = vector_fields(clouds, "points", AXES, np.float64) | vector_fields(clouds, "normals", NORMALS)
    fields |= color_fields(target, clouds, 255 if head.metadata.get("color_scale", 255) == 255 else 65535)
    name = find_attribute(head.attributes, "intensity")
    if name is not None and "intensity" not in attributes:
        attributes = {"intensity": attributes[name], **attributes}
    fields |= attribute_fields(target, clouds, attributes, [*AXES, *NORMALS, *COLORS], types=_TYPES, clean=_xml_name)
    return {FIELDS.get(name, f"{OURS}:{name}"): field for name, field in fields.items()}


def _moved(cloud: PointCloud, T: np.ndarray) -> PointCloud:
    return replace(cloud, points=cloud.points.astype(np.float64)).transform(T)


def _write_scan(image: Any, clouds: Clouds, fields: Fields, name: str, pose: np.ndarray, intensities: Any) -> None:
    """Programs shade a station by its limits of intensity, so `intensities` has those of all stations."""
    if not np.array_equal(pose, np.eye(4)):
        clouds = clouds.changed(partial(_moved, T=np.linalg.inv(pose)))
    types = {field: values(clouds.head).dtype for field, values in fields.items()}
    prototype = _node(image, {field: _prototype(image, dtype) for field, dtype in types.items()})
    points = libe57.CompressedVectorNode(image, prototype, libe57.VectorNode(image, True))

    def limits(**spans: Any) -> dict[str, Any]:
        return {name + end: value for name, span in spans.items() for end, value in zip(("Minimum", "Maximum"), span)}

    scan = {
        "guid": f"{{{uuid.uuid4()}}}",
        "name": "".join(filter(str.isprintable, name)),
        "pose": {
            "rotation": dict(zip("wxyz", quaternion(pose[:3, :3]).tolist())),
            "translation": dict(zip(AXES, pose[:3, 3].tolist())),
        },
        "cartesianBounds": limits(**dict(zip(AXES, clouds.bounds.T.tolist()))),
    }
    if intensities:
        scan["intensityLimits"] = limits(intensity=intensities)
    if "colorRed" in fields:
        scan["colorLimits"] = limits(**{FIELDS[name]: (0, np.iinfo(types["colorRed"]).max) for name in COLORS})
    if "rowIndex" in fields and "columnIndex" in fields:
        scan["indexBounds"] = limits(row=clouds.span(fields["rowIndex"]), column=clouds.span(fields["columnIndex"]))
    image.root()["data3D"].append(_node(image, {**scan, "points": points}))
    arrays, views = buffers(image, types, min(BLOCK, clouds.count or 1))
    with closing(points.writer(views)) as writer:
        for columns in clouds.columns(fields):
            for field, values in columns.items():
                arrays[field][: len(values)] = values
            writer.write(len(values))


def write(target: Target, clouds: Clouds) -> None:
    clouds = finite_points(target, clouds)
    stations, attributes = _stations(clouds), attributes_of(clouds)
    if stations is not None and stations == list(range(len(stations))):  # as `read` will number them
        del attributes["scan"]
    elif stations is None and "stations" in clouds.head.metadata and clouds.count:
        target.lose("needs the points in the order of `scan` to keep {}", ["the stations apart"])
    fields, system = _fields(target, clouds, attributes), clouds.head.crs or ""
    intensities = clouds.span(fields["intensity"]) if "intensity" in fields else None
    image = libe57.ImageFile(str(target.path), "w")
    try:
        for prefix, address in {"": libe57.E57_V1_0_URI, **EXTENSIONS}.items():
            image.extensionsAdd(prefix, address)
        root = {
            "formatName": "ASTM E57 3D Imaging Data File",
            "guid": f"{{{uuid.uuid4()}}}",
            "versionMajor": libe57.E57_FORMAT_MAJOR,
            "versionMinor": libe57.E57_FORMAT_MINOR,
            "e57LibraryVersion": f"voxloom {voxloom.__version__}",
            "coordinateMetadata": crs.as_wkt(crs.require(system))
            if crs.parse(system) and "[" not in system
            else system,
            "data3D": libe57.VectorNode(image, True),
            "images2D": libe57.VectorNode(image, True),
        }
        for name, value in root.items():
            image.root().set(name, _node(image, value))
        if stations is None:
            _write_scan(image, clouds, fields, "scan", np.eye(4), intensities)
        for number in stations or ():
            part = clouds.only(then(attribute("scan"), np.equal, number))
            _write_scan(image, part, fields, *_name_and_pose(clouds, number), intensities)
        image.close()
    except libe57.E57Exception as error:
        with target.path.open("ab") as file:  # the library does not say why a write failed, but the system will
            file.write(bytes(4096))
        raise ValueError(f"pye57 cannot write this cloud ({str(error).strip().splitlines()[0]}).") from None
    finally:
        image.cancel()
