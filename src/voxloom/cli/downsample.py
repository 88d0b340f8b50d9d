"""`voxloom downsample`."""

import math
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from voxloom.cli import options
from voxloom.cli.batch import Cluster, is_batch, pair_up, run_batch, run_one
from voxloom.cli.output import print_json, printable
from voxloom.processing.progress import Report


def _downsample(
    source: Path, output: Path, report: Report, *, voxel_size: float, keep_original: bool, **reading: Any
) -> dict[str, Any]:
    from voxloom.io.request import naming
    from voxloom.processing.chunks import in_lengths
    from voxloom.processing.streams import save, spill_folder, stream
    from voxloom.processing.thinning import thin

    chunks = in_lengths(stream(source, reading, report), source)
    with naming(source):
        thinned = thin(chunks, voxel_size, keep_original=keep_original, folder=spill_folder(output), report=report)
    points = save(output, thinned.chunks, report)
    return {"input_points": thinned.input_points, "withheld_points": thinned.withheld_points, "points": points}


def command(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="IN... OUT", help="Files or folders to read, then the file or folder to write."),
    ],
    voxel_size: Annotated[float, typer.Option(metavar="S", help="A voxel's edge, in the unit of x and y.")],
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="OUT", help="Another way to name the output.")
    ] = None,
    keep_original: Annotated[
        bool, typer.Option("--keep-original", help="Keep the record nearest to each voxel's centre, unchanged.")
    ] = False,
    format: options.Format = None,
    scheduler: options.Scheduler = None,
    wait: options.Wait = options.WAIT,
    columns: options.Columns = None,
    delimiter: options.Delimiter = None,
    decimal: options.Decimal = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Thin clouds to one point per voxel.

    Positions, normals, colours and intensities are averaged. Class codes never are: a voxel gets
    its commonest. Withheld points are left out. With several inputs, one bad file does not stop
    the rest, and running again skips what has been done with the same settings.

    \b
    Examples:
      voxloom downsample scan.laz thin.laz --voxel-size 0.1
      voxloom downsample tiles/*.laz thin/ --voxel-size 0.1 --keep-original
    """
    if output is None:
        *paths, output = paths
    if not paths:
        raise ValueError(f"{output} is the only path. Name the output after the input.")
    if not 0 < voxel_size < math.inf:
        raise ValueError(f"--voxel-size is {voxel_size}. Give a positive length.")
    inputs, cluster = list(map(Path, paths)), Cluster(scheduler, wait)
    reading = {"columns": columns, "delimiter": delimiter, "decimal": decimal}
    settings: dict[str, Any] = {"voxel_size": voxel_size, "keep_original": keep_original, **reading}
    job, many = partial(_downsample, **settings), is_batch(inputs, output, scheduler)
    pairs = pair_up(inputs, Path(output), many=many, format=format, overwrite=overwrite)
    if many:
        work = {"command": "downsample", **settings}
        run_batch(job, pairs, work, description="Downsampling", cluster=cluster, overwrite=overwrite, as_json=as_json)
        return
    facts = run_one(job, *pairs[0], description="Downsampling", cluster=cluster, overwrite=overwrite)
    if as_json:
        print_json({"input": inputs[0], "output": output, **facts})
    else:
        withheld = f", of which {facts['withheld_points']:,} were withheld" if facts["withheld_points"] else ""
        print(f"Wrote {facts['points']:,} points to {printable(output)}, from {facts['input_points']:,}{withheld}")
