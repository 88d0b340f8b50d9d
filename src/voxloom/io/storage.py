"""Lays clouds out as named fields that a format can store, and notes what that costs."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from voxloom.io.clouds import Clouds, Field
from voxloom.io.fields import AXES, COLORS, NORMALS, OVERSHOOT
from voxloom.io.request import Target

Fields = dict[str, Field]

NUMBERS = ("int32", "uint32", "int64", "uint64", "float32", "float64", "int8", "uint8", "int16", "uint16")


def attribute(name: str) -> Field:
    return lambda cloud: cloud.attributes[name]


def attributes_of(clouds: Clouds) -> Fields:
    return {name: attribute(name) for name in clouds.head.attributes}


def then(field: Field, change: Callable[..., np.ndarray], *arguments: Any) -> Field:
    """Return the field `change(field, *arguments)`."""
    return lambda cloud: change(field(cloud), *arguments)


def as_type(field: Field, dtype: Any) -> Field:
    return lambda cloud: field(cloud).astype(dtype, copy=False)


def _column(field: Field, index: int) -> Field:
    return lambda cloud: field(cloud)[:, index]


def vector_fields(clouds: Clouds, part: str, names: Sequence[str], dtype: Any = None) -> Fields:
    """Split the points, normals or colours into three fields. Half types are widened."""
    if (vectors := getattr(clouds.head, part)) is None:
        return {}
    dtype = dtype or (np.float64 if vectors.itemsize == 8 else np.float32)
    return {name: as_type(_column(lambda cloud: getattr(cloud, part), at), dtype) for at, name in enumerate(names)}


def geometry_fields(clouds: Clouds) -> Fields:
    """Return the fields of positions and normals."""
    return vector_fields(clouds, "points", AXES) | vector_fields(clouds, "normals", NORMALS)


def _levels(colors: np.ndarray, scale: int) -> np.ndarray:
    return np.rint(np.fmin(np.fmax(colors, 0), 1) * np.float32(scale)).astype(np.min_scalar_type(scale))


def color_fields(target: Target, clouds: Clouds, scale: int) -> Fields:
    """Return colours as integers out of 255 or 65535, or with a `scale` of 1 as they are."""
    if clouds.head.colors is None:
        return {}
    low, high = clouds.span(lambda cloud: cloud.colors)  # type: ignore[arg-type, return-value]
    if (low < -OVERSHOOT or high > 1 + OVERSHOOT) and not scale == clouds.head.metadata.get("color_scale") == 1:
        raise ValueError(f"the colours run from {low:g} to {high:g}. Scale or clip them to lie from 0 to 1.")
    if scale == 1:
        return vector_fields(clouds, "colors", COLORS)
    channels = vector_fields(clouds, "colors", COLORS, np.float32)
    if low < -1e-3 or high > 1 + 1e-3:
        target.lose("clips {} to lie from 0 to 1", [f"the colours, which run from {low:g} to {high:g},"])
    if any(np.isnan(cloud.colors).any() for cloud in clouds):  # type: ignore[arg-type]
        target.lose("has black for {}", ["the colours that are NaN"])
    if clouds.head.metadata.get("color_scale", 255) not in (255, scale):
        exact = (values * scale for field in channels.values() for values in clouds.values(field))
        if any((abs(np.rint(values) - values) > 1e-3).any() for values in exact):
            cure = "; `exact` (--exact) keeps them" * (target.suffix == ".ply")
            target.lose(f"rounds {{}} to {scale.bit_length()} bits{cure}", ["the colours"])
    return {name: then(field, _levels, scale) for name, field in channels.items()}


def holds(values: np.ndarray, dtype: np.dtype | str) -> bool:
    """Whether converting to `dtype` keeps every value."""
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
        same = np.array_equal(converted.astype(values.dtype), values, equal_nan=values.dtype.kind == "f")
        return same and np.array_equal(converted < 0, values < 0)


def float32_error(clouds: Clouds) -> float:
    """Return the farthest that rounding to float32 moves a point."""
    worst = 0.0
    for cloud in clouds if clouds.head.points.itemsize > 4 else ():
        with np.errstate(all="ignore"):
            moves = np.nan_to_num(cloud.points.astype(np.float32) - cloud.points, copy=False)
            worst = max(worst, float(np.einsum("ij,ij->i", moves, moves).max()))
    return worst**0.5


def finite_points(target: Target, clouds: Clouds) -> Clouds:
    """Leave out the points that a format without NaN cannot hold."""
    if all(np.isfinite(cloud.points).all() for cloud in clouds):
        return clouds
    finite = clouds.only(lambda cloud: np.isfinite(cloud.points).all(1))
    target.drop(f"the {clouds.count - finite.count:,} point(s) with NaN or infinite coordinates")
    return finite


def header_word(name: str) -> str:
    """Return a name as one word of printable ASCII, which no PLY or PCD reader can take for anything else."""
    return re.sub(r"[^!-~]+|^#", "_", name).replace("end_header", "end-header")[:200]


def attribute_fields(
    target: Target,
    clouds: Clouds,
    attributes: Fields,
    taken: Collection[str],
    *,
    types: Sequence[str] = NUMBERS,
    widest: int = 1,
    clean: Callable[[str], str] = header_word,
) -> Fields:
    """Fit attributes to a format. One that needs no change is returned as it is, perhaps under another name.

    Args:
        target: Takes note of every change.
        clouds: Their values.
        attributes: Those to fit.
        taken: Names that the file uses for something else.
        types: The element types on offer, in order of preference; "str" stands for text.
        widest: How many values per point one field can have. Wider attributes are split.
        clean: Makes a name safe for the header.
    """
    fields: Fields = {}
    used = {*taken, "", "_"}
    for name, given in attributes.items():
        if (stored := _stored(target, clouds, name, given, types)) is None:
            continue
        parts: Iterable[tuple[str, Field]] = [(name, stored)]
        if (shape := stored(clouds.head).shape[1:]) and not 1 < shape[0] <= widest:
            parts = [(f"{name}_{index}", _column(stored, index)) for index in range(shape[0])]
            target.lose("needs a field for each column of {}", [repr(name)])
        for part_name, part in parts:
            stem = word = clean(part_name)
            number = 1
            while word in used or (word != name and word in attributes):
                number += 1
                word = f"{stem[:26].rstrip('_') or 'attribute'}_{number}"
            if word != part_name:
                target.lose("needs other names: {}", [f"{part_name!r} is now {word!r}"])
            used.add(word)
            fields[word] = part
    return fields


def _stored(target: Target, clouds: Clouds, name: str, field: Field, types: Sequence[str]) -> Field | None:
    """Return the field in a type on offer that keeps all its values, if there is one."""
    empty = field(clouds.head)
    kind = empty.dtype.kind
    if 0 not in empty.shape[1:]:
        if empty.dtype.name in types or (kind in "UT" and "str" in types):
            return field
        exact = [dtype for dtype in types if dtype not in ("str", "float32")]
        for dtype in {"b": ["uint8"], "f": ["float32", "float64"], "i": exact, "u": exact}.get(kind, ()):
            if all(holds(values, dtype) for values in clouds.values(field)):
                target.lose("needs other types: {}", [f"{name!r} ({empty.dtype.name}) is now {dtype}"])
                return as_type(field, dtype)
    target.drop(f"{name!r} ({'text' if kind in 'UT' else empty.dtype.name})")
    return None
