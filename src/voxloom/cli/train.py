"""`voxloom train`."""

import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from voxloom.cli import options
from voxloom.cli.clouds import check_output, expand, is_cloud_name, load
from voxloom.cli.output import print_fields, print_json, progress

if TYPE_CHECKING:
    from voxloom.cloud import PointCloud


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

    device = options.choose_device(device)
    losses: list[float] = []
    with progress("Training") as advance:

        def report(step: int, total: int, loss: float) -> None:
            losses.append(loss)
            advance(total=total, status=f"loss {loss:.2f}")

        clouds = _labelled(scans, labels, attribute, columns=columns, delimiter=delimiter, decimal=decimal)
        model = train(
            clouds, voxel_size=voxel_size, steps=steps, shape_only=shape_only, seed=seed, device=device, callback=report
        )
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


def _labelled(
    scans: list[Path], labels: list[Path] | None, attribute: str | None, **reading: Any
) -> Iterator["PointCloud"]:
    """Read the scans one at a time, with their labels in `label`."""
    from voxloom.cloud.names import find_confidence
    from voxloom.cloud.units import axis_scale
    from voxloom.segmentation.labels import label_attribute, labels_of, read_labels

    for number, path in enumerate(scans):
        cloud = load(path, **reading)
        axis_scale(cloud, path)  # refuses degrees
        name = None if labels else attribute or label_attribute(cloud)
        codes = read_labels(labels[number], len(cloud)) if labels else labels_of(f"{path}: it", cloud, name)
        if not codes.any():
            raise ValueError(f"{path}: every label is 0, which means unlabelled. Label some points, or leave it out.")
        if name and not attribute and find_confidence(cloud.attributes, name):
            warnings.warn(f"{path}: learning from {name!r}, which `voxloom segment` wrote.", stacklevel=1)
        # Labels that were kept in, say, the intensity must not be an input as well.
        others = {key: values for key, values in cloud.attributes.items() if key != name}
        no_data = {key: value for key, value in cloud.no_data.items() if key != "label"}
        yield replace(cloud, attributes={**others, "label": codes}, metadata={"no_data": no_data})
