"""Counts and measures a cloud, chunk by chunk."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np

from voxloom.cloud import PointCloud, crs
from voxloom.processing.chunks import finite
from voxloom.processing.tables import bounds


def summarize(chunks: Iterable[PointCloud]) -> dict[str, Any]:
    """Return the facts that `voxloom info` prints. Withheld points and missing values are in no range."""
    facts = dict[str, Any](points=0, finite_points=0, withheld_points=0, min=None, max=None)
    chunks = iter(chunks)
    first = next(chunks)
    facts |= _header(first)
    for chunk in chain([first], chunks):
        known, kept = finite(chunk.points), ~chunk.withheld()
        facts["points"] += len(chunk)
        facts["finite_points"] += np.count_nonzero(known)
        facts["withheld_points"] += np.count_nonzero(~kept)
        if len(points := _where(chunk.points, known & kept)):
            _widen(facts, *bounds(points))
        for name, values in chunk.attributes.items():
            if values.dtype.kind not in "biuf":
                continue
            if values.dtype.kind == "f" or name in chunk.no_data:
                values = _where(_where(values, kept), _where(np.isfinite(values) & ~chunk.missing(name), kept))
            else:
                values = _where(values, kept)
            if values.size:
                _widen(facts["attributes"][name], values.min(), values.max())
    return facts


def _where(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return values if mask.all() else values[mask]


def _widen(facts: dict[str, Any], low: Any, high: Any) -> None:
    if facts.get("min") is not None:
        low, high = np.minimum(low, facts["min"]), np.maximum(high, facts["max"])
    facts |= {"min": low.tolist(), "max": high.tolist()}


def _header(cloud: PointCloud) -> dict[str, Any]:
    """Return what every chunk says alike."""
    attributes: dict[str, dict[str, Any]] = {}
    for name, values in cloud.attributes.items():
        attributes[name] = {"dtype": "text" if values.dtype.kind in "UT" else values.dtype.name}
        if values.ndim == 2:
            attributes[name]["columns"] = values.shape[1]
        if name in cloud.no_data:
            attributes[name]["no_data"] = np.asarray(cloud.no_data[name]).tolist()
    facts = {
        "dtype": cloud.points.dtype.name,
        "normals": cloud.normals is not None,
        "colors": cloud.colors is not None,
        "attributes": attributes,
        "crs": cloud.crs,
        "crs_name": cloud.crs and crs.describe(cloud.crs),
        "units": _unit_names(cloud),
    }
    if header := cloud.metadata.get("las"):
        facts["las"] = {
            "version": str(header.version),
            "point_format": header.point_format.id,
            "scales": header.scales.tolist(),
            "offsets": (header.offsets + 0.0).tolist(),
            "records": [f"{record.user_id} {record.record_id}" for record in (*header.vlrs, *(header.evlrs or ()))],
        }
    if grid := cloud.metadata.get("grid"):
        facts["width"], facts["height"] = grid
    return facts


def _unit_names(cloud: PointCloud) -> list[str | None]:
    """Return the unit of x, y and z, each as far as it is stated."""
    system = crs.parse(cloud.crs)
    names = {axis.direction in ("up", "down"): axis.unit_name for axis in (system.axis_info if system else ())}
    plane = names.get(False, "degree" if cloud.metadata.get("degrees") else None)
    return [plane, plane, names.get(True)]
