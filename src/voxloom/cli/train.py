"""`voxloom train`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from voxloom.cli import options
from voxloom.cli.output import print_fields, print_json, progress
from voxloom.cli.paths import check_output, expand, is_cloud_name, writing


def command(
    scans: Annotated[
        list[Path], typer.Argument(metavar="SCAN...", help="Labelled scans with z up, or folders of them.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="MODEL", help="The safetensors file to write.")],
    labels: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A scan's labels, as .npy or SemanticKITTI .label. Repeat it for each scan."),
    ] = None,
    attribute: Annotated[
        str | None, typer.Option(metavar="NAME", help="The attribute with the labels, if not label or classification.")
    ] = None,
    voxel_size: Annotated[
        float | None, typer.Option(metavar="S", help="A voxel's edge; by default it suits the first scan's density.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(metavar="N", help="Training steps; by default more for more data.")
    ] = None,
    shape_only: Annotated[bool, typer.Option("--shape-only", help="Ignore colour, intensity and returns.")] = False,
    seed: Annotated[int, typer.Option(metavar="N", help="The same seed gives the same model on one machine.")] = 0,
    device: options.Device = "auto",
    columns: options.Columns = None,
    delimiter: options.Delimiter = None,
    decimal: options.Decimal = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Train a network to label points, for `voxloom segment`.

    Labels are whole numbers, and 0 means unlabelled. They come from each scan's label or
    classification attribute, or from --labels.

    \b
    Examples:
      voxloom train tile1.laz tile2.laz -o model.safetensors
      voxloom train 000000.bin --labels 000000.label -o model.safetensors
    """
    start, scans = time.perf_counter(), expand(scans)
    if labels and len(labels) != len(scans):
        raise ValueError(f"there are {len(scans)} scan(s) and {len(labels)} --labels. Give one for each, in order.")
    if labels and attribute:
        raise ValueError("--labels and --attribute both say where the labels are. Give one of them.")
    for path in (*scans, *(labels or ())):
        path.stat()
    if is_cloud_name(output):  # as when a pattern such as *.laz follows -o
        raise ValueError(f"{output}: this is a point cloud's name. Give the model another, such as model.safetensors.")
    check_output(output, [*scans, *(labels or ())], overwrite, cloud=False)

    from voxloom.segmentation import train
    from voxloom.segmentation.files import training_clouds

    device = options.choose_device(device)
    losses: list[float] = []
    with progress("Training") as advance:

        def report(step: int, total: int, loss: float) -> None:
            losses.append(loss)
            advance(total=total, status=f"loss {loss:.2f}")

        reading = {"columns": columns, "delimiter": delimiter, "decimal": decimal}
        clouds = training_clouds(scans, labels, attribute, reading)
        model = train(
            clouds, voxel_size=voxel_size, steps=steps, shape_only=shape_only, seed=seed, device=device, callback=report
        )
    with writing([output], overwrite):
        model.save(output)
    loss, seconds = sum(losses[-20:]) / len(losses[-20:]), time.perf_counter() - start
    if as_json:
        settings = {"classes": model.classes, "voxel_size": model.voxel_size, "inputs": model.inputs}
        print_json(
            {"output": output, **settings, "steps": len(losses), "loss": loss, "device": device, "seconds": seconds}
        )
    else:
        print_fields(
            {
                "Model": output,
                "Classes": ", ".join(map(str, model.classes)),
                "Voxel size": f"{model.voxel_size:g}",
                "Learnt from": ", ".join(("shape", *model.inputs)),
                "Training": f"{len(losses):,} steps in {seconds:.0f} s on {device}, to a loss of {loss:.3f}",
            }
        )
