"""Lays a cloud out as named columns that a format can store, and notes what that costs."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from voxloom.cloud import PointCloud
from voxloom.io.fields import AXES, COLORS, NORMALS, Columns
from voxloom.io.request import Target

NUMBERS = ("int32", "uint32", "int64", "uint64", "float32", "float64", "int8", "uint8", "int16", "uint16")


def vector_columns(names: Sequence[str], vectors: np.ndarray | None) -> Columns:
    """Split (N, 3) vectors into columns; half types are widened."""
    if vectors is None:
        return {}
    return dict(zip(names, vectors.astype(np.float64 if vectors.itemsize == 8 else np.float32, copy=False).T))


def color_columns(target: Target, cloud: PointCloud, scale: int | None = None) -> Columns:
    """Return colours out of `scale`: 1, 255 or 65535. The default is that of the file they came from, else 255."""
    colors, original = cloud.colors, cloud.metadata.get("color_scale", 255)
    if colors is None:
        return {}
    if not (colors.min(initial=0) >= -1e-3 and colors.max(initial=0) <= 1 + 1e-3):
        raise ValueError(f"the colours run from {colors.min()} to {colors.max()}. Scale them to lie from 0 to 1.")
    scale = scale or original
    if scale == 1:
        return vector_columns(COLORS, colors.clip(0, 1))
    exact = colors.astype(np.float32).clip(0, 1) * scale
    levels = np.rint(exact)
    if original not in (255, scale) and not np.allclose(levels, exact, rtol=0, atol=1e-3):
        target.lose(f"rounds {{}} to {scale.bit_length()} bits", ["the colours"])
    return dict(zip(COLORS, levels.astype(np.min_scalar_type(scale)).T))


def holds(values: np.ndarray, dtype: np.dtype | str) -> bool:
    """Whether converting to `dtype` keeps every value."""
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
        same = np.array_equal(converted.astype(values.dtype), values, equal_nan=values.dtype.kind == "f")
        return same and np.array_equal(converted < 0, values < 0)


def header_word(name: str) -> str:
    """Return a name as one word of printable ASCII, which no PLY or PCD reader can take for anything else."""
    return re.sub(r"[^!-~]+|^#", "_", name).replace("end_header", "end-header")[:200]


def attribute_columns(
    target: Target,
    attributes: Iterable[tuple[str, np.ndarray]],
    taken: Collection[str],
    *,
    types: Sequence[str] = NUMBERS,
    widest: int = 1,
    clean: Callable[[str], str] = header_word,
) -> Columns:
    """Fit attributes to a format.

    Args:
        target: Takes note of every change.
        attributes: Names and values.
        taken: Names that the file uses for something else.
        types: The element types on offer, in order of preference; "str" stands for text.
        widest: How many values per point one field can have. Wider attributes are split.
        clean: Makes a name safe for the header.
    """
    attributes = list(attributes)
    columns: Columns = {}
    used = {*taken, "", "_"}
    wanted = {name for name, _ in attributes}
    for name, values in attributes:
        stored = _stored(target, name, values, types)
        if stored is None:
            continue
        parts = [(name, stored)]
        if stored.ndim == 2 and not 1 < stored.shape[1] <= widest:
            parts = [(f"{name}_{index}", part) for index, part in enumerate(stored.T)]
            target.lose("needs a field for each column of {}", [repr(name)])
        for part_name, part in parts:
            stem = word = clean(part_name)
            number = 1
            while word in used or (word != name and word in wanted):
                number += 1
                word = f"{stem[:26].rstrip('_') or 'attribute'}_{number}"
            if word != part_name:
                target.lose("needs other names: {}", [f"{part_name!r} is now {word!r}"])
            used.add(word)
            columns[word] = part
    return columns


def _stored(target: Target, name: str, values: np.ndarray, types: Sequence[str]) -> np.ndarray | None:
    """Return the values in a type on offer that keeps them all, if there is one."""
    kind = values.dtype.kind
    if 0 not in values.shape[1:]:
        if values.dtype.name in types or (kind in "UT" and "str" in types):
            return values
        for dtype in {"b": ("uint8",), "f": ("float32", "float64"), "i": types, "u": types}.get(kind, ()):
            if dtype not in ("str", "float32" if kind in "iu" else "") and holds(values, dtype):
                target.lose("needs other types: {}", [f"{name!r} ({values.dtype.name}) is now {dtype}"])
                return values.astype(dtype)
    target.drop(f"{name!r} ({'text' if kind in 'UT' else values.dtype.name})")
    return None


def geometry_columns(cloud: PointCloud, normal_names: Sequence[str] = NORMALS) -> Columns:
    """Return the columns of positions and normals."""
    return vector_columns(AXES, cloud.points) | vector_columns(normal_names, cloud.normals)
