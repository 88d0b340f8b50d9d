"""Files that are to be aligned: a sample of each stays in memory, and the rest is streamed."""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from voxloom.cloud import PointCloud, crs, units
from voxloom.processing.chunks import usable
from voxloom.registration import rigid

_GLIMPSE = 400_000  # points that a picture may show
_FAR = 1e4  # more than any correction within a coordinate system
_UNIT_NAMES = {1.0: "m", 0.3048: "ft", 0.3048006: "US ft", 0.001: "mm"}


@dataclass(frozen=True, eq=False)
class Sampled:
    """What is kept of a file, or of one station in it.

    Attributes:
        rows: How many points it has.
        sample: An even share of the points that count, with their normals and colours.
        head: Its first point, with every attribute.
    """

    name: str
    rows: int
    sample: PointCloud
    head: PointCloud


def sample_scan(name: str, chunks: Iterable[PointCloud], most: int) -> Sampled:
    """Read a scan through, and keep at most so many points. Withheld ones, and those not finite, do not count."""
    # Each row draws a number, and the lowest stay. So the sample does not depend on how the rows are chunked.
    random, rows, bar = np.random.default_rng(0), 0, 1.0
    parts: list[PointCloud] = []

    def thinned() -> PointCloud:
        nonlocal bar
        whole = PointCloud.concatenate(parts)
        if len(whole) > most:
            bar = np.partition(whole.attributes["draw"], most)[most]
        return whole.select(whole.attributes["draw"] < bar)

    for chunk in chunks:
        if not rows:
            head = chunk.select(slice(1))
        draws = random.random(len(chunk))
        bare = PointCloud(chunk.points, normals=chunk.normals, colors=chunk.colors, attributes={"draw": draws})
        parts.append(bare.select((draws < bar) & usable(chunk)))
        if sum(map(len, parts)) > 1.5 * most:
            parts = [thinned()]
        rows += len(chunk)
    return Sampled(name, rows, replace(thinned(), attributes={}), head)


class Frame:
    """The coordinate system that some scans share. Poses are rigid once heights have the unit of x and y."""

    def __init__(self, scans: Sequence[Sampled]) -> None:
        clouds: dict[object, PointCloud] = {
            scan.name: replace(scan.sample, crs=scan.head.crs, metadata=scan.head.metadata) for scan in scans
        }
        self.scale = units.common_scale(clouds)
        self.crs = crs.common({name: cloud.crs for name, cloud in clouds.items()})
        for name, cloud in clouds.items():
            if self.crs is not None and cloud.crs is None:
                system = crs.describe(self.crs)
                warnings.warn(f"{name} names no coordinate system, so it is taken to be in {system}.", stacklevel=1)
        metres = crs.unit_lengths(self.crs)[0]
        self.unit = None if metres is None else _UNIT_NAMES.get(round(metres, 7), f"x {metres:g} m")
        self._stretch = np.diag([*self.scale, 1])

    def measurable(self, scan: Sampled) -> PointCloud:
        """The sample, in one unit."""
        return replace(scan.sample, crs=self.crs) if self.scale[2] == 1 else scan.sample.transform(self._stretch)

    def to_files(self, poses: np.ndarray) -> np.ndarray:
        """Rigid poses, as the matrices that move the files' own coordinates."""
        return np.linalg.inv(self._stretch) @ poses @ self._stretch

    def from_files(self, poses: np.ndarray) -> np.ndarray:
        return self._stretch @ poses @ np.linalg.inv(self._stretch)

    def check_crs(self, scans: Iterable[Sampled], poses: Iterable[np.ndarray]) -> None:
        """Forget the coordinate system if these poses carry every scan that names it off into a local frame."""
        places = [(scan.sample.points[0], pose) for scan, pose in zip(scans, poses) if scan.head.crs is not None]
        if self.crs is not None and all(np.abs(rigid.moved(pose, at) - at).max() > _FAR for at, pose in places):
            warnings.warn(f"the output is in a local frame, and no longer in {crs.describe(self.crs)}.", stacklevel=1)
            self.crs = None

    def moved(self, cloud: PointCloud, pose: np.ndarray) -> PointCloud:
        """A chunk of a file, moved by a rigid pose."""
        return replace(cloud.transform(self.to_files(pose)), crs=self.crs)


def glimpse(cloud: PointCloud, pose: np.ndarray, among: int = 2) -> np.ndarray:
    """Enough of a cloud's points to draw it among so many, moved by a pose."""
    return rigid.moved_rows(pose, cloud.points[:: len(cloud) * among // _GLIMPSE + 1])


def on_device(cloud: PointCloud, device: str) -> PointCloud:
    if device == "cpu":
        return cloud
    import torch

    arrays = cloud.points, cloud.normals, cloud.colors
    points, normals, colors = (None if array is None else torch.tensor(array, device=device) for array in arrays)
    return replace(cloud, points=points, normals=normals, colors=colors)


def describe_motion(pose: np.ndarray, points: np.ndarray) -> dict[str, Any]:
    """The shift at the points' centroid, and the angle. Unlike a pose's translation, they ignore the origin."""
    centroid = np.zeros(3)
    if len(points):
        reach = np.abs(points - np.median(points[:: len(points) // 4096 + 1], 0)).max(1)
        centroid = points[reach <= 100 * np.quantile(reach, 0.9)].mean(0, np.float64)  # stray rows aside
    angle = math.degrees(rigid.angle_between(pose, np.eye(4)))
    return {"shift": rigid.moved(pose, centroid) - centroid, "angle_degrees": angle}
