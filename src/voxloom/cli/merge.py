"""`voxloom merge`."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from voxloom.cli import options, register
from voxloom.cli.clouds import check_output, expand, identities, save
from voxloom.cli.output import Bar, as_json_text, note, print_json, printable, progress

if TYPE_CHECKING:
    from voxloom.cli.scans import Sampled
    from voxloom.cloud import PointCloud
    from voxloom.io import Scan
    from voxloom.registration import Edge, MultiwayRegistration

_LINK_FIELDS = ("source", "target", "outcome", "overlap", "normal_distance", "residual", "reason")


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
    import numpy as np

    from voxloom.cli.scans import Frame, glimpse, on_device, read_poses, sample_scan
    from voxloom.registration import PreparedCloud, register_many, rigid

    tables = [] if output is None else [output.with_suffix(suffix) for suffix in (".poses.json", ".links.csv")]
    # A folder of scans may also hold their rough poses, and what an earlier run wrote.
    others = identities([*tables, init, output if tables and tables[0].exists() else None])
    paths = [path for path in expand(inputs) if path in inputs or not identities([path]) & others]
    check_output(output, [*paths, init], overwrite)
    for path in (*tables, plot):
        check_output(path, [*paths, init], overwrite, cloud=False)
    if plot is not None:
        from voxloom.cli.pictures import check_picture

        check_picture(plot)
    device = options.choose_device(device)
    stations = _stations(paths, inputs, columns=columns, delimiter=delimiter, decimal=decimal)
    starts = np.array([station.pose for _, station in stations]) if init is None else read_poses(init)
    if len(starts) != len(stations):
        raise ValueError(f"{init}: it has {len(starts)} poses for {len(stations)} scans. Give one for each, in order.")

    with progress("Reading", sum(station.count for _, station in stations)) as bar:
        scans = [sample_scan(name, _chunks(station, bar), max_points) for name, station in stations]
    frame, clouds, views = Frame(scans), [], []
    starts = frame.from_files(starts)
    for number, scan in enumerate(scans):
        cloud = frame.measurable(scan)
        scans[number] = replace(scan, sample=scan.sample.select(slice(1)))  # one copy is enough
        if init is not None and len(cloud):
            starts[number] = rigid.as_pose(str(init), f"the pose of {scan.name}", starts[number], cloud.points[0])
        clouds.append(PreparedCloud(on_device(cloud.transform(starts[number]), device)))
        views.append(glimpse(cloud, starts[number], len(scans)))
    with progress("Linking") as bar:
        site = register_many(
            clouds,
            init=None if init is None else np.tile(np.eye(4), (len(scans), 1, 1)),
            callback=lambda tried, planned: bar(total=planned, status=f"pair {tried} of {planned}"),
            **register.settings(method, search, voxel_size, max_distance, lock),
        )
    poses, placed = site.poses @ starts, np.flatnonzero(site.placed).tolist()
    attribute = "scan"
    while any(attribute in scan.head.attributes for scan in scans):
        attribute = f"merged_{attribute}"
    report = {
        "unit": frame.unit,
        "attribute": attribute,
        "scans": [
            {"scan": number, "name": scan.name, "points": scan.rows, "placed": number in placed, "pose": matrix}
            | register.describe_motion(site.poses[number], views[number])
            for number, (scan, matrix) in enumerate(zip(scans, frame.to_files(poses)))
        ],
    }
    links = [_link(edge, scans) for edge in site.edges]

    if len(placed) > 1 and output is not None:
        frame.check_crs([scans[number] for number in placed], poses[placed])
        with progress(f"Writing {output.name}", sum(scans[number].rows for number in placed)) as bar:
            chunks = (
                frame.moved(chunk, poses[number]).with_attribute(attribute, np.full(len(chunk), number, np.uint16))
                for number in placed
                for chunk in _chunks(stations[number][1], bar)
            )
            save(output, chunks, bar.report)
        _write_tables(tables, report, links)
    if len(placed) > 1 and plot is not None:
        _draw(plot, scans, views, site)
    if as_json:
        print_json(report | {"links": links})
    elif len(placed) > 1:
        _print_report(report, site.edges, [output, *tables] if output else [])
    _raise_doubts(scans, placed, links)


def _stations(paths: list[Path], named: list[Path], **reading: Any) -> list[tuple[str, "Scan"]]:
    """Every scan in the files, with a name. A folder's file that is as short as a table of their poses is none."""
    from voxloom.io import read_scans

    stations = []
    for path in paths:
        found = read_scans(path, **reading)
        if path not in named and (rows := sum(each.count for each in found)) <= 4 * len(paths):
            note(f"warning: {path} has only {rows} rows, so it is not taken for a scan. To include it, name it.")
        else:
            stations += [(f"{path} ({each.name})" if len(found) > 1 else str(path), each) for each in found]
    if len(stations) < 2:
        raise ValueError(f"{named[0]}: merging takes two scans or more. Name the others too.")
    return stations


def _link(edge: "Edge", scans: Sequence["Sampled"]) -> dict[str, Any]:
    fit = edge.registration
    outcome, reason = str(fit.status), fit.reason
    if edge.used:
        outcome = "used"
    elif not math.isnan(edge.residual):
        outcome, reason = "dropped", "The other links contradict it."
    elif fit.status in ("converged", "max_iterations"):
        outcome, reason = "unplaced", "Nothing links these two with the scans that were placed."
    names = scans[edge.source].name, scans[edge.target].name
    return dict(zip(_LINK_FIELDS, (*names, outcome, fit.overlap, fit.normal_distance, edge.residual, reason)))


def _chunks(station: "Scan", bar: Bar) -> Iterator["PointCloud"]:
    for chunk in station.chunks():
        yield chunk
        bar(len(chunk))


def _write_tables(paths: list[Path], report: dict[str, Any], links: list[dict[str, Any]]) -> None:
    import csv

    from voxloom.runtime.atomic import atomic_path

    def cell(value: str | float) -> str:
        if isinstance(value, str):  # a spreadsheet would run a name that looks like a formula
            return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)
        return f"{value:.6g}" if math.isfinite(value) else ""

    with atomic_path(paths[0]) as scratch:
        scratch.write_text(as_json_text(report) + "\n")
    with atomic_path(paths[1]) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([_LINK_FIELDS, *(map(cell, link.values()) for link in links)])


def _draw(path: Path, scans: Sequence["Sampled"], views: list[Any], site: "MultiwayRegistration") -> None:
    from voxloom.cli.pictures import Panel, save_picture
    from voxloom.registration.rigid import moved_rows

    before = {f"{number}: {Path(scan.name).name}": view for number, (scan, view) in enumerate(zip(scans, views))}
    after = {name: moved_rows(pose, before[name]) for name, pose, kept in zip(before, site.poses, site.placed) if kept}
    save_picture(path, [Panel("Before", before), Panel("After", after)], together=False)


def _print_report(report: dict[str, Any], edges: Sequence["Edge"], written: list[Any]) -> None:
    used, scans = [edge for edge in edges if edge.used], report["scans"]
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
    unit = report["unit"] or "the files' unit"
    print(f"Lengths are in {unit}. Each scan has its best link's overlap, and its worst distance and residual.")
    count = sum(scan["placed"] for scan in scans)
    print(f"Placed {count} of {len(scans)} scans. Pairs tried: {len(edges)}; used as links: {len(used)}.")
    if written:
        print(f"Wrote {printable(', '.join(map(str, written)))}")


def _raise_doubts(scans: Sequence["Sampled"], placed: list[int], links: list[dict[str, Any]]) -> None:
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
