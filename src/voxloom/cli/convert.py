"""`voxloom convert`."""

from pathlib import Path
from typing import Annotated

import typer

from voxloom.cli import options
from voxloom.cli.output import print_json, printable, progress
from voxloom.cli.paths import check_output, writing


def command(
    source: Annotated[Path, typer.Argument(metavar="IN", help="The file to read.")],
    output: Annotated[Path, typer.Argument(metavar="OUT", help="The file to write; its extension gives the format.")],
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="For PLY and PCD, binary or text; for PCD also compressed.")
    ] = None,
    crs: Annotated[
        str | None,
        typer.Option(metavar="CODE", help="Declare the coordinate system, such as EPSG:26910. No point is moved."),
    ] = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Keep full precision, even where other programs cannot read it.")
    ] = False,
    columns: options.Columns = None,
    delimiter: options.Delimiter = None,
    decimal: options.Decimal = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write a point cloud in another format.

    Whatever the new format cannot hold is named in a warning.

    \b
    Examples:
      voxloom convert scan.laz scan.ply
      voxloom convert survey.txt survey.las --columns id,y,x,z --crs EPSG:26910
    """
    from voxloom.processing.chunks import declared
    from voxloom.processing.streams import save, stream

    check_output(output, [source], overwrite)
    with progress(f"Converting {source.name}") as bar, writing([output], overwrite):
        chunks = stream(source, {"columns": columns, "delimiter": delimiter, "decimal": decimal}, bar.report)
        chunks = chunks if crs is None else declared(chunks, crs, source)
        points = save(output, chunks, bar.report, encoding=encoding, exact=exact)
    if as_json:
        print_json({"input": source, "output": output, "points": points})
    else:
        print(f"Wrote {points:,} points to {printable(output)}")
