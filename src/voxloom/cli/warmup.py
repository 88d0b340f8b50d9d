"""Fills the kernel caches, by running every operator once on a small cloud."""

import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np

import voxloom as vl
from voxloom.cli.output import progress
from voxloom.processing.thinning import thin

_CHANNELS = 16


def _voxels(points: Any, features: Any, weight: Any) -> list[Any]:
    voxels = [vl.voxel_pool(points, features, 0.2, reduce=reduce) for reduce in ("mean", "max", "nearest")]
    codes = voxels[0].coords[voxels[0].inverse]
    for reduce in ("nearest", "majority"):
        vl.voxel_pool(points, codes, 0.2, reduce=reduce)
    cloud = vl.PointCloud(points, normals=points, colors=points).numpy()
    thin([cloud], 0.2)
    return [pooled.features for pooled in voxels]


def _sparse(points: Any, features: Any, weight: Any) -> list[Any]:
    pooled = vl.voxel_pool(points, features, 0.2)
    x = vl.subm_conv(vl.SparseTensor(pooled.features, pooled.coords), weight)
    results = [vl.sparse_pool(x, 2, reduce=reduce).features for reduce in ("max", "mean")]
    for kernel in (weight, weight[:2, :2, :2]):
        results.append(vl.sparse_conv_transpose(vl.sparse_conv(x, kernel, stride=2), kernel, stride=2, onto=x).features)
    return results


def _neighbors(points: Any, features: Any, weight: Any) -> list[Any]:
    index = vl.PointIndex(points)
    index.knn(points, 16)
    index.radius(points, 0.2)
    vl.farthest_points(points, 16)
    vl.estimate_normals(points)
    return [vl.interpolate(points, features, points)]


def _boxes(points: Any, features: Any, weight: Any) -> list[Any]:
    boxes = points[:50, [0, 1, 2, 0, 1, 2, 0]] + 1
    vl.box_iou(boxes, boxes)
    vl.box_nms(boxes, boxes[:, 0], 0.5)
    vl.points_in_boxes(points, boxes)
    return []


def _registration(points: Any, features: Any, weight: Any) -> list[Any]:
    for method in ("gicp", "point_to_plane"):
        vl.register(points + 0.01, points, method=method)
    return []


def _run(job: Callable[..., list[Any]], device: str, dtype: str) -> None:
    random = np.random.default_rng(0)
    points = random.uniform(0, 4, (3000, 3))
    points[np.arange(3000), np.arange(3000) % 3] = 0  # three walls of a room
    features, weight = random.normal(size=(3000, _CHANNELS)), random.normal(size=(3, 3, 3, _CHANNELS, _CHANNELS))
    arrays = [points.astype(dtype), features.astype(np.float32), weight.astype(np.float32)]
    if find_spec("torch") is None:
        job(*arrays)
        return
    import torch

    tensors = [torch.tensor(array, device=device, requires_grad=at > 0) for at, array in enumerate(arrays)]
    if results := job(*tensors):
        torch.stack([result.sum() for result in results]).sum().backward()


def warm_up(device: str) -> dict[str, float]:
    """Compile for float32 and float64 points and float32 features, and return the seconds that each family took."""
    families = {
        "voxels": _voxels,
        "sparse": _sparse,
        "neighbours": _neighbors,
        "boxes": _boxes,
        "registration": _registration,
    }
    jobs = {
        f"{name} on {place}": (job, place) for place in dict.fromkeys(("cpu", device)) for name, job in families.items()
    }
    seconds = {}
    with progress("Compiling", len(jobs)) as advance:
        for name, (job, place) in jobs.items():
            advance(0, status=name)
            start = time.perf_counter()
            for dtype in ("float32", "float64"):
                _run(job, place, dtype)
            seconds[name] = time.perf_counter() - start
            advance()
    return seconds
