"""`voxloom segment`."""

import functools
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from voxloom.cli import options
from voxloom.cli.batch import Pairs, is_batch, pair_up, run_batch, run_one
from voxloom.cli.clouds import check_lengths, check_output, is_cloud_name, load
from voxloom.cli.errors import naming
from voxloom.cli.output import print_fields, print_json, progress

if TYPE_CHECKING:
    import numpy as np

    from voxloom.cloud import PointCloud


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
    device: options.Device = "auto",
    format: options.Format = None,
    scheduler: options.Scheduler = None,
    columns: options.Columns = None,
    delimiter: options.Delimiter = None,
    decimal: options.Decimal = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Label every point of a scan with a trained model.

    The output is the scan with a label attribute. True labels, from --labels or the scan's own
    label or classification attribute, are scored by accuracy and IoU.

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
        check_output(plot, inputs, overwrite, cloud=False)
    if plot:
        from voxloom.cli.pictures import check_picture

        check_picture(plot)
    if scheduler is None:  # on a cluster, the workers have the files and the devices
        for path in filter(None, [model] if many else inputs):
            path.stat()

        from voxloom.segmentation import Model

        Model.load(model)
        device = options.choose_device(device)
    else:
        model, labels, plot = model.absolute(), labels and labels.absolute(), plot and plot.absolute()
    reading = {"columns": columns, "delimiter": delimiter, "decimal": decimal}
    job = functools.partial(
        _segment,
        model=model,
        labels=labels,
        plot=plot,
        attribute=attribute,
        views=views,
        device=device,
        reading=reading,
    )
    if many:
        run_batch(job, pairs, description="Labelling", scheduler=scheduler, overwrite=overwrite, as_json=as_json)
        return
    with progress(f"Labelling {scans[0].name}") as advance:
        facts = run_one(job if scheduler else functools.partial(job, advance=advance), *pairs[0], scheduler)
    if as_json:
        print_json({"input": scans[0], "output": output, **facts})
    else:
        _print(output, facts)


def _check_formats(pairs: Pairs, many: bool) -> None:
    from voxloom.io.files import FORMATS, suffix_of

    for _, output in pairs:
        if is_cloud_name(output) and not FORMATS[suffix := suffix_of(output)].any_attribute:
            cure = "Choose another with --format, such as ply" if many else "Write another, such as .ply"
            raise ValueError(f"{output}: the {suffix} format has no place for labels. {cure}.")


def _segment(
    source: Path,
    output: Path,
    *,
    model: Path,
    labels: Path | None,
    plot: Path | None,
    attribute: str,
    views: int,
    device: str,
    reading: Mapping[str, Any],
    advance: Callable[..., None] = lambda *_, **__: None,
) -> dict[str, Any]:
    from voxloom.io import write
    from voxloom.segmentation import Model, evaluate
    from voxloom.segmentation.labels import label_attribute

    start, device = time.perf_counter(), options.choose_device(device)
    cloud = load(source, **reading)
    check_lengths({source: cloud})
    network = Model.load(model)
    truth = _truth(cloud, labels, network.classes)
    with naming(source):
        predicted = network.predict(
            cloud, views=views, device=device, callback=lambda new, total: advance(new, total=total)
        )
    write(output, _with_labels(source, cloud, attribute, predicted))
    if plot:
        _draw(plot, cloud.points, predicted, truth)
    score = (
        {} if truth is None else {"truth": str(labels or label_attribute(cloud)), **asdict(evaluate(predicted, truth))}
    )
    return {"points": len(cloud), **score, "device": device, "seconds": time.perf_counter() - start}


def _truth(cloud: "PointCloud", labels: Path | None, classes: tuple[int, ...]) -> "np.ndarray | None":
    """Return the labels to score against, if there are any."""
    import numpy as np

    from voxloom.segmentation.labels import labels_of, read_labels

    if labels is None:
        with suppress(ValueError):
            own = labels_of("it", cloud)
            if np.isin(classes, own).any():  # not so in a LAS file whose points are all "unclassified"
                return own
    elif (given := read_labels(labels, len(cloud))).any():
        return given
    else:
        warnings.warn(f"{labels}: every label is 0, which means unlabelled, so nothing is scored.", stacklevel=1)
    return None


def _with_labels(source: Path, cloud: "PointCloud", name: str, codes: "np.ndarray") -> "PointCloud":
    """Add the labels. Values that had their name are kept under another."""
    attributes = dict(cloud.attributes)
    if (old := attributes.get(name)) is not None:
        spares = (f"original_{name}{number if number > 1 else ''}" for number in count(1))
        spare = next(spare for spare in spares if spare not in attributes)
        warnings.warn(f"{source}: it has an attribute {name!r} already, which is kept as {spare!r}.", stacklevel=1)
        attributes[spare] = old
        if old.dtype.kind in "iu" and (codes.astype(old.dtype) == codes).all():
            codes = codes.astype(old.dtype)
    return replace(cloud, attributes={**attributes, name: codes})


def _draw(path: Path, points: "np.ndarray", predicted: "np.ndarray", truth: "np.ndarray | None") -> None:
    from voxloom.cli.pictures import Panel, by_label, save_picture

    panels = [Panel("Predicted", by_label(points, predicted))]
    if truth is not None:
        panels.append(Panel("True", by_label(points, truth)))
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
