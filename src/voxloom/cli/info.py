"""`voxloom info`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from voxloom.cli import options
from voxloom.cli.output import print_fields, print_json, progress


def _print_facts(facts: dict[str, Any]) -> None:
    def span(low: float, high: float, dtype: str) -> str:
        digits = 7 if dtype in ("float16", "float32") else 12
        return " to ".join(f"{value:.{digits}g}" if isinstance(value, float) else str(value) for value in (low, high))

    missing = facts["points"] - facts["finite_points"]
    remarks = [facts["dtype"], *([f"{missing:,} of them NaN or infinite"] if missing else [])]
    if facts["withheld_points"]:
        remarks.append(f"{facts['withheld_points']:,} of them withheld and left out below")
    if "width" in facts:
        remarks.append(f"organised as {facts['width']} x {facts['height']}")
    lines: dict[str, object] = {"points": f"{facts['points']:,} ({', '.join(remarks)})"}
    for axis, low, high, unit in zip("xyz", facts["min"] or (), facts["max"] or (), facts["units"]):
        lines[axis] = span(low, high, facts["dtype"]) + (f" ({unit})" if unit else "")
    lines |= {name: "yes" if facts[name] else "no" for name in ("normals", "colors")}
    width, attributes = max(map(len, facts["attributes"]), default=0), []
    for name, about in facts["attributes"].items():
        kind = about["dtype"] + (f" x {about['columns']}" if "columns" in about else "")
        values = span(about["min"], about["max"], about["dtype"]) if "min" in about else ""
        values += f" ({about['no_data']} means no data)" if "no_data" in about else ""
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
    from voxloom.processing.streams import stream
    from voxloom.processing.summary import summarize

    with progress(file.name) as bar:
        facts = summarize(stream(file, {"columns": columns, "delimiter": delimiter, "decimal": decimal}, bar.report))
    (print_json if as_json else _print_facts)(facts)
