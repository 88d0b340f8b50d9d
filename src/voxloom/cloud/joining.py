"""Joins clouds, and decides what becomes of their metadata when rows are joined or picked.

Some metadata refers to a file's rows by number: the `grid` of an organised cloud, and the faces of a `mesh`.
A chunk carries them with the row at which it begins, its `start`. `lost` names what `write` can no longer restore,
and `rescaled` says that the steps of the LAS header were not made for these points.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from voxloom.cloud import crs
from voxloom.frameworks.base import Array
from voxloom.frameworks.lookup import common_framework, framework_of

if TYPE_CHECKING:
    from voxloom.cloud.core import PointCloud

_BY_ROW = ("grid", "mesh", "start")


def rearranged(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metadata of a cloud whose rows are no longer its file's."""
    kept = {key: value for key, value in metadata.items() if key not in _BY_ROW}
    return kept | {"lost": {*metadata.get("lost", ()), "the faces of the mesh"}} if "mesh" in metadata else kept


def _clocks_differ(first: Any, second: Any) -> bool:
    """Whether two LAS headers count GPS time in different ways."""
    if first is None or second is None or first is second:
        return False
    timed = [header for header in (first, second) if "gps_time" in header.point_format.dimension_names]
    return len({header.global_encoding.gps_time_type for header in timed}) > 1


def joined_metadata(first: Mapping[str, Any], rows: int, second: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metadata of so many rows with the `first`, followed by rows with the `second`."""
    follows = second.get("start") == first.get("start", 0) + rows
    if not (follows and all(first.get(key) == second.get(key) for key in ("grid", "mesh"))):
        first, second = rearranged(first), rearranged(second)
    joined = {**second, **first}
    lost = {*first.get("lost", ()), *second.get("lost", ())}
    for key, things in (("viewpoint", "the viewpoints"), ("stations", "the poses of the stations")):
        if first.get(key) != second.get(key):
            del joined[key]
            lost.add(f"{things} of the clouds that were joined")
    if first.get("color_scale") != second.get("color_scale") and joined["color_scale"] == 255:
        joined["color_scale"] = second.get("color_scale", 255)
    if not np.array_equal(getattr(first.get("las"), "scales", 0), getattr(second.get("las"), "scales", 0)):
        joined["rescaled"] = True
    if _clocks_differ(first.get("las"), second.get("las")):
        lost.add("the fact that some of its GPS times are seconds of the week, and others standard time")
    if "comments" in first:
        joined["comments"] += tuple(line for line in second.get("comments", ()) if line not in first["comments"])
    if "no_data" in joined:
        joined["no_data"] = {**second.get("no_data", {}), **first.get("no_data", {})}
    return joined | {"lost": lost} if lost else joined


def _common_type(name: str, parts: Sequence[Array]) -> Any:
    types = {part.dtype if isinstance(part, np.ndarray) else framework_of(part).dtype(part) for part in parts}
    if len(types) > 1:
        types = {np.dtype("float32" if dtype == "bfloat16" else dtype) for dtype in types}
    if len({tuple(part.shape[1:]) for part in parts}) > 1 or len({str(dtype)[0] in "<SoO" for dtype in types}) > 1:
        found = sorted({f"{part.dtype} {('N', *part.shape[1:])}" for part in parts})
        raise ValueError(f"concatenate: {name!r} is {' in one cloud and '.join(found[:2])} in another. Rename one.")
    return types.pop() if len(types) == 1 else np.result_type(*types)


def _check_exact(name: str, integers: np.ndarray) -> None:
    """Refuse to join 64-bit integers, such as times in nanoseconds, as floats that would round them."""
    with np.errstate(invalid="ignore"):
        rounded = integers[integers.astype(np.float64).astype(integers.dtype) != integers]
    if rounded.size:
        raise ValueError(
            f"concatenate: {name!r} is {integers.dtype} in only some of the clouds, and the float64 that would suit "
            f"them all cannot hold {rounded[0]}. Give it one type in every cloud."
        )


def _column(name: str, parts: Sequence[Array | None], counts: Sequence[int], blank: Any = None) -> Array | None:
    """Join one array of each cloud, with `blank`, or else NaN or zero, in the rows of those that lack it."""
    present = [part for part in parts if part is not None]
    if not present:
        return None
    framework, dtype = framework_of(present[0]), _common_type(name, present)
    filled = []
    for part, count in zip(parts, counts):
        if part is None:
            part = np.zeros((count, *present[0].shape[1:]), "float32" if dtype == "bfloat16" else dtype)
            if blank is not None or part.dtype.kind == "f":
                part[...] = np.nan if blank is None else blank
            part = part if framework.name == "NumPy" else framework.from_buffer(part, present[0])
        elif isinstance(part, np.ndarray) and part.dtype.kind in "iu" and np.dtype(dtype).kind == "f":
            _check_exact(name, part)
        filled.append(part if isinstance(part, np.ndarray) else framework.astype(part, str(dtype)))
    return framework.concat(filled, 0)


def _with_no_data(cloud: "PointCloud", name: str, value: Any) -> Array | None:
    """Return an attribute whose gaps are marked by this value, if it marks them by another."""
    values = cloud.attributes.get(name)
    if values is None or np.array_equal(cloud.no_data.get(name, value), value):
        return values
    framework, gaps = framework_of(values), cloud.missing(name)
    marked = np.where(gaps, np.asarray(value), framework.to_numpy(values))
    if ((marked == value) & ~gaps).any():
        raise ValueError(
            f"concatenate: in {name!r}, {value} is no data in one cloud and a value in another. Rename one."
        )
    return framework.from_buffer(marked, values)


def joined(clouds: Sequence["PointCloud"]) -> dict[str, Any]:
    """Return the fields of one cloud that holds all of these."""
    common_framework("concatenate", **{f"cloud {at}": cloud.points for at, cloud in enumerate(clouds)})
    counts, metadata = [len(cloud) for cloud in clouds], dict(clouds[0].metadata)
    for rows, cloud in zip(np.cumsum(counts).tolist(), clouds[1:]):
        metadata = joined_metadata(metadata, rows, cloud.metadata)
    system = crs.common({f"concatenate: cloud {at}": cloud.crs for at, cloud in enumerate(clouds)})
    no_data = metadata.get("no_data", {})
    vectors = {name: [getattr(cloud, name) for cloud in clouds] for name in ("points", "normals", "colors")}
    names = dict.fromkeys(name for cloud in clouds for name in cloud.attributes)
    attributes = {name: [_with_no_data(cloud, name, no_data.get(name)) for cloud in clouds] for name in names}
    partial = [
        name
        for name, parts in (*vectors.items(), *attributes.items())
        if len({part is None for part, count in zip(parts, counts) if count}) > 1
    ]
    if partial:
        warnings.warn(f"only some of the clouds have {', '.join(partial)}. The others get NaN or 0.", stacklevel=3)
    return {
        **{name: _column(name, parts, counts, 0 if name == "colors" else None) for name, parts in vectors.items()},
        "attributes": {name: _column(name, parts, counts, no_data.get(name)) for name, parts in attributes.items()},
        "crs": system,
        "metadata": metadata,
    }
