"""What Open3D's tensor and legacy features have in common."""

import math

from voxloom.frameworks import framework_of
from voxloom.registration.features import fpfh, nearest_features
from voxloom.registration.surface import Surface
from voxloom.runtime.buffers import arange, namespace
from voxloom.runtime.dispatch import Buffer


def describe(cloud: Surface, radius: float | None, most: int | None) -> Buffer:
    """(N, 33): FPFH over the `most` nearest points within the radius. Either may be None."""
    if cloud.known_normals is None:
        raise RuntimeError("compute_fpfh_feature: the cloud has no normals. Call its estimate_normals() first.")
    if radius is None and most is None:
        raise RuntimeError("compute_fpfh_feature: there is neither a radius nor a neighbour count. Give one or both.")
    return fpfh(cloud.points, cloud.normals, math.inf if radius is None else radius, max_neighbors=most)


def match_features(source: Buffer, target: Buffer, mutual: bool, least_share: float) -> Buffer:
    """(n, 2) int64: each source row with its nearest target row, or if enough choose each other, those alone."""
    if not len(source) or not len(target):
        return framework_of(source).astype(source.reshape(-1)[:0].reshape(0, 2), "int64")
    if source.shape[1] != target.shape[1]:
        raise RuntimeError(f"The features have {source.shape[1]} and {target.shape[1]} values. Pass two of one kind.")
    xp, columns = namespace(source), nearest_features(source, target)
    rows = arange(len(source), source, "int64")
    pairs = xp.stack([rows, columns], 1)
    if mutual:
        agreed = pairs[nearest_features(target, source)[columns] == rows]
        if len(agreed) >= int(least_share * len(source)):
            return agreed
    return pairs
