"""The coordinate system in a LAS file's records."""

from typing import Any

from laspy.vlrs.known import GeoAsciiParamsVlr, GeoKeyDirectoryVlr, WktCoordinateSystemVlr

from voxloom.cloud import crs

# GeoTIFF keys. Their values from 1024 to 32766 are EPSG codes.
_MODEL, _GEOGRAPHIC, _PROJECTED, _LINEAR_UNIT, _VERTICAL, _VERTICAL_UNIT = 1024, 2048, 3072, 3076, 4096, 4099
_GEOGRAPHIC_MODEL = 2
_OLD_VERTICAL_CODES = range(5001, 5200)  # GeoTIFF's own list of ellipsoids and datums, which are no systems
_OWN_PLANE = 'LOCAL_CS["{0}",LOCAL_DATUM["{0}",0],UNIT["metre",1],AXIS["Easting",EAST],AXIS["Northing",NORTH]]'
_OWN_DEGREES = (
    'GEOGCS["{0}",DATUM["unknown",SPHEROID["WGS 84",6378137,298.257223563]],UNIT["degree",0.0174532925199433]]'
)
_OWN_HEIGHT = 'VERT_CS["height",VERT_DATUM["unknown",2005],UNIT["metre",1],AXIS["Height",UP]]'


def _records(header: Any) -> list[Any]:
    return [*header.vlrs, *(header.evlrs or ())]


def _in_unit(text: str, code: int | None) -> str:
    """Return a system with its axes in the unit of this EPSG code. It is unchanged if they are already."""
    import pyproj

    system = crs.parse(text)
    units = pyproj.get_units_map("EPSG", "linear").values()
    unit = next((unit for unit in units if unit.code == str(code)), None)
    if system is None or unit is None or system.is_geographic or system.is_compound:
        return text
    if abs(system.axis_info[0].unit_conversion_factor / unit.conv_factor - 1) < 1e-9:
        return text
    described = {key: value for key, value in system.to_json_dict().items() if key != "id"}
    described["name"] += f" in {unit.name}"
    for axis in described["coordinate_system"]["axis"]:
        axis["unit"] = {"type": "LinearUnit", "name": unit.name, "conversion_factor": unit.conv_factor}
    return crs.as_wkt(pyproj.CRS.from_json_dict(described))


def _with_heights(plane: str, codes: dict[int, int]) -> str:
    """Add what the keys say of heights. A unit alone matters only if it is not the plane's."""
    code, unit = codes.get(_VERTICAL), codes.get(_VERTICAL_UNIT)
    known = code is not None and code not in _OLD_VERTICAL_CODES and crs.parse(f"EPSG:{code}") is not None
    height = _in_unit(f"EPSG:{code}" if known else _OWN_HEIGHT, unit)
    if plane.startswith("EPSG:") and height.startswith("EPSG:") and crs.parse(f"{plane}+{code}") is not None:
        return f"{plane}+{code}"
    parts = [crs.parse(plane), crs.parse(height)]
    if None in parts or len(parts[0].axis_info) != 2 or not parts[1].is_vertical:
        return plane
    across, up = crs.unit_lengths(plane)[0], crs.unit_lengths(height)[1]
    if not known and not (unit and across and up and abs(up / across - 1) > 1e-9):
        return plane
    name = " + ".join(part.name for part in parts).replace('"', "'")
    return f'COMPD_CS["{name}",{",".join(map(crs.as_wkt, parts))}]'


def read_crs(header: Any) -> str | None:
    """Return EPSG codes where they say it all, else WKT, or else what the file calls a system of its own."""
    found = {type(record): record for record in _records(header)}
    wkt = found[WktCoordinateSystemVlr].string.strip("\0 '\n") if WktCoordinateSystemVlr in found else None
    if GeoKeyDirectoryVlr not in found or (wkt and header.global_encoding.wkt):
        return wkt or None
    keys = {key.id: key.value_offset for key in found[GeoKeyDirectoryVlr].geo_keys if key.tiff_tag_location == 0}
    codes = {key: value for key, value in keys.items() if 1024 <= value < 32767}
    if wkt:
        return _with_heights(wkt, codes)
    # A projected system of the file's own names its geographic base, but is not in degrees.
    geographic = keys.get(_MODEL) == _GEOGRAPHIC_MODEL or not keys.keys() & {_MODEL, _PROJECTED, _LINEAR_UNIT}
    if (code := codes.get(_GEOGRAPHIC if geographic else _PROJECTED)) is not None:
        return _with_heights(_in_unit(f"EPSG:{code}", codes.get(_LINEAR_UNIT)), codes)
    name = "".join(found[GeoAsciiParamsVlr].strings).strip("| ") if GeoAsciiParamsVlr in found else ""
    label = f"user-defined: {name}".replace('"', "'")
    if keys.get(_MODEL) == _GEOGRAPHIC_MODEL:
        return _OWN_DEGREES.format(label)
    if _LINEAR_UNIT in codes:
        return _with_heights(_in_unit(_OWN_PLANE.format(label), codes[_LINEAR_UNIT]), codes)
    return label if name else None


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
