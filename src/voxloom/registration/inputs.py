"""Reads the clouds that registration's functions are given."""

from typing import Any

import numpy as np

from voxloom.cloud import PointCloud
from voxloom.frameworks import common_framework, framework_of
from voxloom.frameworks.base import FLOAT_TYPES
from voxloom.frameworks.checks import check_array
from voxloom.runtime.buffers import namespace
from voxloom.runtime.dispatch import Buffer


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


def finite_rows(vectors: Buffer) -> Buffer:
    finite = namespace(vectors).isfinite(vectors)
    return finite[:, 0] & finite[:, 1] & finite[:, 2]


def unit_rows(vectors: Buffer) -> Buffer:
    """The vectors at unit length. One that has no direction is no longer finite."""
    with np.errstate(all="ignore"):
        vectors = vectors / (abs(vectors[:, 0]) + abs(vectors[:, 1]) + abs(vectors[:, 2]))[:, None]
        return vectors / ((vectors * vectors).sum(1) ** 0.5)[:, None]


def to_host(buffer: Buffer) -> np.ndarray:
    return np.asarray(framework_of(buffer).to_numpy(buffer), np.float64)
