"""`voxloom info`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from voxloom.cli import options
from voxloom.cli.clouds import load
from voxloom.cli.output import print_fields, print_json, progress

if TYPE_CHECKING:
    import numpy as np

    from voxloom.cloud import PointCloud


def _attribute_facts(values: "np.ndarray") -> dict[str, Any]:
    import numpy as np

    facts: dict[str, Any] = {"dtype": "text" if values.dtype.kind in "UT" else values.dtype.name}
    if values.ndim == 2:
        facts["columns"] = values.shape[1]
    if values.dtype.kind in "biuf" and (known := values[np.isfinite(values)]).size:
        facts |= {"min": known.min().item(), "max": known.max().item()}
    return facts


def _facts(cloud: "PointCloud") -> dict[str, Any]:
    import numpy as np

    from voxloom.cloud import crs

    finite = cloud.points[np.isfinite(cloud.points).all(1)]
    facts = {
        "points": len(cloud),
        "finite_points": len(finite),
        "dtype": finite.dtype.name,
        "min": [axis.min().item() for axis in finite.T],
        "max": [axis.max().item() for axis in finite.T],
        "normals": cloud.normals is not None,
        "colors": cloud.colors is not None,
        "attributes": {name: _attribute_facts(values) for name, values in cloud.attributes.items()},
        "crs": cloud.crs,
        "crs_name": cloud.crs and crs.describe(cloud.crs),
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


def _print_facts(facts: dict[str, Any]) -> None:
    def span(low: float, high: float, dtype: str) -> str:
        digits = 7 if dtype in ("float16", "float32") else 12
        return " to ".join(f"{value:.{digits}g}" if isinstance(value, float) else str(value) for value in (low, high))

    missing = facts["points"] - facts["finite_points"]
    remarks = [facts["dtype"], *([f"{missing:,} of them NaN or infinite"] if missing else [])]
    if "width" in facts:
        remarks.append(f"organised as {facts['width']} x {facts['height']}")
    lines: dict[str, object] = {"points": f"{facts['points']:,} ({', '.join(remarks)})"}
    lines |= {axis: span(low, high, facts["dtype"]) for axis, low, high in zip("xyz", facts["min"], facts["max"])}
    lines |= {name: "yes" if facts[name] else "no" for name in ("normals", "colors")}
    width, attributes = max(map(len, facts["attributes"]), default=0), []
    for name, about in facts["attributes"].items():
        kind = about["dtype"] + (f" x {about['columns']}" if "columns" in about else "")
        values = span(about["min"], about["max"], about["dtype"]) if "min" in about else ""
        attributes.append(f"{name:<{width}}  {kind:<7}  {values}")
    lines |= {"attributes": attributes or "none", "coordinate system": facts["crs_name"] or "none stated"}
    if las := facts.get("las"):
        lines["LAS"] = f"version {las['version']}, point format {las['point_format']}"
        lines |= {key: ", ".join(map(str, las[key])) or "none" for key in ("scales", "offsets", "records")}
    print_fields(lines)


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The point cloud.")],
    columns: options.Columns = None,
    delimiter: options.Delimiter = None,
    decimal: options.Decimal = None,
    as_json: options.Json = False,
) -> None:
    """Show a cloud's count, bounds, attributes and CRS.

    \b
    Example:
      voxloom info scan.laz
    """
    with progress(f"Reading {file.name}"):
        facts = _facts(load(file, columns=columns, delimiter=delimiter, decimal=decimal))
    (print_json if as_json else _print_facts)(facts)
