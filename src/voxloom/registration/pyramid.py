"""A cloud's centre, radius and shape, and the levels that are made from it on demand."""

import math
from functools import cached_property

import numpy as np

from voxloom.frameworks import framework_of
from voxloom.registration.surface import NEIGHBORS, Surface, finite_rows, from_host, to_host, unit_rows
from voxloom.runtime.buffers import cast, namespace
from voxloom.runtime.dispatch import Buffer, Kernel

# survey_points(points (N, 3), *, stride) -> float64, flat
# Every stride-th row, and then some numbers, whose greatest is the largest size of a coordinate, or not finite.
_survey_points = Kernel("survey_points", "voxloom.registration.{}.sums")

BASE_RUNG = 4
"""This rung and the finer ones are pooled from the points, and each coarser one from the rung below it."""

_SAMPLES = 1024
_STRAY = 50  # in radii from the centre. A pair of points out there would have the leverage of thousands
_LARGEST = 1e18  # a squared distance must fit float32
_OBLIQUE = np.array([0.3183098861837907, 0.4142135623730951, 0.2718281828459045])


class Pyramid:
    """The finite points of a cloud, at every resolution asked for so far.

    Its voxel grids hang from its own centre, and its rungs, whose sizes halve, from its own radius. So the
    pyramid moves and scales with the cloud, and does not depend on the cloud that it is registered to.

    Attributes:
        center: (3,): the mean of the points, strays aside.
        radius: Their root mean square distance from it, or 1 if they all coincide.
        dimensions: 0 if they do, 1 if they lie on a line, 2 if in a plane, and otherwise 3.
        rounding: What float32 has rounded their coordinates to, or 0 in float64.
    """

    def __init__(
        self, points: Buffer, intensities: Buffer = None, normals: Buffer = None, *, neighbors: int = NEIGHBORS
    ) -> None:
        sample, extreme = _survey(points)
        if intensities is not None:  # a point without a colour is grey
            intensities = namespace(points).nan_to_num(intensities, nan=0.5, posinf=0.5, neginf=0.5)
        buffers = [points, intensities, normals]
        if not extreme < _LARGEST:
            buffers = _within(buffers, 0 * _OBLIQUE, _LARGEST)
            sample, extreme = _survey(buffers[0])
        self.center, self.radius = _center_and_radius(sample)
        if extreme + max(map(abs, self.center.tolist())) > _STRAY * self.radius:
            buffers = _within(buffers, self.center, _STRAY * self.radius)
        self.rounding = float(np.spacing(np.float32(abs(self.center).max()))) if points.itemsize == 4 else 0.0
        if self.rounding > 1e-4 * self.radius:  # so that the means of voxels, at least, are not rounded as well
            buffers = [None if buffer is None else cast(buffer, "float64") for buffer in buffers]
        self.points, self.intensities, self._normals = buffers
        self._sample, (self.dimensions, self._plane) = sample, _shape(sample, self.radius)
        self._origin = self.center + self.radius * _OBLIQUE  # so that no voxel face splits a plane through the centre
        self._neighbors = neighbors
        self._levels: dict[float | tuple[Surface, int] | None, Surface] = {}

    def __len__(self) -> int:
        return self.points.shape[0]

    @cached_property
    def resolution(self) -> float:
        """The least size of voxel that does not show the steps to which the coordinates are rounded."""
        return max(4 * self.rounding, 1.25 * _depth_step(self._sample))

    def at(self, voxel_size: float | None) -> Surface:
        """The means of the points in voxels of this size, or for None, the points."""
        if voxel_size not in self._levels:
            surface = Surface(self.points, self.intensities, neighbors=self._neighbors)
            if voxel_size is not None:
                surface = self._pooled(surface, voxel_size)
            else:
                self._give_wall_normals(surface)
                if self._normals is not None:
                    surface.known_normals = _usable_normals(self._normals, surface)
            self._levels[voxel_size] = surface
        return self._levels[voxel_size]

    def near(self, voxel_size: float) -> Surface:
        """The rung whose voxels are nearest to this size."""
        return self.rung(self._nearest_rung(voxel_size))

    def coarsened(self, level: Surface, voxel_size: float) -> Surface:
        """Much like `near`, without a pass over the points: pooled from a level, with the default `neighbors`."""
        rung = self._nearest_rung(voxel_size)
        if (level, rung) not in self._levels:
            self._levels[level, rung] = self._pooled(Surface(level.points), self.radius / 3 / 2**rung)
        return self._levels[level, rung]

    def rung(self, rung: int) -> Surface:
        """The level whose voxels are a third of the radius, halved so many times."""
        size = self.radius / 3 / 2**rung
        if rung >= BASE_RUNG:
            return self.at(size)
        if size not in self._levels:
            self._levels[size] = self._pooled(self.rung(rung + 1), size)
        return self._levels[size]

    def _nearest_rung(self, voxel_size: float) -> int:
        return round(math.log2(self.radius / 3 / voxel_size))

    def _pooled(self, surface: Surface, size: float) -> Surface:
        try:
            pooled = surface.pooled(size, self._origin)
        except ValueError as error:
            raise ValueError(
                f"register: a cloud of radius {self.radius:.3g} cannot be cut into voxels of size {size:.3g}. "
                "Give both clouds, and any voxel_size, in the same unit of length."
            ) from error
        self._give_wall_normals(pooled)
        return pooled

    def _give_wall_normals(self, surface: Surface) -> None:
        """Give the outlines of a 2-D scan the normals of the walls that they are cut from."""
        if self._plane is not None:
            points, spacing = surface.points, 8 * self.radius / len(surface)
            step = from_host(self._plane * spacing, points, same_type=True)
            walls = Surface(framework_of(points).concat([points, points + step, points - step], 0))
            surface.known_normals, surface.plane = walls.normals[: len(points)], self._plane


