"""`voxloom merge`."""

import csv
import math
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from voxloom.cli import options, register
from voxloom.cli.output import as_json_text, print_json, printable, progress
from voxloom.cli.paths import check_output, check_picture, expand, identities, writing
from voxloom.runtime.atomic import atomic_path

if TYPE_CHECKING:
    from voxloom.processing.merging import Site


def command(
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="SCANS...", help="Files or folders. Each station of an E57 or PTX file is a scan."),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="SITE", help="Write one cloud, with its poses and links beside it."),
    ] = None,
    plot: Annotated[Path | None, typer.Option(metavar="PNG", help="Draw the scans before and after.")] = None,
    init: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A rough 4 x 4 pose for each scan, in text or .npy, or a .poses.json."),
    ] = None,
    search: register.Search = None,
    lock: Annotated[
        str, typer.Option(metavar="AXES", help="roll,pitch for levelled scans; yaw and z may be added.")
    ] = "",
    method: register.Method = "gicp",
    voxel_size: register.VoxelSize = "auto",
    max_distance: register.MaxDistance = "auto",
    max_points: register.MaxPoints = 500_000,
    columns: options.Columns = None,
    delimiter: options.Delimiter = None,
    decimal: options.Decimal = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Align many scans from any start, and join them in the first one's frame.

    The cloud keeps every attribute, and gains "scan", each point's scan. Beside SITE.laz go
    SITE.poses.json and SITE.links.csv. Scans that cannot be placed are left out and named, and
    the command then fails.

    \b
    Examples:
      voxloom merge scans/ -o site.laz --plot site.png
      voxloom merge stations.e57 -o site.laz --lock roll,pitch
    """
    from voxloom.processing import merging
    from voxloom.processing.streams import save

    check_output(output, [*inputs, init], overwrite)
    tables = [] if output is None else [output.with_suffix(ending) for ending in (merging.POSES, merging.LINKS)]
    for path in tables:
        check_output(path, [*inputs, init], overwrite, cloud=False)
    check_picture(plot, [*inputs, init], overwrite)
    device = options.choose_device(device)
    reading = {"columns": columns, "delimiter": delimiter, "decimal": decimal}
    stations = merging.find_stations(_scan_files(inputs, init), inputs, reading)
    if len(stations) < 2:
        raise ValueError(f"{inputs[0]}: merging takes two scans or more. Name the others too.")
    settings = register.settings(method, search, voxel_size, max_distance, lock)
    with progress("Merging") as bar, writing([output, *tables, plot], overwrite):
        site = merging.align(stations, init, max_points, device, bar.report, **settings)
        linked = len(site.placed) > 1
        if linked and output is not None:
            save(output, site.chunks(bar.report), bar.report)
            _write_tables(tables, site)
        if linked and plot is not None:
            _draw(plot, site)
    if as_json:
        print_json(site.poses() | {"links": site.links()})
    elif linked:
        _print_report(site, [output, *tables] if output else [])
    _raise_doubts(site)


def _scan_files(inputs: list[Path], init: Path | None) -> list[Path]:
    """Return each file once, where it first comes and as it was named. A folder may also hold the rough poses."""
    files = {path.resolve(): path for path in expand(inputs) if not identities([path]) & identities([init])}
    return list((files | {path.resolve(): path for path in inputs if not path.is_dir()}).values())


def _write_tables(paths: list[Path], site: "Site") -> None:
    from voxloom.io.text.dialect import disarmed

    def cell(value: str | float) -> str:
        if isinstance(value, str):
            return disarmed(printable(value))
        return f"{value:.6g}" if math.isfinite(value) else ""

    links = site.links()
    with atomic_path(paths[0]) as scratch:
        scratch.write_text(as_json_text(site.poses()) + "\n")
    with atomic_path(paths[1]) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([links[0], *(map(cell, link.values()) for link in links)])


def _draw(path: Path, site: "Site") -> None:
    from voxloom.cli.pictures import Panel, save_picture
    from voxloom.registration.rigid import moved_rows

    names = [f"{number}: {Path(scan.name).name}" for number, scan in enumerate(site.scans)]
    after = {names[number]: moved_rows(site.result.poses[number], site.views[number]) for number in site.placed}
    save_picture(path, [Panel("Before", dict(zip(names, site.views))), Panel("After", after)], together=False)


def _print_report(site: "Site", written: list[Any]) -> None:
    edges, scans = site.result.edges, site.poses()["scans"]
    used = [edge for edge in edges if edge.used]
    length = f"{{:.{register.decimals(min(edge.registration.normal_distance for edge in used))}f}}".format
    rows = [["Scan", "Points", "Links", "Shift", "Degrees", "Overlap", "Distance", "Residual", ""]]
    for scan in scans:
        own = [edge for edge in used if scan["scan"] in (edge.source, edge.target)]
        cells = ["not placed", "", "", "", ""]
        if own:
            cells = [length(math.hypot(*scan["shift"])), f"{scan['angle_degrees']:.3f}"]
            cells += [f"{max(edge.registration.overlap for edge in own):.0%}"]
            cells += map(length, map(max, zip(*((edge.registration.normal_distance, edge.residual) for edge in own))))
        rows.append([str(scan["scan"]), f"{scan['points']:,}", str(len(own)), *cells, printable(scan["name"])])
    widths = [max(map(len, column)) for column in zip(*rows)]
    for *cells, name in rows:
        print("  ".join([*map(str.rjust, cells, widths), name]).rstrip())
    unit = site.frame.unit or "the files' unit"
    print(f"Lengths are in {unit}. Each scan has its best link's overlap, and its worst distance and residual.")
    print(f"Placed {len(site.placed)} of {len(scans)} scans. Pairs tried: {len(edges)}; used as links: {len(used)}.")
    if written:
        print(f"Wrote {printable(', '.join(map(str, written)))}")


def _raise_doubts(site: "Site") -> None:
    scans, placed, links = site.scans, site.placed, site.links()
    for link in links:
        if link["outcome"] == "dropped":
            warnings.warn(
                f"{link['source']} fits onto {link['target']} in a way that the other links contradict, so that link "
                "was dropped. Parts of the site may look alike: check the result with --plot.",
                stacklevel=1,
            )
    cure = "Add scans that overlap more, or pass rough poses with --init."
    if len(placed) < 2:
        why = next((f" {link['source']} onto {link['target']}: {link['reason']}" for link in links), "")
        raise ValueError(f"no two of the {len(scans)} scans gave a pose to trust, so nothing was moved.{why} {cure}")
    if strays := [scan.name for number, scan in enumerate(scans) if number not in placed]:
        raise ValueError(f"{', '.join(strays)} could not be placed, and the site is without them. {cure}")
