"""Reads the stations of an E57 file. pye57's own reader holds a scan whole, and knows only some fields."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from voxloom.cloud.crs import parse
from voxloom.cloud.motion import rotation_matrix
from voxloom.io.clouds import BLOCK
from voxloom.io.e57.library import FIELDS, buffers, libe57
from voxloom.io.fields import AXES, COLORS
from voxloom.io.records import check_count
from voxloom.io.request import Columns, Source, Table

_NAMES = {field: name for name, field in FIELDS.items()}
_INTEGERS = [np.dtype(f"{kind}{size}") for size in (1, 2, 4) for kind in "ui"] + [np.dtype(np.int64)]
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_CARTESIAN, _CHANNELS = (tuple(FIELDS[name] for name in names) for names in (AXES, COLORS))
_FLAGS = {"isIntensityInvalid": ("intensity",), "isTimeStampInvalid": ("timeStamp",), "isColorInvalid": _CHANNELS}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with closing(libe57.ImageFile(str(path), "r")) as image:
            yield image
    except (libe57.E57Exception, AttributeError, TypeError) as error:  # the last two from a node of the wrong kind
        raise ValueError(f"it is cut short, damaged or no E57 file ({str(error).strip().splitlines()[0]}).") from None


def _value(node: Any, path: str, default: Any = None) -> Any:
    for name in path.split("/"):
        if not node.isDefined(name):
            return default
        node = node[name]
    return node.scaledValue() if isinstance(node, libe57.ScaledIntegerNode) else node.value()


def _pose(scan: Any) -> np.ndarray:
    turn = [_value(scan, f"pose/rotation/{part}", 0) for part in "wxyz"]
    pose = np.eye(4)
    pose[:3, 3] = [_value(scan, f"pose/translation/{axis}", 0) for axis in AXES]
    if not np.isfinite([*turn, *pose[:3, 3]]).all():
        raise ValueError(f"a scan has the rotation {turn} and the position {pose[:3, 3]}. Export the file again.")
    if any(turn):
        pose[:3, :3] = rotation_matrix(turn)
    return pose


def _type(node: Any) -> np.dtype:
    if isinstance(node, libe57.IntegerNode):
        return next(t for t in _INTEGERS if np.iinfo(t).min <= node.minimum() and node.maximum() <= np.iinfo(t).max)
    single = isinstance(node, libe57.FloatNode) and node.precision() == libe57.E57_SINGLE
    return np.dtype(np.float32 if single else np.float64)


def _color_limits(scan: Any, node: Any) -> tuple[float, float]:
    """Return the values of black and of saturation: as the scan states them, or else as the field allows."""
    low, high = (_value(scan, f"colorLimits/{node.elementName()}{end}", 0) for end in ("Minimum", "Maximum"))
    if low < high:
        return low, high
    scaled = isinstance(node, libe57.ScaledIntegerNode)
    return (node.scaledMinimum(), node.scaledMaximum()) if scaled else (node.minimum(), node.maximum())


def _locate(fields: Columns) -> slice | np.ndarray:
    """Leave positions Cartesian and float64, since poses reach map coordinates. Return the rows that have one."""
    cartesian = all(name in fields for name in _CARTESIAN)
    states = [fields.pop(f"{system}InvalidState", None) for system in ("spherical", "cartesian")]
    polar = [fields.pop(name).astype(np.float64) for name in _SPHERICAL if name in fields]
    if cartesian:
        fields |= {name: fields[name].astype(np.float64, copy=False) for name in _CARTESIAN}
    elif len(polar) == 3:
        reach, azimuth, elevation = polar
        flat = reach * np.cos(elevation)
        fields |= zip(_CARTESIAN, (flat * np.cos(azimuth), flat * np.sin(azimuth), reach * np.sin(elevation)))
    return slice(None) if (state := states[cartesian]) is None else state == 0


def _columns(fields: Columns, limits: dict[str, tuple[float, float]]) -> Columns:
    """Give a block's fields our names and meanings. An extension's lose their prefix, unless that makes a clash."""
    rows = _locate(fields)
    for name, (low, high) in limits.items():
        values = fields[name]
        if low == 0 and high in (255, 65535) and values.dtype.kind != "f" and "isColorInvalid" not in fields:
            fields[name] = values.astype(np.promote_types(values.dtype, np.min_scalar_type(int(high))))
        elif 0 < high - low < 2**32:  # a float field need not state any
            fields[name] = ((values.astype(np.float64) - low) / (high - low)).astype(np.float32)
    for flag, flagged in _FLAGS.items():
        if (invalid := fields.pop(flag, None)) is not None:
            fields |= {name: np.where(invalid, np.float32("nan"), fields[name]) for name in flagged if name in fields}
    names = {field: _NAMES.get(field, field) for field in fields}
    for field in fields:
        if field not in _NAMES and (bare := field.rpartition(":")[2]) not in names.values():
            names[field] = bare
    return {names[field]: values[rows] for field, values in fields.items()}


def _blocks(path: Path, number: int, types: dict[str, np.dtype], limits: Any, rows: int | None) -> Iterator[Columns]:
    with _opened(path) as image:
        points = image.root()["data3D"][number]["points"]
        count, done = points.childCount(), 0
        arrays, views = buffers(image, types, min(rows or BLOCK, BLOCK, count or 1))
        if not count:
            yield _columns({name: np.empty(0, dtype) for name, dtype in types.items()}, limits)
            return
        with closing(points.reader(views)) as reader:
            while done < count and (size := reader.read()):
                done += size
                yield _columns({name: arrays[name][:size].astype(dtype) for name, dtype in types.items()}, limits)
        check_count(count, done)


def tables(source: Source) -> list[Table]:
    found = []
    with _opened(source.path) as image:
        root = image.root()
        crs = _value(root, "coordinateMetadata", "").strip() or None
        pictures = root.isDefined("images2D") and len(root["images2D"])
        lost = {"the pictures of the E57 file"} if pictures else set()
        if crs and parse(crs) is None:  # some scanners put a remark there, such as "local"
            lost.add(f"the E57 file's remark {crs[:80]!r} on its coordinates")
            crs = None
        metadata = {"lost": lost} if lost else {}
        for number in range(len(root["data3D"]) if root.isDefined("data3D") else 0):
            scan = root["data3D"][number]
            nodes = {node.elementName(): node for node in libe57.StructureNode(scan["points"].prototype())}
            types = {name: _type(node) for name, node in nodes.items() if hasattr(node, "maximum")}
            if len(types) < len(nodes):
                source.note(f"its fields {sorted(nodes.keys() - types.keys())} are no numbers, and are left out.")
            limits = {name: _color_limits(scan, nodes[name]) for name in _CHANNELS if name in types}
            deep = any(high == 65535 for _, high in limits.values())
            blocks, count = partial(_blocks, source.path, number, types, limits), scan["points"].childCount()
            found.append(Table(count, blocks, crs, metadata, 65535 if deep else 255, _value(scan, "name"), _pose(scan)))
    return found or [Table(0, lambda _: iter([dict.fromkeys(AXES, np.empty(0))]), crs, metadata)]
