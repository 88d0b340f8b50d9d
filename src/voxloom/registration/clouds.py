"""Reads the clouds that registration is given, and keeps their pyramids between calls."""

from typing import Any

import numpy as np

from voxloom.cloud import PointCloud
from voxloom.frameworks import common_framework, framework_of
from voxloom.frameworks.base import FLOAT_TYPES
from voxloom.frameworks.checks import check_array
from voxloom.registration.pyramid import BASE_RUNG, NEIGHBORS, Pyramid
from voxloom.runtime.dispatch import Buffer
from voxloom.runtime.threads import parallel


def read_cloud(caller: str, name: str, cloud: Any) -> tuple[Buffer, Buffer, Buffer]:
    """Return the points, intensities and normals of a cloud or an array, as buffers of one type or None."""
    points, colors, normals = cloud, None, None
    if isinstance(cloud, PointCloud):
        points, colors, normals = cloud.points, cloud.colors, cloud.normals
    framework = common_framework(caller, **{name: points})
    check_array(caller, name, framework, points, ("N", 3), FLOAT_TYPES)
    dtype = "float64" if framework.dtype(points) == "float64" else "float32"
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


class _Cloud:
    """A cloud's buffers, and a pyramid for each number of neighbours asked for so far."""

    def __init__(self, points: Buffer, intensities: Buffer, normals: Buffer) -> None:
        self.points, self.intensities, self.normals = points, intensities, normals
        self.pyramids: dict[int, Pyramid] = {}

    def pyramid(self, neighbors: int) -> Pyramid:
        if neighbors not in self.pyramids:
            self.pyramids[neighbors] = Pyramid(self.points, self.intensities, self.normals, neighbors=neighbors)
        return self.pyramids[neighbors]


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
        buffers = read_cloud("PreparedCloud", "cloud", cloud)
        self._cloud = _Cloud(*(None if b is None else framework_of(b).copy(b) for b in buffers))

    def __len__(self) -> int:
        """The number of finite points."""
        return len(self._cloud.pyramid(NEIGHBORS))

    def __repr__(self) -> str:
        return f"PreparedCloud({len(self)} points)"

    def __getstate__(self) -> dict[str, Any]:
        # The layout of a tree belongs to one version and one device, and `torch.load` can move tensors to another.
        return {"points": self._cloud.points, "intensities": self._cloud.intensities, "normals": self._cloud.normals}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._cloud = _Cloud(**{name: a if a is None else framework_of(a).to_buffer(a) for name, a in state.items()})


def pyramid_of(cloud: PreparedCloud, neighbors: int = NEIGHBORS) -> Pyramid:
    return cloud._cloud.pyramid(neighbors)


def prepare_pair(
    caller: str, source: Any, target: Any, colored: bool, neighbors: int, voxel_size: float | str | None
) -> tuple[Pyramid, Pyramid]:
    """Check two clouds, and return their pyramids.

    Two new clouds are prepared as far as the normals at this voxel size. A level is too small to keep several threads
    busy, so the CPU takes them side by side. A GPU works on the first while the host sets up the second.
    """
    moving, fixed = _cloud(caller, "source", source, colored), _cloud(caller, "target", target, colored)
    check_one_device(caller, source=moving.points, target=fixed.points)
    if colored:
        check_colors(caller, source=moving.intensities, target=fixed.intensities)
    waiting = [cloud for cloud in (moving, fixed) if neighbors not in cloud.pyramids]

    def prepare(start: int, stop: int) -> None:
        for pyramid in [cloud.pyramid(neighbors) for cloud in waiting[start:stop]]:
            if len(waiting) == 2 and len(pyramid):
                _ = (pyramid.rung(BASE_RUNG) if isinstance(voxel_size, str) else pyramid.at(voxel_size)).normals

    parallel(prepare, len(waiting), grain=1 if isinstance(moving.points, np.ndarray) else 2)
    return moving.pyramid(neighbors), fixed.pyramid(neighbors)


def _cloud(caller: str, name: str, cloud: Any, colored: bool) -> _Cloud:
    if isinstance(cloud, PreparedCloud):
        return cloud._cloud
    points, intensities, normals = read_cloud(caller, name, cloud)
    return _Cloud(points, intensities if colored else None, normals)
