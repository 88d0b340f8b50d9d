"""Builds a cloud from a file's named columns."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from voxloom.cloud import PointCloud
from voxloom.cloud.names import simplified
from voxloom.io.request import Columns, Table
from voxloom.runtime.threads import parallel

AXES = ("x", "y", "z")
NORMALS = ("nx", "ny", "nz")
COLORS = ("red", "green", "blue")
# Spellings as `simplified` leaves them, the most trusted first.
_PLANES = (
    ("x", "y"),
    ("easting", "northing"),
    ("east", "north"),
    ("e", "n"),
    ("rechtswert", "hochwert"),
    ("longitude", "latitude"),
    ("lon", "lat"),
    ("long", "lat"),
    ("lng", "lat"),
)
_HEIGHTS = ("z", "elevation", "elev", "ele", "height", "altitude", "alt", "up", "level", "rl", "höhe", "hoehe", "h")
_POSITIONS: list[tuple[str, ...]] = [(*plane, height) for plane in _PLANES for height in _HEIGHTS]
_FORMS = ("{}m", "{}ft", "pos{}", "position{}", "point{}", "coord{}", "{}coord", "{}coordinate")
_POSITIONS += [tuple(map(form.format, AXES)) for form in _FORMS]
_POSITIONS += [tuple(map(form.format, "012")) for form in ("points{}", "pointsmxyz{}")]  # ParaView and VeloView
AXIS_WORDS = frozenset(word for plane in _PLANES for word in plane)
_NORMALS = (NORMALS, ("normalx", "normaly", "normalz"), ("normals0", "normals1", "normals2"))
_COLORS = (COLORS, ("r", "g", "b"), ("diffusered", "diffusegreen", "diffuseblue"), ("rf", "gf", "bf"))
OVERSHOOT = 0.1  # how far beyond 0 and 1 filters and renderers leave a colour
_BLOCK = 1 << 14  # rows that stay in cache while their columns are copied


def named(pairs: Iterable[tuple[str, np.ndarray]]) -> Columns:
    """Collect columns by name, leaving out padding, which is called "_"."""
    columns: Columns = {}
    for name, values in pairs:
        if name in columns:
            raise ValueError(f"two columns are named {name!r}. Rename one of them.")
        if name != "_":
            columns[name] = values
    return columns


def given_names(names: Sequence[str], parts: Sequence[np.ndarray]) -> Columns:
    """Pair the caller's names with a file's columns."""
    if len(names) != len(parts):
        raise ValueError(f"it has {len(parts)} columns, but `columns` (--columns) names {len(names)}. Name each one.")
    return named(zip(names, parts))


def _find(names: Iterable[str], spellings: Sequence[Sequence[str]]) -> list[str] | None:
    names = list(names)
    # Where two names simplify alike, the one that is simple already wins, and then the first.
    lookup = {simplified(name): name for name in reversed(names)} | {name: name for name in names}
    return next(([lookup[part] for part in parts] for parts in spellings if all(p in lookup for p in parts)), None)


def position_names(names: Iterable[str]) -> list[str] | None:
    """Return which of these columns are x, y and z, if that is clear."""
    return _find(names, _POSITIONS)


def stacked(parts: Sequence[np.ndarray], dtype: Any, divisor: float = 1) -> np.ndarray:
    """Return columns side by side, as a new array."""
    result = np.empty((len(parts[0]), len(parts)), dtype)

    def copy(start: int, stop: int) -> None:
        for first in range(start, stop, _BLOCK):
            rows = slice(first, min(first + _BLOCK, stop))
            with np.errstate(invalid="ignore"):  # signalling NaNs
                for axis, part in enumerate(parts):
                    result[rows, axis] = part[rows]
            if divisor != 1:
                result[rows] /= divisor

    parallel(copy, len(result), grain=4 * _BLOCK)
    return result


def _vectors(parts: Sequence[np.ndarray]) -> np.ndarray:
    narrow = all(part.dtype.kind == "f" and part.itemsize <= 4 for part in parts)
    return stacked(parts, np.float32 if narrow else np.float64)


def _owned(values: np.ndarray) -> np.ndarray:
    """Return a column that is no view of the file's rows, in the machine's byte order."""
    native = values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))
    return np.require(native, requirements=("C", "O", "W"))


def _numeric(columns: Columns) -> list[str]:
    return [name for name, values in columns.items() if values.ndim == 1 and values.dtype.kind in "iuf"]


def color_scale(blocks: Callable[[], Iterable[Columns]], least: int) -> int | None:
    """Return the value of a saturated channel, or None if there are no colours. It reads no more blocks than it must.

    Integers are out of the first of 1, 255 and 65535 that holds them and is at least `least`. So are floats, unless
    most of them are fractions of 1: a few that overshoot must not darken the rest. Wide integers that are all zero,
    as in a LAS file that has yet to be coloured, show no depth and give 0.
    """
    top, floats = 0.0, False
    for columns in blocks():
        if (names := _find(_numeric(columns), _COLORS)) is None:
            return None
        parts = [columns[name] for name in names]
        if all(part.dtype == np.uint8 for part in parts):
            return 255
        for start in range(0, len(parts[0]), _BLOCK):
            values = np.array([part[start : start + _BLOCK] for part in parts])
            if np.fmin.reduce(values, None, initial=0) < -OVERSHOOT:
                return None
            top = max(top, float(np.fmax.reduce(values, None, initial=0)))
            if max(top, least) > 256 and values.dtype == np.uint16:
                return 65535
        floats = any(part.dtype.kind == "f" for part in parts)
    if floats and top >= 1 + OVERSHOOT:
        channels = (columns[name] for columns in blocks() for name in names or ())
        if sum(((part > 0) & (part < 1)).sum() - (part >= 1 + OVERSHOOT).sum() for part in channels) > 0:
            return 1
    if not (top or floats):
        return 0
    top = top if floats else max(top, least)
    return next((scale for scale, most in ((1, 1 + OVERSHOOT), (255, 256), (65535, 65536)) if top <= most), None)


def assemble(columns: Columns, table: Table, scale: int | None) -> PointCloud:
    """Pick out positions, normals and colours out of `scale`; the other columns become attributes, with their types."""
    rest, metadata, numeric = dict(columns), dict(table.metadata), _numeric(columns)
    axes = position_names(numeric)
    if axes is None:
        raise ValueError(f"there are no numbers named x, y and z among its columns, {list(columns)[:20]}.")
    if simplified(axes[1]) in ("lat", "latitude"):
        metadata["degrees"] = True
    points, normals, colors = _vectors([rest.pop(name) for name in axes]), None, None
    if names := _find(numeric, _NORMALS):
        normals = _vectors([rest.pop(name) for name in names])
    if scale is not None and (names := _find(numeric, _COLORS)):
        parts = [rest.pop(name) for name in names]
        colors = _vectors(parts) if scale == 1 else stacked(parts, np.float32, scale or 1)
        metadata |= {"color_scale": scale} if scale else {}
    attributes = {name: _owned(values) for name, values in rest.items()}
    return PointCloud(points, normals=normals, colors=colors, attributes=attributes, crs=table.crs, metadata=metadata)
