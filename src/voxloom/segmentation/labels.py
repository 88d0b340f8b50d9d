"""Class codes: whole numbers, one per point, where 0 means unlabelled."""

import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from voxloom.cloud import PointCloud, on_host
from voxloom.cloud.names import confidence_of, find_attribute, find_confidence, meaning
from voxloom.io import npy, read_chunks
from voxloom.io.request import naming
from voxloom.processing.chunks import peek

MAX_CLASSES = 256
_NAMES = ("label", "classification")


def as_codes(subject: str, values: Any, count: int | None = None) -> np.ndarray:
    """Return labels of shape (N,) or (N, 1) as (N,) integers. NaN becomes 0. Errors begin with `subject`."""
    values = np.asarray(on_host(values))
    if values.dtype.kind not in "biuf" or not values.ndim or values.shape[1:] not in ((), (1,)):
        raise ValueError(f"{subject} are {values.dtype} of shape {values.shape}. Give one whole number for each point.")
    if count is not None and len(values) != count:
        raise ValueError(f"{subject} number {len(values):,}, but there are {count:,} points. Give one for each point.")
    values = values.reshape(-1)
    if values.dtype.kind != "b" and np.can_cast(values.dtype, np.int64):
        return values
    values = np.where(np.isnan(values), False, values)
    with np.errstate(invalid="ignore"):
        codes = values.astype(np.int64)
    if (wrong := codes != values).any():
        raise ValueError(f"{subject} include {values[wrong.argmax()]}. Class codes are whole numbers that fit int64.")
    return codes


def count_codes(codes: np.ndarray) -> dict[int, int]:
    found, counts = np.unique(codes, return_counts=True)
    return dict(zip(found.tolist(), counts.tolist()))


def label_attribute(cloud: PointCloud) -> str | None:
    """Return the name of the attribute that holds a cloud's labels, in any spelling such as `scalar_Label`."""
    spellings = {meaning(name): name for name in cloud.attributes}
    spellings |= {name: name for name in cloud.attributes}
    return next((spellings[name] for name in _NAMES if name in spellings), None)


def truth_attribute(cloud: PointCloud) -> str | None:
    """As `label_attribute`, but pass over predictions, to the labels that they have displaced if there are any."""
    displaced = [name for wanted in _NAMES for name in cloud.attributes if re.fullmatch(rf"original_{wanted}\d*", name)]
    names = [label_attribute(cloud), *displaced, find_attribute(cloud.attributes, "classification")]
    return next((name for name in names if name is not None and not find_confidence(cloud.attributes, name)), None)


def labels_of(subject: str, cloud: PointCloud, attribute: str | None = None) -> np.ndarray:
    """Return the labels that a cloud of NumPy arrays carries, by default in `label` or `classification`."""
    name = attribute or label_attribute(cloud)
    if name is None or name not in cloud.attributes:
        wanted = " or ".join(map(repr, [attribute] if attribute else _NAMES))
        raise ValueError(
            f"{subject} has no attribute {wanted} (it has {', '.join(list(cloud.attributes)[:20]) or 'none'}). "
            "Add one, or give a label file with --labels."
        )
    values = cloud.attributes[name]
    values = np.where(cloud.missing(name), False, values) if name in cloud.no_data else values
    return as_codes(f"{subject} has labels in {name!r} that", values)


def spare_name(cloud: PointCloud, name: str) -> str:
    """Return where `with_labels` keeps what has this name already."""
    spares = (f"original_{name}{number if number > 1 else ''}" for number in itertools.count(1))
    return next(spare for spare in spares if not {spare, confidence_of(spare)} & cloud.attributes.keys())


def with_labels(
    cloud: PointCloud, name: str, classes: Sequence[int], labels: np.ndarray, confidence: np.ndarray
) -> PointCloud:
    """Add predicted labels with their confidence. Values that had either name are kept under another."""
    spare = spare_name(cloud, name)
    moves = {name: spare, confidence_of(name): confidence_of(spare)}
    kept = {new: cloud.attributes[old] for old, new in moves.items() if old in cloud.attributes}
    if (
        spare in kept
        and kept[spare].dtype.kind in "iu"
        and (np.array(classes).astype(kept[spare].dtype) == classes).all()
    ):
        labels = labels.astype(kept[spare].dtype)
    no_data = {"no_data": {moves.get(old, old): value for old, value in cloud.no_data.items()}} if cloud.no_data else {}
    attributes = {**cloud.attributes, **kept, name: labels, confidence_of(name): confidence}
    return replace(cloud, attributes=attributes, metadata={**cloud.metadata, **no_data})


def read_labels(path: str | os.PathLike[str], count: int, *, true: bool = False) -> np.ndarray:
    """Read the labels of `count` points from a `.npy` array, a SemanticKITTI `.label` file or a labelled cloud.

    With `true`, a cloud's predicted labels do not serve.
    """
    path = Path(path)
    suffix, size = path.suffix.lower(), path.stat().st_size
    if suffix == ".label":
        if size != 4 * count:
            raise ValueError(f"{path}: it has {size:,} bytes, but {count:,} points need 4 each. Is it another scan's?")
        return np.fromfile(path, "<u2")[::2].copy()  # the other half of each word numbers the object
    if suffix == ".npy":
        with naming(path):
            array = npy.mapped(path)
        if not array.dtype.names:
            return np.array(as_codes(f"{path}: its labels", array, count))
    empty, chunks = peek(read_chunks(path))
    name = truth_attribute(empty) if true else None
    if true and name is None and (predicted := label_attribute(empty)):
        raise ValueError(
            f"{path}: its labels are a model's predictions, as {confidence_of(predicted)!r} shows, so no score "
            "against them is an accuracy. Give true labels. If these have been corrected, delete that attribute."
        )
    labels = np.concatenate([labels_of(f"{path}: it", chunk, name) for chunk in chunks])
    return as_codes(f"{path}: its labels", labels, count)
