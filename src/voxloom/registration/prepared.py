"""Reads the clouds that registration is given, and keeps their pyramids between calls."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from voxloom.cloud import PointCloud, units
from voxloom.frameworks import common_framework, framework_of
from voxloom.frameworks.base import FLOAT_TYPES, compute_dtype
from voxloom.frameworks.checks import check_array
from voxloom.registration import rigid
from voxloom.registration.pyramid import BASE_RUNG, Pyramid
from voxloom.registration.surface import NEIGHBORS, from_host, side_by_side
from voxloom.runtime.buffers import namespace
from voxloom.runtime.dispatch import Buffer

_BUFFERS = ("points", "intensities", "normals")


def read_cloud(caller: str, name: str, cloud: Any) -> tuple[Buffer, Buffer, Buffer]:
    """Return the points, intensities and normals of a cloud or an array, as buffers of one type or None."""
    points, colors, normals = cloud, None, None
    if isinstance(cloud, PointCloud):
        points, colors, normals = cloud.points, cloud.colors, cloud.normals
    framework = common_framework(caller, **{name: points})
    check_array(caller, name, framework, points, ("N", 3), FLOAT_TYPES)
    dtype = compute_dtype(framework.dtype(points))
    points, colors, normals = (
        None if array is None else framework.to_buffer(framework.astype(array, dtype))
        for array in (points, colors, normals)
    )
    return points, None if colors is None else (colors[:, 0] + colors[:, 1] + colors[:, 2]) / 3, normals


def check_one_device(caller: str, **buffers: Buffer) -> None:
    """Require buffers on one device. On the CPU they may have come from different frameworks."""
    (first, here), *others = [(name, str(framework_of(b).device(b))) for name, b in buffers.items()]
    for name, there in others:
        if there != here:
            raise ValueError(f"{caller}: {first} is on {here}, but {name} is on {there}. Move them to one device.")


def check_colors(caller: str, **intensities: Buffer) -> None:
    for name, values in intensities.items():
        if values is None:
            raise ValueError(
                f"{caller}: method is 'colored', but {name} has no colours. "
                "Pass a PointCloud with colors, or choose another method."
            )


@dataclass(frozen=True)
class Cloud:
    """A cloud's buffers in one unit of length, and a pyramid for each number of neighbours asked for so far.

    Attributes:
        metres: The length of that unit, which is the one of x and y, if the coordinate system states it.
        z_scale: What the stored heights were multiplied by to get there.
    """

    points: Buffer
    intensities: Buffer
    normals: Buffer
    metres: float | None = None
    z_scale: float = 1.0
    pyramids: dict[int, Pyramid] = field(default_factory=dict)

    @classmethod
    def read(cls, caller: str, name: str, cloud: Any) -> "Cloud":
        """Take a cloud at its word: withheld points are gone, heights may be in feet, and degrees are no lengths."""
        if isinstance(cloud, Cloud | PreparedCloud):
            return cloud if isinstance(cloud, Cloud) else cloud._cloud
        points, intensities, normals = read_cloud(caller, name, cloud)
        if not isinstance(cloud, PointCloud):
            return cls(points, intensities, normals)
        if (withheld := cloud.withheld()).any():
            points = namespace(points).where(from_host(withheld[:, None], points), math.nan, points)
        z_scale = float(units.axis_scale(cloud, f"{caller}: {name}")[2])
        return cls(points, intensities, normals, units.metres_per_unit(cloud)).scaled(z_scale)

    def scaled(self, z_scale: float) -> "Cloud":
        if z_scale == 1:
            return self
        points = self.points * from_host(np.array([1, 1, z_scale]), self.points, same_type=True)
        return replace(self, points=points, z_scale=z_scale, pyramids={})

    def pyramid(self, neighbors: int = NEIGHBORS) -> Pyramid:
        if neighbors not in self.pyramids:
            self.pyramids[neighbors] = Pyramid(self.points, self.intensities, self.normals, neighbors=neighbors)
        return self.pyramids[neighbors]


def read_clouds(caller: str, **given: Any) -> list[Cloud]:
    """Read clouds that are to be compared. One that states no units has those of the others."""
    clouds = {name: Cloud.read(caller, name, cloud) for name, cloud in given.items()}
    check_one_device(caller, **{name: cloud.points for name, cloud in clouds.items()})
    stated = {name: cloud.metres for name, cloud in clouds.items() if cloud.metres}
    if not stated:
        return list(clouds.values())
    first, *others = stated
    for name in others:
        if not math.isclose(stated[name], stated[first], rel_tol=1e-4):
            raise ValueError(
                f"{caller}: the unit of {first} is {stated[first]:.4g} m, but that of {name} is {stated[name]:.4g} m. "
                "No rigid motion takes one to the other. Reproject one of them first."
            )
    return [cloud if cloud.metres else cloud.scaled(clouds[first].z_scale) for cloud in clouds.values()]


def stored_pose(pose: np.ndarray, source: Cloud, target: Cloud) -> np.ndarray:
    """A rigid pose as the matrix that acts on the coordinates as they are stored."""
    return pose * (1, 1, source.z_scale, 1) / np.array([[1], [1], [target.z_scale], [1]])


def rigid_pose(caller: str, name: str, value: Any, source: Cloud, target: Cloud, anchor: np.ndarray) -> np.ndarray:
    """Read a pose that `stored_pose` gave, or a rigid one whose translation is in the target's stored units."""
    if value is None or source.z_scale == target.z_scale == 1:
        return rigid.as_pose(caller, name, value, anchor)
    matrix, rows = rigid.host_array(caller, name, value, "a 4 x 4 matrix"), np.array([[1], [1], [target.z_scale], [1]])
    with suppress(ValueError):
        return rigid.as_pose(caller, name, matrix * rows / (1, 1, source.z_scale, 1), anchor)
    pose = rigid.as_pose(caller, name, matrix, anchor)
    pose[2, 3] *= target.z_scale
    return pose


