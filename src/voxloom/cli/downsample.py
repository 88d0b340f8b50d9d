"""`voxloom downsample`."""

import math
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from voxloom.cli import options
from voxloom.cli.batch import is_batch, pair_up, run_batch, run_one
from voxloom.cli.clouds import check_lengths, load
from voxloom.cli.errors import naming
from voxloom.cli.output import print_json, printable, progress


def _downsample(
    source: Path, output: Path, *, voxel_size: float, keep_original: bool, **reading: Any
) -> dict[str, Any]:
    from voxloom.io import write
    from voxloom.processing.thinning import thin

    cloud = load(source, **reading)
    check_lengths({source: cloud})
    with naming(source):
        thinned = thin(cloud, voxel_size, keep_original)
    write(output, thinned)
    return {"input_points": len(cloud), "points": len(thinned)}


def command(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="IN... OUT", help="Files or folders to read, then the file or folder to write."),
    ],
    voxel_size: Annotated[float, typer.Option(metavar="S", help="A voxel's edge, in the file's units.")],
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="OUT", help="Another way to name the output.")
    ] = None,
    keep_original: Annotated[
        bool, typer.Option("--keep-original", help="Keep the record nearest to each voxel's centre, unchanged.")
    ] = False,
    format: options.Format = None,
    scheduler: options.Scheduler = None,
    columns: options.Columns = None,
    delimiter: options.Delimiter = None,
    decimal: options.Decimal = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Thin clouds to one point per voxel.

    Positions, normals, colours and intensities are averaged. Class codes never are: a voxel gets
    its commonest. With several inputs, one bad file does not stop the rest, and running again
    skips finished outputs.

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
    inputs = list(map(Path, paths))
    reading: dict[str, Any] = {"columns": columns, "delimiter": delimiter, "decimal": decimal}
    job = partial(_downsample, voxel_size=voxel_size, keep_original=keep_original, **reading)
    many = is_batch(inputs, output, scheduler)
    pairs = pair_up(inputs, Path(output), many=many, format=format, overwrite=overwrite)
    if many:
        run_batch(job, pairs, description="Downsampling", scheduler=scheduler, overwrite=overwrite, as_json=as_json)
        return
    with progress(f"Downsampling {inputs[0].name}"):
        facts = run_one(job, *pairs[0], scheduler)
    if as_json:
        print_json({"input": inputs[0], "output": output, **facts})
    else:
        print(f"Wrote {facts['points']:,} points to {printable(output)}, from {facts['input_points']:,}")
