"""Open3D's tensor clouds as surfaces, and its pyramid."""

import sys
from typing import Any

import numpy as np

from voxloom.cloud import PointCloud
from voxloom.frameworks import framework_of
from voxloom.frameworks.lookup import find_framework
from voxloom.registration.prepared import check_one_device, read_cloud
from voxloom.registration.surface import Surface
from voxloom.runtime.buffers import namespace
from voxloom.runtime.dispatch import Buffer
from voxloom.voxel import voxel_pool


def as_array(tensor: Any) -> Any:
    """View an Open3D tensor as a NumPy array, or if it is on a GPU, as a PyTorch tensor. Other values pass through."""
    if not hasattr(tensor, "to_dlpack"):
        return tensor
    if tensor.is_cpu:
        return tensor.numpy()
    import torch

    return torch.from_dlpack(tensor.contiguous().to_dlpack())


def as_numpy(tensor: Any) -> Any:
    """An Open3D tensor of any device as a NumPy array. Other values pass through."""
    return tensor.cpu().numpy() if hasattr(tensor, "to_dlpack") else tensor


def for_caller(value: Any, given: Any, on_device: bool = False) -> Any:
    """An array as the caller expects it, who passed this cloud or tensor."""
    value = value if isinstance(value, np.ndarray) else framework_of(value).to_numpy(value)
    if not type(given).__module__.startswith("open3d."):
        return value
    tensor = sys.modules["open3d"].core.Tensor(value)
    return tensor.to(given.device) if on_device else tensor


def surfaces(caller: str, source: Any, target: Any) -> tuple[Surface, Surface]:
    moving, fixed = as_surface(caller, "source", source), as_surface(caller, "target", target)
    check_one_device(caller, source=moving.points, target=fixed.points)
    if moving.points.dtype != fixed.points.dtype:
        raise RuntimeError(
            f"{caller}: source has type {moving.points.dtype}, but target has {fixed.points.dtype}. Convert one."
        )
    return moving, fixed


def as_surface(caller: str, name: str, cloud: Any) -> Surface:
    if isinstance(cloud, PointCloud):
        gradients = cloud.attributes.get("color_gradients")
    elif hasattr(cloud, "point") and find_framework(cloud) is None:
        held = {key: as_array(tensor) for key, tensor in cloud.point.items()}
        colors, gradients = held.get("colors"), held.get("color_gradients")
        if colors is not None and "float" not in str(colors.dtype):
            colors = None  # such colours stop only coloured ICP
        cloud = PointCloud(held.get("positions", np.zeros((0, 3))), normals=held.get("normals"), colors=colors)
    else:
        raise TypeError(f"{caller}: {name} is a {type(cloud).__name__}. Pass an open3d.t.geometry.PointCloud.")
    if not len(cloud):
        raise RuntimeError(f"{caller}: {name} has no points. Pass a cloud that has.")
    points, intensities, normals = read_cloud(caller, name, cloud)
    if gradients is None or intensities is None:
        return Surface(points, intensities, normals)
    gradients = PointCloud(cloud.points, normals=gradients)  # which checks their shape
    return Surface(points, intensities, normals, read_cloud(caller, name, gradients)[2])


def downsampled(cloud: Surface, size: float) -> Surface:
    """Average everything in each voxel. Normals are turned to one side first, and come out at unit length."""
    xp, pooled = namespace(cloud.points), voxel_pool(cloud.points, None, size)

    def merged(values: Buffer, reduce: str = "mean") -> Buffer:
        return voxel_pool(cloud.points, values, size, reduce=reduce).features

    intensities = normals = gradients = None
    if cloud.known_gradients is not None:
        colors = merged(cloud.color_gradients)
        gradients, intensities = colors[:, :3], colors[:, 3]
    elif cloud.intensities is not None:
        intensities = merged(cloud.intensities[:, None])[:, 0]
    if cloud.known_normals is not None:
        agreement = (cloud.normals * merged(cloud.normals, "nearest")[pooled.inverse]).sum(1)
        normals = merged(xp.where(agreement[:, None] < 0, -cloud.normals, cloud.normals))
        lengths = (normals * normals).sum(1)[:, None] ** 0.5
        normals = normals / xp.where(lengths > 0, lengths, 1.0)
    return Surface(
        pooled.points, None if intensities is None else framework_of(intensities).copy(intensities), normals, gradients
    )
