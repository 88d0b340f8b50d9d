"""What a cloud's coordinate system is called, and whether distances in it make sense."""

from typing import Any

import numpy as np

from voxloom.cloud import PointCloud


def parse(crs: str | None) -> Any:
    """Return a `pyproj.CRS`, or None if there is none or PROJ does not know it."""
    if crs is None:
        return None
    import pyproj

    try:
        system = pyproj.CRS(crs)
    except pyproj.exceptions.CRSError:
        return None
    return system.source_crs if system.is_bound else system


def require(crs: str) -> Any:
    """Return a `pyproj.CRS`, or refuse."""
    if (system := parse(crs)) is None:
        raise ValueError(f"the coordinate system {crs[:80]!r} is unknown. Give WKT, or a code such as 'EPSG:26910'.")
    return system


def as_wkt(system: Any) -> str:
    """Return the first version of WKT, which LAS asks for, unless only the second can express the system."""
    import pyproj

    try:
        return system.to_wkt("WKT1_GDAL")
    except pyproj.exceptions.CRSError:
        return system.to_wkt()


def describe(crs: str) -> str:
    """Return a coordinate system's name, code and unit."""
    system = parse(crs)
    if system is None:
        return crs[:120]
    code = system.to_authority()
    details = [*([":".join(code)] if code else []), *(axis.unit_name for axis in system.axis_info[:1])]
    return f"{system.name} ({', '.join(details)})"


def same_system(first: str, second: str) -> bool:
    """Whether two coordinate systems agree. Their heights count only if both say what those are."""
    a, b = parse(first), parse(second)
    if a is None or b is None:
        return first == second
    for one, other in zip(a.sub_crs_list or [a], b.sub_crs_list or [b]):
        one, other = (part.source_crs if part.is_bound else part for part in (one, other))
        code = one.to_authority()
        if not one.equals(other, ignore_axis_order=True) and (code is None or code != other.to_authority()):
            return False
    return True


def in_degrees(cloud: PointCloud) -> bool:
    """Whether x and y are longitude and latitude.

    Without a known coordinate system, they are taken to be if they lie in range and away from
    zero, and span less than a hundredth of what z spans: no scan has that shape in one unit.
    """
    if (system := parse(cloud.crs)) is not None:
        return bool(system.is_geographic)
    points = cloud.points[:: len(cloud) // 65536 + 1]
    points = points[np.isfinite(points).all(1)]
    if len(points) < 10:
        return False
    low, high = points.min(0), points.max(0)
    reach, span = np.maximum(-low, high)[:2], high - low
    in_range = reach.max() <= 180 and reach.min() <= 90 and reach.max() > 10 * span[:2].max()
    return bool(in_range and span[:2].min() > 0 and span[:2].max() < min(span[2] / 100, 1))
