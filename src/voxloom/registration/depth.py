"""Clouds from depth images."""

import math
from typing import Any

import numpy as np

from voxloom.cloud import PointCloud
from voxloom.frameworks import Array, common_framework
from voxloom.frameworks.base import FLOAT_TYPES, INTEGER_TYPES, compute_dtype
from voxloom.frameworks.checks import as_integer, check_array
from voxloom.registration.options import as_length, as_number
from voxloom.registration.rigid import host_array
from voxloom.runtime.buffers import cast, namespace

_NO_DEPTH = 65535  # what 16-bit cameras store, besides 0, where they saw nothing
_EXTREME = 1e15  # keeps the camera's numbers well inside float32


def cloud_from_depth(
    depth: Array,
    intrinsics: Any,
    *,
    colors: Array = None,
    depth_scale: float | None = None,
    max_depth: float = math.inf,
    stride: int = 1,
) -> PointCloud:
    """Turn a depth image into a cloud in the camera's frame: x to the right, y down and z ahead.

    Pixel (u, v) at depth z becomes ((u - cx) z / fx, (v - cy) z / fy, z). Pixels without a depth are
    left out: those that are 0, negative or not finite, or 65535 in a uint16 image.

    Args:
        depth: (H, W) integers or floats: distances along the optical axis.
        intrinsics: The pinhole camera's 3 x 3 matrix, or (fx, fy, cx, cy), in pixels.
        colors: (H, W, 3) uint8, or floats from 0 to 1, aligned with `depth`.
        depth_scale: Depths are divided by this. By default it is 1000 for integers, which turns millimetres
            into metres, and 1 for floats.
        max_depth: Leave out what lies further ahead, after scaling.
        stride: Keep every so-many-th row and column.

    Returns:
        A `PointCloud` in the framework and on the device of `depth`, row by row. It is float64 if `depth`
        is, and otherwise float32.

    Examples:
        >>> import numpy as np
        >>> import voxloom as vl
        >>> depth = np.array([[2000, 0], [0, 500]], np.uint16)
        >>> vl.registration.cloud_from_depth(depth, (2, 2, 0, 0)).points.tolist()
        [[0.0, 0.0, 2.0], [0.25, 0.25, 0.5]]
    """
    caller = "cloud_from_depth"
    framework = common_framework(caller, depth=depth, colors=colors)
    check_array(caller, "depth", framework, depth, ("H", "W"), (*FLOAT_TYPES, *INTEGER_TYPES))
    if colors is not None:
        check_array(caller, "colors", framework, colors, (*depth.shape, 3), (*FLOAT_TYPES, "uint8"))
    fx, fy, cx, cy, shear = _camera(caller, intrinsics)
    stored, stride = framework.dtype(depth), as_integer(caller, "stride", stride, 1)
    default = 1000 if stored in INTEGER_TYPES else 1
    scale = default if depth_scale is None else depth_scale
    scale = as_number(caller, "depth_scale", scale, 1 / _EXTREME, _EXTREME, "a positive number, such as 1000")
    furthest = min(as_length(caller, "max_depth", max_depth, infinite=True), _EXTREME**2)

    dtype = compute_dtype(stored)
    image = framework.to_buffer(framework.astype(depth, dtype))[::stride, ::stride]
    arrays = namespace(image)
    seen = (image > 0) & (image < (_NO_DEPTH if stored == "uint16" else math.inf)) & (image / scale <= furthest)
    v, u = (cast(index * stride, dtype) for index in arrays.where(seen))
    z, down = image[seen] / scale, (v - cy) / fy
    points = arrays.stack([(u - cx - shear * down) / fx * z, down * z, z], 1)
    if colors is not None:
        full = 255 if framework.dtype(colors) == "uint8" else 1
        colors = framework.to_buffer(framework.astype(colors, dtype))[::stride, ::stride][seen] / full
        colors = framework.from_buffer(colors, depth)
    return PointCloud(framework.from_buffer(points, depth), colors=colors)


def _camera(caller: str, intrinsics: Any) -> list[float]:
    """Return fx, fy, cx, cy and the shear."""
    wanted = "[[fx, 0, cx], [0, fy, cy], [0, 0, 1]], or (fx, fy, cx, cy), with focal lengths that are not 0"
    given = host_array(caller, "intrinsics", intrinsics, wanted)
    values = [*given.tolist(), 0.0] if given.shape == (4,) else []
    if given.shape == (3, 3) and given[(1, 2, 2, 2), (0, 0, 1, 2)].tolist() == [0, 0, 0, 1]:
        values = given[(0, 1, 0, 1, 0), (0, 1, 2, 2, 1)].tolist()
    if not (values and (np.abs(values) < _EXTREME).all() and (np.abs(values[:2]) > 1 / _EXTREME).all()):
        raise ValueError(f"{caller}: intrinsics is {given.tolist()}. Pass {wanted}.")
    return values
