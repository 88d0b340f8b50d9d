"""Reduces a cloud to one point per voxel, treating each attribute as what it is."""

from dataclasses import replace

import numpy as np

from voxloom.cloud import PointCloud
from voxloom.cloud.names import meaning
from voxloom.voxel import Pooled, voxel_pool

# Only these are averaged. Type alone cannot tell: many files store class codes as floats.
_MEASURES = {
    "intensity",
    "reflectance",
    "reflectivity",
    "remission",
    "amplitude",
    "nir",
    "alpha",
    "curvature",
    "confidence",
}
# These describe one pulse, and make sense only together.
_PULSE = {
    *("returnnumber", "numberofreturns", "scandirectionflag", "edgeofflightline", "scanangle", "scananglerank"),
    *("scannerchannel", "pointsourceid", "gpstime", "time", "timestamp", "ring"),
    *("wavepacketindex", "wavepacketoffset", "wavepacketsize"),
}


def _origin(points: np.ndarray, voxel_size: float) -> np.ndarray | int:
    """Return a corner of the grid through zero from which int32 can number the voxels."""
    sample = points[:: len(points) // 1024 + 1].astype(np.float64)
    if abs(sample).max() < 2**30 * voxel_size:
        return 0
    middle = np.median(sample, 0)
    return middle - middle % voxel_size


def _is_category(values: np.ndarray) -> bool:
    if values.dtype.kind == "f":
        return bool(((values == np.rint(values)) | np.isnan(values)).all())
    return True


def _known_mean(column: np.ndarray, pooled: Pooled) -> np.ndarray:
    """Return each voxel's mean of the values that are not NaN."""
    if not (missing := np.isnan(column)).any():
        return np.bincount(pooled.inverse, column) / pooled.counts
    with np.errstate(invalid="ignore"):
        return np.bincount(pooled.inverse, np.where(missing, 0, column)) / np.bincount(pooled.inverse, ~missing)


def thin(cloud: PointCloud, voxel_size: float, keep_original: bool) -> PointCloud:
    """Merge the points of each voxel, or keep the record nearest to its centre. Non-finite points are dropped."""
    if not np.isfinite(cloud.points).all():
        cloud = cloud.select(np.isfinite(cloud.points).all(1))
    origin = _origin(cloud.points, voxel_size)
    rows = np.arange(len(cloud), dtype=np.int32)[:, None]
    pooled = voxel_pool(cloud.points, rows, voxel_size, reduce="nearest", origin=origin)
    if keep_original:
        return cloud.select(np.sort(pooled.features[:, 0]))
    nearest = cloud.select(pooled.features[:, 0])

    def mean(values: np.ndarray) -> np.ndarray:
        means = np.stack([_known_mean(part, pooled) for part in np.atleast_2d(values.T)], 1)
        rounded = means if values.dtype.kind == "f" else np.rint(means)
        return rounded.astype(values.dtype).reshape(-1, *values.shape[1:])

    def commonest(values: np.ndarray) -> np.ndarray:
        if (values == values[0]).all():
            return values[: len(nearest)]
        kinds, codes = np.unique(values, return_inverse=True)
        votes = voxel_pool(cloud.points, codes.astype(np.int32)[:, None], voxel_size, reduce="majority", origin=origin)
        return kinds[votes.features[:, 0]]

    attributes = dict(nearest.attributes)
    for name, values in cloud.attributes.items():
        if meaning(name) in _MEASURES and values.dtype.kind in "iuf" and values.size:
            attributes[name] = mean(values)
        elif meaning(name) not in _PULSE and values.ndim == 1 and _is_category(values):
            attributes[name] = commonest(values)
    normals = nearest.normals
    if cloud.normals is not None:
        # The sign of a normal is often arbitrary, so each first agrees with its voxel's nearest.
        opposed = np.einsum("ij,ij->i", cloud.normals, nearest.normals[pooled.inverse]) < 0  # type: ignore[index]
        normals = mean(np.nan_to_num(np.where(opposed[:, None], -cloud.normals, cloud.normals)))
        lengths = np.linalg.norm(normals, axis=1, keepdims=True)
        normals = np.where(lengths > 0, normals / np.where(lengths > 0, lengths, 1), nearest.normals)
    colors = None if cloud.colors is None else mean(cloud.colors)
    return replace(nearest, points=pooled.points, normals=normals, colors=colors, attributes=attributes)
