"""`voxloom segment`."""

import time
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from voxloom.cli import options
from voxloom.cli.batch import Cluster, Pairs, is_batch, pair_up, run_batch, run_one
from voxloom.cli.output import print_fields, print_json
from voxloom.cli.paths import check_output, check_picture, is_cloud_name
from voxloom.cli.record import digest
from voxloom.processing.progress import Report

if TYPE_CHECKING:
    from voxloom.segmentation.files import Labelled

_DRAWN_POINTS = 400_000


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A file that voxloom train wrote.")],
    scans: Annotated[list[Path], typer.Argument(metavar="SCAN...", help="The files to label, or folders of them.")],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="OUT", help="The file to write; for several scans, a folder.")
    ],
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="True labels to score against: .npy or SemanticKITTI .label.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(metavar="PNG", help="Save a picture of the labels.")] = None,
    attribute: Annotated[
        str, typer.Option(metavar="NAME", help="The attribute to write, such as classification for LAS viewers.")
    ] = "label",
    views: Annotated[
        int, typer.Option(min=1, max=16, metavar="N", help="Turned copies to average; 1 is fastest, and less accurate.")
    ] = 4,
    scale: Annotated[
        float | None,
        typer.Option(metavar="F", help="The scans' unit in that of the training scans, if the files do not say."),
    ] = None,
    device: options.Device = "auto",
    format: options.Format = None,
    scheduler: options.Scheduler = None,
    wait: options.Wait = options.WAIT,
    columns: options.Columns = None,
    delimiter: options.Delimiter = None,
    decimal: options.Decimal = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Label every point of a scan with a trained model.

    The output is the scan with a label attribute and its confidence. True labels, from --labels or
    the scan's own label or classification attribute, are scored by accuracy and IoU.

    \b
    Examples:
      voxloom segment model.safetensors scan.ply -o labelled.ply --plot labelled.png
      voxloom segment model.safetensors tiles/*.laz -o labelled/ --attribute classification
    """
    many, inputs = is_batch(scans, output, scheduler), [model, *scans, labels]
    if many and (labels or plot):
        raise ValueError("--labels and --plot are for one scan and one output file. Leave them out for a folder.")
    if not attribute.strip():
        raise ValueError("--attribute is empty. Give a name, such as label or classification.")
    pairs = pair_up(scans, Path(output), many=many, format=format, overwrite=overwrite)
    _check_formats(pairs, many)
    if not many:
        check_output(Path(output), inputs, overwrite)
        check_picture(plot, inputs, overwrite)
    if scheduler is None:  # on a cluster, the workers have the files and the devices
        for path in filter(None, [model] if many else inputs):
            path.stat()

        from voxloom.segmentation import Model

        Model.load(model)
        device = options.choose_device(device)
    else:
        model, labels, plot = model.absolute(), labels and labels.absolute(), plot and plot.absolute()
    reading = {"columns": columns, "delimiter": delimiter, "decimal": decimal}
    settings: dict[str, Any] = {"attribute": attribute, "views": views, "scale": scale, "reading": reading}
    job = partial(_segment, model=model, labels=labels, plot=plot, device=device, **settings)
    cluster = Cluster(scheduler, wait)
    if many:
        work = {"command": "segment", "model": digest(model), **settings}
        run_batch(job, pairs, work, description="Labelling", cluster=cluster, overwrite=overwrite, as_json=as_json)
        return
    facts = run_one(job, *pairs[0], description="Labelling", cluster=cluster, overwrite=overwrite, also=plot)
    if as_json:
        print_json({"input": scans[0], "output": output, **facts})
    else:
        _print(output, facts)


def _check_formats(pairs: Pairs, many: bool) -> None:
    from voxloom.io.formats import FORMATS, suffix_of

    for _, output in pairs:
        if is_cloud_name(output) and not FORMATS[suffix := suffix_of(output)].any_attribute:
            cure = "Choose another with --format, such as ply" if many else "Write another, such as .ply"
            raise ValueError(f"{output}: the {suffix} format has no place for labels. {cure}.")


def _segment(
    source: Path,
    output: Path,
    report: Report,
    *,
    model: Path,
    labels: Path | None,
    plot: Path | None,
    device: str,
    attribute: str,
    views: int,
    scale: float | None,
    reading: Mapping[str, Any],
) -> dict[str, Any]:
    import torch

    from voxloom.processing.streams import spill_folder
    from voxloom.runtime.threads import get_num_threads
    from voxloom.segmentation.files import label_file
    from voxloom.segmentation.model import Model, labeller

    torch.set_num_threads(get_num_threads())
    start, device = time.perf_counter(), options.choose_device(device)
    work = labeller(Model.load(model), views, scale, device, spill_folder(output), report)
    drawn = _DRAWN_POINTS if plot else 0
    done = label_file(work, source, output, attribute=attribute, labels=labels, reading=reading, sample_size=drawn)
    if plot:
        _draw(plot, done)
    facts = {} if done.score is None else {"truth": done.truth, **asdict(done.score)}
    return {"points": done.points, **facts, "device": device, "seconds": time.perf_counter() - start}


def _draw(path: Path, done: "Labelled") -> None:
    from voxloom.cli.pictures import Panel, by_label, save_picture

    names = ("predicted",) if done.score is None else ("predicted", "true")
    panels = [Panel(name.capitalize(), by_label(done.sample["points"], done.sample[name])) for name in names]
    save_picture(path, panels, colors={"unlabelled": "0.85"})


def _print(output: str, facts: Mapping[str, Any]) -> None:
    fields: dict[str, object] = {"Wrote": f"{facts['points']:,} points to {output} in {facts['seconds']:.1f} s"}
    if "accuracy" in facts:
        counts = facts["counts"]
        fields["True labels"] = f"{sum(counts.values()):,}, from {facts['truth']}"
        fields["Accuracy"] = f"{facts['accuracy']:6.1%}"
        fields["Mean IoU"] = f"{facts['mean_iou']:6.1%}"
        fields |= {f"IoU of {code}": f"{iou:6.1%}  ({counts[code]:,} points)" for code, iou in facts["iou"].items()}
    print_fields(fields)
