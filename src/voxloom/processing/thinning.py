"""Reduces a cloud to one point per voxel, treating each attribute as what it is."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from voxloom.cloud import PointCloud, units
from voxloom.cloud.names import find_confidence, meaning
from voxloom.processing.chunks import peek, usable
from voxloom.processing.progress import Report, unreported
from voxloom.processing.tables import Table, length, take
from voxloom.processing.voxels import Rules, merge_by_voxel

# Only these are averaged. Type alone cannot tell: many files store class codes as floats.
_MEASURES = {
    "intensity",
    "reflectance",
    "reflectivity",
    "remission",
    "amplitude",
    "nir",
    "alpha",
    "curvature",
    "confidence",
}
# These describe one pulse, and make sense only together.
_PULSE = {
    *("returnnumber", "numberofreturns", "scandirectionflag", "edgeofflightline", "scanangle", "scananglerank"),
    *("scannerchannel", "pointsourceid", "gpstime", "time", "timestamp", "ring"),
    *("wavepacketindex", "wavepacketoffset", "wavepacketsize"),
    *("scan", "rowindex", "columnindex", "returnindex", "returncount"),
}
_VECTORS = ("points", "normals", "colors")


@dataclass(frozen=True)
class Thinned:
    """A thinned cloud, in chunks that can be read once, with the counts of the points that went in."""

    chunks: Iterator[PointCloud]
    input_points: int
    withheld_points: int


def _column(attribute: str) -> str:
    """Return an attribute's name in a table, where it must clash with no other column."""
    return f".{attribute}"


def _rules(cloud: PointCloud) -> Rules:
    rules = Rules(no_data={_column(name): value for name, value in cloud.no_data.items()})
    rules.measures += ["colors"] * (cloud.colors is not None)
    for name, values in cloud.attributes.items():
        if meaning(name) in _MEASURES and values.dtype.kind in "iuf":
            rules.measures.append(_column(name))
            if name not in cloud.metadata.get("guessed", ()):  # else whole numbers may as well be class codes
                continue
        if meaning(name) not in _PULSE and values.ndim == 1 and values.dtype.kind in "biufSUT":
            rules.categories.append(_column(name))
            if confidence := find_confidence(cloud.attributes, name):
                rules.confidences[_column(name)] = _column(confidence)
    rules.categories = [name for name in rules.categories if name not in rules.confidences.values()]
    return rules


def thin(
    chunks: Iterable[PointCloud],
    voxel_size: float,
    *,
    keep_original: bool = False,
    folder: Path | None = None,
    report: Report = unreported,
) -> Thinned:
    """Merge the points of each voxel, or keep the record nearest to its centre. Only `usable` points count.

    Args:
        chunks: The cloud. They have all been read when this returns.
        voxel_size: A voxel's edge, in the unit of x and y.
        keep_original: Keep records unchanged and in their order.
        folder: Where to spill what memory should not hold.
        report: Told of the progress that follows the reading.
    """
    empty, chunks = peek(chunks)
    vectors = [name for name in _VECTORS if getattr(empty, name) is not None]
    seen = withheld = 0

    def tables() -> Iterator[Table]:
        nonlocal seen, withheld
        for chunk in chunks:
            table = {name: getattr(chunk, name) for name in vectors}
            table |= {_column(name): values for name, values in chunk.attributes.items()}
            if keep_original:
                table["row"] = np.arange(seen, seen + len(chunk))
            seen, withheld = seen + len(chunk), withheld + int(np.count_nonzero(chunk.withheld()))
            yield take(table, usable(chunk))

    rules = Rules(keep_original=True) if keep_original else _rules(empty)
    merged = merge_by_voxel(tables(), voxel_size / units.axis_scale(empty), rules, folder, report)
    if not len(merged):
        raise ValueError("it holds no finite point that is not withheld, so nothing would be left.")

    def clouds() -> Iterator[PointCloud]:
        done = 0
        for table in merged:
            attributes = {name: table[_column(name)] for name in empty.attributes}
            points, normals, colors = map(table.get, _VECTORS)
            yield replace(empty, points=points, normals=normals, colors=colors, attributes=attributes)
            report("sorting", done := done + length(table), len(merged))

    return Thinned(clouds(), seen, withheld)
