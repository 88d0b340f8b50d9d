"""Casts rays at boxes and ellipsoids, to generate scans whose labels and poses are known."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Solid:
    """A box along the axes, or the ellipsoid or upright cylinder that fills it.

    Attributes:
        label: The class of the points on it.
        low: The box's least x, y and z.
        high: Its greatest.
        shape: "box", "ellipsoid" or "cylinder".
        depth: How far a ray gets into it on average, as into leaves or grass. Some rays then pass through.
    """

    label: int
    low: Sequence[float]
    high: Sequence[float]
    shape: str = "box"
    depth: float = 0


_CURVED_AXES = {"box": 0, "cylinder": 2, "ellipsoid": 3}


def cast(
    solids: Iterable[Solid], origin: np.ndarray, rays: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return how far each of the (N, 3) unit rays gets, and the label it meets: inf and 0 for none."""
    distances, labels = np.full(len(rays), np.inf), np.zeros(len(rays), np.uint8)
    for solid in solids:
        center, half = np.add(solid.high, solid.low) / 2 - origin, np.subtract(solid.high, solid.low) / 2
        clearance = center @ center - half @ half  # of the bounding sphere, which rules most rays out
        rows = np.flatnonzero(rays @ center >= (np.sqrt(clearance) if clearance > 0 else -np.inf))
        near, far = _cross(-center / half, rays[rows] / half, _CURVED_AXES[solid.shape])
        if solid.depth:
            near = near + random.exponential(solid.depth, len(rows))
        hit = (near > 0) & (near <= far) & (near < distances[rows])
        distances[rows[hit]], labels[rows[hit]] = near[hit], solid.label
    return distances, labels


def _cross(start: np.ndarray, rays: np.ndarray, curved: int) -> tuple[np.ndarray, np.ndarray]:
    """Where rays enter and leave a unit solid that is round in its first `curved` axes. A miss has no such span."""
    near, far = np.full(len(rays), -np.inf), np.full(len(rays), np.inf)
    with np.errstate(divide="ignore", invalid="ignore"):
        if curved:
            a, b = np.square(rays[:, :curved]).sum(1), rays[:, :curved] @ start[:curved]
            root = np.sqrt(b * b - a * (start[:curved] @ start[:curved] - 1))
            near, far = (-b - root) / a, (-b + root) / a
        for axis in range(curved, 3):
            one, other = ((side - start[axis]) / rays[:, axis] for side in (-1, 1))
            near, far = np.maximum(near, np.minimum(one, other)), np.minimum(far, np.maximum(one, other))
    return near, far
