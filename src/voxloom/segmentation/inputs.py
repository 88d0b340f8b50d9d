"""What a network may learn from besides shape: colour, intensity and the order of returns."""

from collections.abc import Sequence

import numpy as np

from voxloom.cloud import PointCloud
from voxloom.cloud.names import find_attribute

WIDTHS = {"color": 3, "intensity": 1, "returns": 1}
"""The columns that each input takes."""


def _attribute(cloud: PointCloud, *meanings: str) -> np.ndarray | None:
    name = find_attribute(cloud.attributes, *meanings)
    return None if name is None else cloud.attributes[name]


def _column(cloud: PointCloud, name: str) -> np.ndarray | None:
    """Return an input as (N, width) numbers around 0, or None if the cloud lacks it."""
    if name == "color":
        return None if cloud.colors is None else 4 * cloud.colors.astype(np.float32) - 2
    if name == "returns":
        number, count = _attribute(cloud, "returnnumber"), _attribute(cloud, "numberofreturns")
        return None if number is None or count is None else 2.5 * (number < count).astype(np.float32)[:, None] - 0.5
    values = _attribute(cloud, "intensity", "reflectance", "remission")
    if values is None:
        return None
    # Every scanner and format has its own scale, so each cloud is measured against itself.
    sample = values[:: len(values) // 65536 + 1]
    sample = sample[np.isfinite(sample)]
    low, middle, high = np.quantile(sample.astype(np.float64), [0.05, 0.5, 0.95]) if len(sample) else (0, 0, 0)
    return ((values - middle) * (3 / (high - low))).astype(np.float32)[:, None] if high > low else None


def gather_inputs(cloud: PointCloud, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Return those of the named inputs that the cloud has. One that is the same everywhere is only a placeholder."""
    found = {}
    for name in names:
        if (values := _column(cloud, name)) is not None:
            values = np.nan_to_num(values.clip(-4, 4, out=values), copy=False)
            if (values != values[:1]).any():
                found[name] = values
    return found
