"""What a network may learn from besides shape: colour, intensity and the order of returns."""

from collections.abc import Sequence

import numpy as np

from voxloom.cloud import PointCloud
from voxloom.cloud.names import find_attribute
from voxloom.processing.tables import Table

WIDTHS = {"color": 3, "intensity": 1, "returns": 1}
"""The columns that each input takes."""


def _attribute(cloud: PointCloud, *meanings: str) -> np.ndarray | None:
    """Return an attribute as (N, 1), with NaN for its `no_data`."""
    if (name := find_attribute(cloud.attributes, *meanings)) is None:
        return None
    values = cloud.attributes[name]
    return (np.where(cloud.missing(name), np.nan, values) if name in cloud.no_data else values)[:, None]


def _column(cloud: PointCloud, name: str) -> np.ndarray | None:
    if name == "color":
        return None if cloud.colors is None else 4 * cloud.colors.astype(np.float32) - 2
    if name == "returns":
        number, count = _attribute(cloud, "returnnumber"), _attribute(cloud, "numberofreturns")
        return None if number is None or count is None else 2.5 * (number < count).astype(np.float32) - 0.5
    return _attribute(cloud, "intensity", "reflectance", "remission")


def raw_inputs(cloud: PointCloud, names: Sequence[str]) -> Table:
    """Return those of the named inputs that the cloud has, each (N, width). Intensity is on the file's own scale."""
    return {name: values for name in names if (values := _column(cloud, name)) is not None}


class Scaling:
    """Brings raw inputs to numbers around 0, given an even sample of them.

    Every scanner and format has its own scale of intensity, so each cloud is measured against itself.

    Attributes:
        varied: The inputs that have shown two values. One that is the same everywhere is only a placeholder.
    """

    def __init__(self, sample: Table) -> None:
        values = sample.get("intensity", np.zeros(0))
        values = values[np.isfinite(values)].astype(np.float64)
        low, middle, high = np.quantile(values, [0.05, 0.5, 0.95]) if len(values) else np.zeros(3)
        self._middle: float = middle
        self._gain = 3 / (high - low) if high > low else 0
        self._first: Table = {}
        self.varied: set[str] = set()

    def __call__(self, raw: Table) -> Table:
        scaled = {}
        for name, values in raw.items():
            if name == "intensity":
                with np.errstate(invalid="ignore", over="ignore"):
                    values = ((values - self._middle) * self._gain).astype(np.float32)
            scaled[name] = values = np.nan_to_num(values.clip(-4, 4), copy=False)
            if (values != self._first.setdefault(name, values[:1].copy())).any():
                self.varied.add(name)
        return scaled


def gather_inputs(cloud: PointCloud, names: Sequence[str]) -> Table:
    """Return those of the named inputs that vary in a whole cloud, scaled."""
    raw = raw_inputs(cloud, names)
    scaling = Scaling({name: values[:: len(values) // 65536 + 1] for name, values in raw.items()})
    return {name: values for name, values in scaling(raw).items() if name in scaling.varied}
