"""Class codes: whole numbers, one per point, where 0 means unlabelled."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from voxloom.cloud import PointCloud, on_host
from voxloom.cloud.names import meaning
from voxloom.io import npy, read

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


def label_attribute(cloud: PointCloud) -> str | None:
    """Return the name of the attribute that holds a cloud's labels, in any spelling such as `scalar_Label`."""
    spellings = {meaning(name): name for name in cloud.attributes}
    spellings |= {name: name for name in cloud.attributes}
    return next((spellings[name] for name in _NAMES if name in spellings), None)


def labels_of(subject: str, cloud: PointCloud, attribute: str | None = None) -> np.ndarray:
    """Return the labels that a cloud of NumPy arrays carries, by default in `label` or `classification`."""
    name = attribute or label_attribute(cloud)
    if name is None or name not in cloud.attributes:
        wanted = " or ".join(map(repr, [attribute] if attribute else _NAMES))
        raise ValueError(
            f"{subject} has no attribute {wanted} (it has {', '.join(list(cloud.attributes)[:20]) or 'none'}). "
            "Add one, or give a label file with --labels."
        )
    return as_codes(f"{subject} has labels in {name!r} that", cloud.attributes[name])


def read_labels(path: str | os.PathLike[str], count: int) -> np.ndarray:
    """Read the labels of `count` points from a `.npy` array, a SemanticKITTI `.label` file or a labelled cloud."""
    path = Path(path)
    suffix, size = path.suffix.lower(), path.stat().st_size
    if suffix == ".label":
        if size != 4 * count:
            raise ValueError(f"{path}: it has {size:,} bytes, but {count:,} points need 4 each. Is it another scan's?")
        return np.fromfile(path, "<u2")[::2].copy()  # the other half of each word numbers the object
    if suffix == ".npy":
        try:
            array = npy.mapped(path)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        if not array.dtype.names:
            return np.array(as_codes(f"{path}: its labels", array, count))
    return as_codes(f"{path}: its labels", labels_of(f"{path}: it", read(path)), count)
