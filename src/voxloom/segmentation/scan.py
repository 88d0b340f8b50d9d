"""A cloud made ready for the network: thinned, and measured in voxels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from voxloom.cloud import PointCloud, units
from voxloom.segmentation.features import FINEST, PERIOD, describe
from voxloom.segmentation.inputs import WIDTHS
from voxloom.voxel import voxel_pool

_GOLDEN = (3 - math.sqrt(5)) / 2  # its multiples spread evenly, modulo 1


def as_cloud(caller: str, cloud: object) -> PointCloud:
    """Return a cloud, or bare points, as a cloud of NumPy arrays. Degrees are refused."""
    host = (cloud if isinstance(cloud, PointCloud) else PointCloud(cloud)).numpy()
    units.axis_scale(host, f"{caller}: the cloud")
    return host


def converted(length: float, unit: float | None, cloud: PointCloud) -> float:
    """Express a length in the unit of a cloud's x and y. Unless both units are known, they are taken to be the same."""
    own = unit and units.metres_per_unit(cloud)
    return length * (unit / own) if unit and own else length


def middle_of(points: np.ndarray) -> np.ndarray:
    """Return a place amid the finite points, which stray ones do not move."""
    rows = np.flatnonzero(np.isfinite(points).all(1))
    return np.median(points[rows[:: len(rows) // 65536 + 1]].astype(np.float64), axis=0)


def origin_near(middle: np.ndarray, size: float) -> np.ndarray:
    """Return a corner for the grids: half a cell off, or a level floor through the middle would lie on borders."""
    return middle - size * FINEST / 2


@dataclass(frozen=True, eq=False)
class Scan:
    """A cloud or a tile of one, thinned on a grid that moves with it. All axes have the unit of x and y.

    Attributes:
        size: The edge of the network's voxels.
        origin: (3,): a corner of the grids.
        points: (M, 3): the mean of the points in each cell of a finer grid.
        inputs: The means of their other inputs, by name.
        labels: (M,) in training: a label from each cell that has one, else 0.
    """

    size: float
    origin: np.ndarray
    points: np.ndarray
    inputs: Mapping[str, np.ndarray]
    labels: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))

    @classmethod
    def labelled(cls, points: np.ndarray, size: float, inputs: Mapping[str, np.ndarray], labels: np.ndarray) -> "Scan":
        """Thin a whole cloud that has a finite point."""
        origin = origin_near(middle_of(points), size)
        values = np.concatenate(list(inputs.values()), axis=1) if inputs else None
        pooled = voxel_pool(points, values, size * FINEST, origin=origin.tolist())
        ends = np.cumsum([WIDTHS[name] for name in inputs])
        means = {name: pooled.features[:, end - WIDTHS[name] : end] for name, end in zip(inputs, ends)}
        kept, known = np.zeros(len(pooled.points), labels.dtype), (labels != 0) & (pooled.inverse >= 0)
        kept[pooled.inverse[known]] = labels[known]
        return cls(size, origin, pooled.points, means, kept)

    def local(self, points: np.ndarray, rows: np.ndarray, device: torch.device, view: int = 0) -> torch.Tensor:
        """Return points as float32 voxels from a corner near the tile with these rows. All tiles' grids line up.

        Each view after the first turns the cloud about z and shifts it, so that it meets the grids in a new way.
        """
        cos, sin = math.cos(view * _GOLDEN * math.tau), math.sin(view * _GOLDEN * math.tau)
        turn = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]]) / self.size
        corner = np.round((self.points[rows[len(rows) // 2]] - self.origin) @ turn / PERIOD) * PERIOD
        moved = (points - self.origin) @ turn + (view * (2 + _GOLDEN) - corner)
        return torch.from_numpy(moved.astype(np.float32)).to(device)

    def features(self, rows: np.ndarray, points: torch.Tensor, inputs: Sequence[str]) -> Iterator[torch.Tensor]:
        """Describe some rows, given their local positions, a few columns at a time. A missing input is all 0."""
        yield from describe(points)
        for name in inputs:
            if name in self.inputs:
                yield torch.from_numpy(self.inputs[name][rows]).to(points.device)
            else:
                yield points.new_zeros(len(rows), WIDTHS[name])
