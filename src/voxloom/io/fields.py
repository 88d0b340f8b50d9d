"""Builds a cloud from a file's named columns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from voxloom.cloud import PointCloud
from voxloom.cloud.names import simplified
from voxloom.runtime.threads import parallel

Columns = dict[str, np.ndarray]

AXES = ("x", "y", "z")
NORMALS = ("nx", "ny", "nz")
COLORS = ("red", "green", "blue")
# Spellings as `simplified` leaves them, the most trusted first.
_PLANES = (
    ("x", "y"),
    ("easting", "northing"),
    ("east", "north"),
    ("e", "n"),
    ("longitude", "latitude"),
    ("lon", "lat"),
    ("long", "lat"),
    ("lng", "lat"),
)
_HEIGHTS = ("z", "elevation", "elev", "ele", "height", "altitude", "alt", "up", "level", "h")
_POSITIONS: list[tuple[str, ...]] = [(*plane, height) for plane in _PLANES for height in _HEIGHTS]
_POSITIONS += [tuple(map(form.format, AXES)) for form in ("{}m", "{}ft", "pos{}", "{}coord")]
_POSITIONS += [("points0", "points1", "points2")]  # ParaView
AXIS_WORDS = frozenset(word for plane in _PLANES for word in plane)
_NORMALS = (NORMALS, ("normalx", "normaly", "normalz"))
_COLORS = (COLORS, ("r", "g", "b"), ("diffusered", "diffusegreen", "diffuseblue"), ("rf", "gf", "bf"))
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


def _full_scale(parts: Sequence[np.ndarray], least: int) -> int | None:
    """Return the value that stands for a saturated channel, or None if these are no colours."""
    if all(part.dtype == np.uint8 for part in parts):
        return 255
    if not all(part.min(initial=0) >= 0 for part in parts):
        return None
    top = max(float(part.max(initial=0)) for part in parts)
    least = 1 if any(part.dtype.kind == "f" for part in parts) else least
    return next((scale for scale in (1, 255, 65535) if max(top, least) <= scale), None)


def assemble(
    columns: Columns, *, crs: str | None = None, metadata: Mapping[str, Any] = {}, color_scale: int = 255
) -> PointCloud:
    """Pick out positions, normals and colours; the other columns become attributes, with their types.

    Integer colours are out of `color_scale` if they fit, and else out of the next of 255 and 65535.
    """
    rest, metadata = dict(columns), dict(metadata)
    numeric = [name for name, values in columns.items() if values.ndim == 1 and values.dtype.kind in "iuf"]
    axes = position_names(numeric)
    if axes is None:
        raise ValueError(f"there are no numbers named x, y and z among its columns, {list(columns)[:20]}.")
    if simplified(axes[1]) in ("lat", "latitude"):
        metadata["degrees"] = True
    points, normals, colors = _vectors([rest.pop(name) for name in axes]), None, None
    if names := _find(numeric, _NORMALS):
        normals = _vectors([rest.pop(name) for name in names])
    if (names := _find(numeric, _COLORS)) and (scale := _full_scale([rest[name] for name in names], color_scale)):
        parts = [rest.pop(name) for name in names]
        colors = _vectors(parts) if scale == 1 else stacked(parts, np.float32, scale)
        metadata["color_scale"] = scale
    attributes = {name: _owned(values) for name, values in rest.items()}
    return PointCloud(points, normals=normals, colors=colors, attributes=attributes, crs=crs, metadata=metadata)


def customary_names(parts: Sequence[np.ndarray], notes: list[str]) -> list[str]:
    """Name the columns of a file that names none. Those whose meaning is open are called `column_N`."""
    if len(parts) < 3:
        raise ValueError(f"it has {len(parts)} column(s), and a point needs three: x, y and z.")
    sample = [part[:: len(part) // 4096 + 1] for part in parts]

    def fits(names: Sequence[str], start: int) -> bool:
        if any(part.dtype.kind not in "iuf" for part in sample[start : start + 3]):
            return False
        with np.errstate(all="ignore"):
            values = np.stack(sample[start : start + 3], 1).astype(np.float64)
            lengths = np.linalg.norm(values[np.isfinite(values).all(1)], axis=1)
            unit = bool(lengths.any() and (abs(lengths[lengths > 0] - 1) < 0.01).all())
            whole = bool(((values >= 0) & (values <= 255) & (values % 1 == 0)).all())
        if names is NORMALS:  # integers such as 0 0 1 may as well be colours
            return unit and not (whole and all(part.dtype.kind != "f" for part in sample[start : start + 3]))
        return not unit and (whole or bool(((values >= 0) & (values <= 1)).all()))

    extra, layouts = len(parts) - 3, list[tuple[Sequence[str], ...]]()
    for groups in ((), (COLORS,), (NORMALS,), (COLORS, NORMALS), (NORMALS, COLORS)):
        if extra == 3 * len(groups):
            layouts.append(groups)
        elif extra == 3 * len(groups) + 1:
            layouts += [(*groups[:at], ("intensity",), *groups[at:]) for at in range(len(groups) + 1)]
    found = []
    for layout in layouts:
        names = [*AXES, *(name for group in layout for name in group)]
        if all(len(group) == 1 or fits(group, names.index(group[0])) for group in layout):
            found.append(names)
    if len(found) == 1 and all(part.dtype.kind in "iuf" for part in parts):
        return found[0]
    notes.append(
        "nothing says what the columns after x, y and z mean, so they are kept as column_4 and so on. "
        "Name them with `columns` (--columns), such as x,y,z,intensity,red,green,blue."
    )
    return [*AXES, *(f"column_{number}" for number in range(4, len(parts) + 1))]


def given_names(names: Sequence[str], parts: Sequence[np.ndarray]) -> Columns:
    """Pair the caller's names with a file's columns."""
    if len(names) != len(parts):
        raise ValueError(f"it has {len(parts)} columns, but `columns` (--columns) names {len(names)}. Name each one.")
    return named(zip(names, parts))
