"""The units that a table's header gives its coordinates, as in "Elevation (ft)" or in a row below the names."""

import re
from collections.abc import Sequence

from voxloom.cloud import crs
from voxloom.cloud.names import simplified

_DEGREES = ("deg", "degree", "degrees", "°")
_LENGTHS = {
    **dict.fromkeys(("m", "metre", "metres", "meter", "meters"), ("metre", 1.0)),
    **dict.fromkeys(("ft", "foot", "feet"), ("foot", 0.3048)),
    **dict.fromkeys(("usft", "ftus", "ussurveyfoot", "ussurveyfeet"), ("US survey foot", 1200 / 3937)),
    "mm": ("millimetre", 0.001),
    "cm": ("centimetre", 0.01),
    "km": ("kilometre", 1000.0),
}


def stated_unit(name: str, header: str, below: str) -> str:
    """Return the unit in brackets after a column's name in the header's line, or else the cell below the name."""
    bare = re.escape(re.split(r"\s*[(\[]", name)[0])
    found = re.search(rf"\b{bare}\s*[(\[]([^)\]]*)", header, re.IGNORECASE)
    unit = found[1] if found else below.strip("()[]")
    return simplified(unit) or unit


def are_degrees(units: Sequence[str]) -> bool:
    return units[0] in _DEGREES and units[1] in _DEGREES


def coordinate_system(units: Sequence[str]) -> str | None:
    """Return a local system if heights have another unit than x and y, which is how a cloud says so."""
    plane, height = _LENGTHS.get(units[0]), _LENGTHS.get(units[2])
    return crs.local(plane, height) if plane and height and abs(height[1] / plane[1] - 1) > 1e-3 else None