def _survey(points: Buffer) -> tuple[np.ndarray, float]:
    """An even sample of the points, and the largest size of a coordinate, which is finite only if all are."""
    if not len(points):
        return np.zeros((1, 3)), 0.0
    stride = len(points) // _SAMPLES | 1
    values, sampled = to_host(_survey_points(points, stride=stride)[0]), 3 * -(-len(points) // stride)
    return values[:sampled].reshape(-1, 3), values[sampled:].max()


def _center_and_radius(sample: np.ndarray) -> tuple[np.ndarray, float]:
    # Many scanners report each missed return as one and the same point, so repeats count once.
    x, y, z = columns = sample.T.copy()
    keys = x * _OBLIQUE[0] + y * _OBLIQUE[1] + z * _OBLIQUE[2]
    order = keys.argsort()
    keys = keys.take(order)
    columns = columns.take(order.compress(np.concatenate([[True], keys[1:] > keys[:-1]])), 1)
    middle = columns[:, columns.shape[1] // 2]
    offsets = columns - middle[:, None]
    squares = (offsets * offsets).sum(0)
    usual = squares <= 100 * np.sort(squares)[len(squares) * 9 // 10]
    count = np.count_nonzero(usual)
    mean = offsets.compress(usual, 1).sum(1) / count
    radius = math.sqrt(max(squares[usual].sum() / count - mean @ mean, 0))
    return middle + mean, radius if radius > 1 / _LARGEST else 1.0


def _shape(sample: np.ndarray, radius: float) -> tuple[int, np.ndarray | None]:
    """The number of dimensions, and if the points form thin lines in a plane, as a 2-D scan does, its normal."""
    offsets = (sample - sample[0]) / radius
    spreads, axes = np.linalg.eigh(offsets.T @ offsets / len(offsets))
    dimensions = int(np.count_nonzero(spreads > (1e-5, 1e-10, 1e-10)))
    if dimensions != 2:
        return dimensions, None
    places = offsets @ axes[:, 1:]
    places = places[np.unique(np.floor(places * 12), axis=0, return_index=True)[1]][:512]
    patches = places[np.square(places[:, None] - places).sum(2).argsort()[:, :7]]
    patches -= patches.mean(1, keepdims=True)
    across, along = np.linalg.eigvalsh(patches.swapaxes(-1, -2) @ patches).T
    return 2, axes[:, 0] if len(places) > 16 and np.median(across - 0.1 * along) < 0 else None


def _depth_step(sample: np.ndarray) -> float:
    """If one coordinate alone takes few values, as a depth camera's does, the step at a typical point; otherwise 0."""
    ordered = np.sort(sample.T)
    steps = np.diff(ordered)
    steps *= steps > 1e-5 * (ordered[:, -1:] - ordered[:, :1])
    counts = np.count_nonzero(steps, 1)
    axis, second, _ = counts.argsort()
    if not 5 < counts[axis] < counts[second] / 3:
        return 0.0
    ends = np.flatnonzero(steps[axis])
    return float(np.median(steps[axis, ends].repeat(np.diff(ends, prepend=-1))))


def _within(buffers: list[Buffer], center: np.ndarray, reach: float) -> list[Buffer]:
    """The rows whose points lie in a cube, which none with a NaN does."""
    x, y, z = (abs(buffers[0][:, axis] - position) < reach for axis, position in enumerate(center.tolist()))
    kept = x & y & z
    return buffers if kept.all() else [None if buffer is None else buffer[kept] for buffer in buffers]


def _usable_normals(normals: Buffer, surface: Surface) -> Buffer:
    """Given normals at unit length, with estimates in place of any that are zero or not finite."""
    normals = unit_rows(normals)
    usable = finite_rows(normals)
    return normals if usable.all() else namespace(normals).where(usable[:, None], normals, surface.normals)
