"""Reads files of scans for training, and labels them in bounded memory."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from voxloom.cloud import PointCloud
from voxloom.cloud.names import find_confidence
from voxloom.cloud.units import axis_scale
from voxloom.io.request import naming
from voxloom.processing.chunks import in_lengths, peek, usable
from voxloom.processing.progress import unreported
from voxloom.processing.streams import save, stream
from voxloom.processing.tables import Sample, Table, take
from voxloom.segmentation.labelling import Labeller
from voxloom.segmentation.labels import label_attribute, labels_of, read_labels, spare_name, with_labels
from voxloom.segmentation.metrics import Score
from voxloom.segmentation.scoring import Scorer


def training_clouds(
    scans: Sequence[Path], labels: Sequence[Path] | None, attribute: str | None, reading: Mapping[str, Any]
) -> Iterator[PointCloud]:
    """Read the scans one at a time, with their labels in `label`: those of a file each, or of an attribute."""
    for number, path in enumerate(scans):
        cloud = PointCloud.concatenate(stream(path, reading, unreported))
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


class Labelled(NamedTuple):
    """What became of a file. `sample` has some of its "points", with their "predicted" and "true" labels."""

    points: int
    truth: str | None  # the file or the attribute that `score` is against
    score: Score | None
    sample: Table


def label_file(
    work: Labeller,
    source: Path,
    output: Path,
    *,
    attribute: str,
    labels: Path | None,
    reading: Mapping[str, Any],
    sample_size: int = 0,
) -> Labelled:
    """Read a scan once to label it, and again to write it with its labels in `attribute` and to score them."""
    report, classes = work.report, work.settings.classes
    count = sum(map(len, stream(source, reading, report, "counting"))) if labels else 0
    empty, chunks = peek(in_lengths(stream(source, reading, report), source))
    scorer, sample = Scorer(empty, labels, count), Sample(sample_size)
    with naming(source):
        predictions = work.label(chunks)
    if attribute in empty.attributes:
        spare = spare_name(empty, attribute)
        warnings.warn(f"{source}: it has an attribute {attribute!r} already, which is kept as {spare!r}.", stacklevel=1)

    def labelled() -> Iterator[PointCloud]:
        for chunk, prediction in zip(stream(source, reading, report, "adding labels"), predictions, strict=True):
            truth = scorer.add(chunk, prediction.labels)
            if sample_size:
                shown = {"points": chunk.points * axis_scale(empty), "predicted": prediction.labels, "true": truth}
                sample.add(take(shown, usable(chunk)))
            yield with_labels(chunk, attribute, classes, *prediction)

    points = save(output, labelled(), report)
    return Labelled(points, scorer.source, scorer.score(classes), sample.table)
