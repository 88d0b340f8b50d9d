"""What holds for a cloud that comes in chunks, which all have the same columns and metadata."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from voxloom.cloud import PointCloud, crs, units
from voxloom.processing.tables import Sample


def peek(chunks: Iterable[PointCloud]) -> tuple[PointCloud, Iterator[PointCloud]]:
    """Return a cloud like the chunks but without rows, and all the chunks."""
    rest = iter(chunks)
    first = next(rest)
    return first.select(slice(0)), chain(iter([first]), rest)  # unlike a list, its iterator lets go of the chunk


def finite(points: np.ndarray) -> np.ndarray:
    """Return which of the (N, 3) points are finite."""
    known = np.isfinite(points)
    return np.ones(len(points), bool) if known.all() else known.all(1)


def usable(cloud: PointCloud) -> np.ndarray:
    """Return which points count in a measurement: those that are finite and not withheld."""
    return finite(cloud.points) & ~cloud.withheld()


def in_lengths(chunks: Iterable[PointCloud], name: object) -> Iterator[PointCloud]:
    """Pass the chunks on, but refuse degrees: at once if they are stated, and at the end if only the points tell."""
    empty, chunks = peek(chunks)
    units.axis_scale(empty, name)
    sample = Sample(4096)
    for chunk in chunks:
        sample.add({"points": chunk.points})
        yield chunk
    units.axis_scale(PointCloud(sample.table["points"], crs=empty.crs), name)


def declared(chunks: Iterable[PointCloud], system: str, name: object) -> Iterator[PointCloud]:
    """Pass the chunks on as being in a coordinate system, unless they cannot be. No point moves."""
    geographic, cure = crs.require(system).is_geographic, "no point is moved. To reproject, use PDAL or QGIS."
    empty, chunks = peek(chunks)
    for chunk in chunks:
        if geographic and (reach := abs(chunk.points[usable(chunk), :2]).max(initial=0)) > 400:  # degrees or grads
            raise ValueError(
                f"{name}: its x or y reaches {reach:,.0f}, so it is not in {crs.describe(system)}. --crs names the "
                f"system that the points are in already: {cure}"
            )
        yield replace(chunk, crs=system)
    if empty.crs and not crs.same_system(system, empty.crs):
        stated = f"{name} says that it is in {crs.describe(empty.crs)}"
        warnings.warn(f"{stated}. --crs only replaces that name: {cure}", stacklevel=1)
