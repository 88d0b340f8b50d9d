"""The coordinate system in a LAS file's records."""

from typing import Any

from laspy.vlrs.known import GeoAsciiParamsVlr, GeoKeyDirectoryVlr, WktCoordinateSystemVlr

from voxloom.io import crs

# GeoTIFF keys. Their values from 1024 to 32766 are EPSG codes.
_MODEL, _GEOGRAPHIC, _PROJECTED, _LINEAR_UNIT, _VERTICAL = 1024, 2048, 3072, 3076, 4096
_GEOGRAPHIC_MODEL = 2
_OLD_VERTICAL_CODES = range(5001, 5200)  # GeoTIFF's own list of ellipsoids and datums, which are no systems


def _records(header: Any) -> list[Any]:
    return [*header.vlrs, *(header.evlrs or ())]


def read_crs(header: Any) -> str | None:
    """Return WKT, EPSG codes, or else what the file calls a system of its own."""
    found = {type(record): record for record in _records(header)}
    if WktCoordinateSystemVlr in found and (wkt := found[WktCoordinateSystemVlr].string.strip("\0 '\n")):
        return wkt
    if GeoKeyDirectoryVlr not in found:
        return None
    keys = {key.id: key.value_offset for key in found[GeoKeyDirectoryVlr].geo_keys if key.tiff_tag_location == 0}
    codes = {key: value for key, value in keys.items() if 1024 <= value < 32767}
    # A projected system of the file's own names its geographic base, but is not in degrees.
    geographic = keys.get(_MODEL) == _GEOGRAPHIC_MODEL or not keys.keys() & {_MODEL, _PROJECTED, _LINEAR_UNIT}
    code = codes.get(_GEOGRAPHIC if geographic else _PROJECTED)
    if code is not None:
        vertical = codes.get(_VERTICAL)
        return f"EPSG:{code}" if vertical is None or vertical in _OLD_VERTICAL_CODES else f"EPSG:{code}+{vertical}"
    name = "".join(found[GeoAsciiParamsVlr].strings).strip("| ") if GeoAsciiParamsVlr in found else ""
    return f"user-defined: {name}" if name else None


def set_crs(header: Any, text: str | None) -> None:
    """Replace the header's coordinate system. Formats before LAS 1.4 get GeoTIFF keys where a code allows."""
    for records in (header.vlrs, header.evlrs or []):
        records[:] = [record for record in records if record.user_id not in ("LASF_Projection", "liblas")]
    if text is None:
        return
    system = crs.require(text)
    if header.version.minor < 4 and not system.is_compound and system.to_epsg():
        header.add_crs(system)
        return
    header.version = max(header.version, type(header.version)(1, 4))
    header.vlrs.append(WktCoordinateSystemVlr(text if "[" in text else crs.as_wkt(system)))
    header.global_encoding.wkt = True