class PreparedCloud:
    """A cloud that keeps its pyramid, search trees, normals and colour gradients from one call to the next.

    Pass it to `register` as source or target, in place of the cloud; the result is the same. Each part
    is built when a call first needs it, so a scan that serves in several calls, such as a map or each
    frame of a sequence, pays for it once. It holds its own copy of the points, and threads may share it.
    It pickles as the cloud alone, and builds the rest again.

    Args:
        cloud: An (N, 3) float array of any framework and device, or a `PointCloud`.

    Examples:
        >>> import numpy as np
        >>> import voxloom as vl
        >>> cube = np.random.default_rng(0).uniform(-1, 1, (2000, 3))
        >>> cube /= np.abs(cube).max(1, keepdims=True)
        >>> target = vl.registration.PreparedCloud(cube)
        >>> [round(vl.register(cube - (x, 0, 0), target).T_target_source[0, 3].item(), 3) for x in (0.1, 0.2)]
        [0.1, 0.2]
    """

    def __init__(self, cloud: Any) -> None:
        read = Cloud.read("PreparedCloud", "cloud", cloud)
        copies = {name: framework_of(b).copy(b) for name in _BUFFERS if (b := getattr(read, name)) is not None}
        self._cloud = replace(read, **copies, pyramids={})

    def __len__(self) -> int:
        """The number of finite points."""
        return len(self._cloud.pyramid())

    def __repr__(self) -> str:
        return f"PreparedCloud({len(self)} points)"

    def __getstate__(self) -> dict[str, Any]:
        # The layout of a tree belongs to one version and one device, and `torch.load` can move tensors to another.
        return {name: value for name, value in vars(self._cloud).items() if name != "pyramids"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        buffers = {name: framework_of(a).to_buffer(a) for name in _BUFFERS if (a := state[name]) is not None}
        self._cloud = Cloud(**state | buffers)


def prepare_pair(caller: str, clouds: list[Cloud], neighbors: int, voxel_size: float | str | None) -> list[Pyramid]:
    """Return the pyramids of source and target. Two new ones are built as far as the normals at this voxel size."""
    waiting = [cloud for cloud in clouds if neighbors not in cloud.pyramids]

    def prepare(cloud: Cloud) -> None:
        pyramid = cloud.pyramid(neighbors)
        if len(waiting) == 2 and len(pyramid):
            _ = (pyramid.rung(BASE_RUNG) if isinstance(voxel_size, str) else pyramid.at(voxel_size)).normals

    side_by_side(prepare, waiting, clouds[0].points)
    pyramids = [cloud.pyramid(neighbors) for cloud in clouds]
    for name, pyramid in zip(("source", "target"), pyramids):
        if pyramid.rounding > pyramid.radius / 100 and pyramid.dimensions:
            raise ValueError(
                f"{caller}: {name} is float32, which rounds its coordinates to {pyramid.rounding:.3g}, too coarse for "
                f"a cloud of radius {pyramid.radius:.3g}. Load it as float64, or subtract an offset first."
            )
    return pyramids
