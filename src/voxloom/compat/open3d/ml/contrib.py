"""Stands in for `open3d.ml.contrib`: grid subsampling and the IoU of boxes, on NumPy arrays."""

import reprlib
from typing import Any

import numpy as np

from voxloom.compat.open3d.ml import _boxes
from voxloom.compat.open3d.ml._errors import refuses_as_open3d
from voxloom.frameworks import common_framework
from voxloom.frameworks.checks import as_floats, as_integer, check_array, check_same_rows
from voxloom.voxel.grid import Grid
from voxloom.voxel.grouping import group_points
from voxloom.voxel.pooling import reduce_groups

iou_bev_cpu = iou_bev_cuda = iou_bev_sycl = refuses_as_open3d(_boxes.iou_bev)
iou_3d_cpu = iou_3d_cuda = iou_3d_sycl = refuses_as_open3d(_boxes.iou_3d)


@refuses_as_open3d
def subsample(
    points: np.ndarray,
    features: np.ndarray | None = None,
    classes: np.ndarray | None = None,
    sampleDl: float = 0.1,
    verbose: int = 0,
) -> Any:
    """`subsample_batch` of one cloud, without the lengths. Given only points, it returns an array."""
    thinned, _, *rest = subsample_batch(points, np.array([len(points)], np.int32), features, classes, sampleDl)
    return (thinned, *rest) if rest else thinned


@refuses_as_open3d
def subsample_batch(
    points: np.ndarray,
    batches: np.ndarray,
    features: np.ndarray | None = None,
    classes: np.ndarray | None = None,
    sampleDl: float = 0.1,
    method: str = "barycenters",
    max_p: int = 0,
    verbose: int = 0,
) -> tuple[np.ndarray, ...]:
    """Merge the points in each voxel of clouds that are laid end to end. Voxels come sorted by (x, y, z).

    Args:
        points: (N, 3) float32.
        batches: (B,) int32 lengths of the clouds.
        features: (N, C) float32.
        classes: (N,) int32.
        sampleDl: A voxel's edge.
        method: Ignored, as in Open3D.
        max_p: If positive, keep at most so many voxels of each cloud, evenly spread through their order.
        verbose: Ignored.

    Returns:
        The mean points and the clouds' new lengths; then, if given, the mean features and the commonest classes.
    """
    caller = "subsample"
    framework = common_framework(caller, points=points, batches=batches, features=features, classes=classes)
    check_array(caller, "points", framework, points, ("N", 3), ["float32"])
    check_array(caller, "batches", framework, batches, ("B",), ["int32"])
    optional = {"features": (features, ("N", "C"), "float32"), "classes": (classes, ("N",), "int32")}
    for name, (array, shape, dtype) in optional.items():
        if array is not None:
            check_array(caller, name, framework, array, shape, [dtype])
            check_same_rows(caller, name, array, "points", points)
    if batches.sum() != len(points) or (batches < 0).any():
        shown = reprlib.repr(batches.tolist())
        raise ValueError(f"{caller}: batches is {shown}, for {len(points)} points. Pass lengths that add up to that.")
    (size,) = as_floats(caller, "sampleDl", sampleDl, 1, positive=True)
    shifted = np.concatenate([_from_corner(cloud, size) for cloud in np.split(points, batches.cumsum()[:-1])])
    clouds = np.arange(len(batches), dtype=np.int32).repeat(batches)
    groups = group_points(caller, framework, shifted, clouds, Grid((size,) * 3, (0.0,) * 3))
    given = (points, "mean"), (features, "mean"), (classes, "majority")
    merged = [reduce_groups(framework, array, groups, reduce) for array, reduce in given if array is not None]
    lengths = np.bincount(groups.batch, minlength=len(batches))
    if as_integer(caller, "max_p", max_p, -(2**31)) > 0 and lengths.max(initial=0) > max_p:
        starts, capped = lengths.cumsum() - lengths, lengths.clip(max=max_p)
        rows = np.concatenate([start + np.arange(kept) * n // kept for start, n, kept in zip(starts, lengths, capped)])
        merged, lengths = [array[rows] for array in merged], capped
    return merged[0], lengths.astype(np.int32), *merged[1:]


def _from_corner(cloud: np.ndarray, size: float) -> np.ndarray:
    """Positions from the corner of the cloud's lowest voxel, rounded as Open3D rounds them."""
    edge = np.float32(size)
    lowest = np.array([column.min(initial=np.inf, where=np.isfinite(column)) for column in cloud.T])
    with np.errstate(invalid="ignore"):
        return cloud - np.floor(lowest * (1 / edge)) * edge
