"""A cloud made ready for the network: thinned, measured in voxels, and cut into tiles."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from voxloom.cloud import PointCloud, crs, units
from voxloom.segmentation.features import FINEST, PERIOD, describe
from voxloom.segmentation.inputs import WIDTHS
from voxloom.voxel import voxel_pool

_GOLDEN = (3 - math.sqrt(5)) / 2  # its multiples spread evenly, modulo 1


def as_cloud(caller: str, cloud: object) -> PointCloud:
    """Return a cloud, or bare points, as a cloud of NumPy arrays with at least single precision."""
    host = (cloud if isinstance(cloud, PointCloud) else PointCloud(cloud)).numpy()
    if host.crs is not None and units.in_degrees(host):
        raise ValueError(f"{caller}: the cloud is in degrees, which are no lengths. Reproject it, to UTM for example.")
    return host


def unit_of(cloud: PointCloud) -> float | None:
    """Return the cloud's unit of length in metres, if its coordinate system says."""
    system = crs.parse(cloud.crs)
    return system.axis_info[0].unit_conversion_factor if system is not None and system.axis_info else None


def converted(length: float, unit: float | None, cloud: PointCloud) -> float:
    """Express a length in a cloud's unit. Unless both units are known, they are taken to be the same."""
    own = unit and unit_of(cloud)
    return length * (unit / own) if unit and own else length


def middle_of(points: np.ndarray) -> np.ndarray:
    """Return a place amid the finite points, which stray ones do not move."""
    rows = np.flatnonzero(np.isfinite(points).all(1))
    return np.median(points[rows[:: len(rows) // 65536 + 1]].astype(np.float64), axis=0)


class Scan:
    """A cloud with a finite point, thinned on a grid that moves with it.

    Attributes:
        size: The edge of the network's voxels, in the cloud's unit.
        points: (M, 3): the mean of the points in each cell of a finer grid.
        inputs: The means of their other inputs, by name.
        labels: (M,): a label from each cell that has one, else 0.
    """

    def __init__(
        self, points: np.ndarray, size: float, inputs: Mapping[str, np.ndarray], labels: np.ndarray | None = None
    ) -> None:
        # Half a cell off, or a level floor through the middle would lie on the cells' borders.
        self.size, self._origin = size, middle_of(points) - size * FINEST / 2
        values = np.concatenate(list(inputs.values()), axis=1) if inputs else None
        pooled = voxel_pool(points, values, size * FINEST, origin=self._origin.tolist())
        ends = np.cumsum([WIDTHS[name] for name in inputs])
        self.points = pooled.points
        self.inputs = {name: pooled.features[:, end - WIDTHS[name] : end] for name, end in zip(inputs, ends)}
        self.labels = np.zeros(len(self.points), np.uint8 if labels is None else labels.dtype)
        if labels is not None:
            known = (labels != 0) & (pooled.inverse >= 0)
            self.labels[pooled.inverse[known]] = labels[known]

    def local(self, points: np.ndarray, rows: np.ndarray, device: torch.device, view: int = 0) -> torch.Tensor:
        """Return points as float32 voxels from a corner near the tile with these rows. All tiles' grids line up.

        Each view after the first turns the cloud about z and shifts it, so that it meets the grids in a new way.
        """
        cos, sin = math.cos(view * _GOLDEN * math.tau), math.sin(view * _GOLDEN * math.tau)
        turn = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]]) / self.size
        corner = np.round((self.points[rows[len(rows) // 2]] - self._origin) @ turn / PERIOD) * PERIOD
        moved = (points - self._origin) @ turn + (view * (2 + _GOLDEN) - corner)
        return torch.from_numpy(moved.astype(np.float32)).to(device)

    def features(self, rows: np.ndarray, points: torch.Tensor, inputs: Sequence[str]) -> torch.Tensor:
        """Describe some rows, given their local positions. An input that the scan lacks is all 0."""
        extras = [
            torch.from_numpy(self.inputs[name][rows]).to(points.device)
            if name in self.inputs
            else points.new_zeros(len(rows), WIDTHS[name])
            for name in inputs
        ]
        return torch.cat([*describe(points), *extras], 1)
