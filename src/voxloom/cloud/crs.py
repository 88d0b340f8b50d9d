"""What a cloud's coordinate system is called, what its units are, and whether two agree."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any


@lru_cache(maxsize=64)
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


def local(plane: tuple[str, float], height: tuple[str, float]) -> str:
    """Return WKT that states nothing but two units, each given by its name and its length in metres."""
    across, up = (f'UNIT["{name}",{metres!r}]' for name, metres in (plane, height))
    return (
        f'COMPD_CS["local, with heights in {height[0]}",'
        f'LOCAL_CS["local",LOCAL_DATUM["local",0],{across},AXIS["Easting",EAST],AXIS["Northing",NORTH]],'
        f'VERT_CS["height",VERT_DATUM["unknown",2005],{up},AXIS["Height",UP]]]'
    )


def describe(crs: str) -> str:
    """Return a coordinate system's name, code and unit."""
    system = parse(crs)
    if system is None:
        return crs[:120]
    code = system.to_authority()
    details = [*([":".join(code)] if code else []), *(axis.unit_name for axis in system.axis_info[:1])]
    return f"{system.name} ({', '.join(details)})"


@lru_cache(maxsize=64)
def same_system(first: str, second: str) -> bool:
    """Whether two coordinate systems agree. Their heights count only if both say what those are."""
    a, b = parse(first), parse(second)
    if a is None or b is None:
        return first == second
    heights = [length for text in (first, second) if (length := unit_lengths(text)[1])]
    if heights and max(heights) > 1.001 * min(heights):
        return False
    for one, other in zip(a.sub_crs_list or [a], b.sub_crs_list or [b]):
        one, other = (part.source_crs if part.is_bound else part for part in (one, other))
        code = one.to_authority()
        if not one.equals(other, ignore_axis_order=True) and (code is None or code != other.to_authority()):
            return False
    return True


def unit_lengths(crs: str | None) -> tuple[float | None, float | None]:
    """Return the metres in a unit of x and y, and in a unit of height. Each is None unless stated as a length."""
    if (system := parse(crs)) is None:
        return None, None
    lengths = {axis.direction in ("up", "down"): axis.unit_conversion_factor for axis in system.axis_info}
    return None if system.is_geographic else lengths.get(False), lengths.get(True)


def common(systems: Mapping[Any, str | None]) -> str | None:
    """Return the fullest statement of the one system that named clouds are in, or refuse if there are several."""
    known = {name: system for name, system in systems.items() if system is not None}
    if not known:
        return None
    first = max(known, key=lambda name: unit_lengths(known[name])[1] is not None)
    for name, system in known.items():
        if system != known[first] and not same_system(known[first], system):
            raise ValueError(
                f"{first} is in {describe(known[first])}, but {name} is in {describe(system)}. No rigid motion "
                "takes one coordinate system to another. Reproject one of them first, with PDAL or QGIS for example."
            )
    return known[first]
