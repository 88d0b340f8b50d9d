"""The checks that let RANSAC discard a sample before it is scored."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from voxloom.compat.open3d.pipelines.registration._problems import as_pairs, as_surface
from voxloom.registration import rigid
from voxloom.registration.surface import Surface


class CorrespondenceChecker:
    """The base of the checkers. One of your own overrides `Check`."""

    require_pointcloud_alignment_ = True

    def Check(self, source: Any, target: Any, corres: Any, transformation: Any) -> bool:
        """Whether these pairs, and the pose fitted to them, pass."""
        clouds = as_surface("Check", "source", source), as_surface("Check", "target", target)
        verdicts = passing(self, *clouds, as_pairs("Check", corres, *clouds)[None], np.asarray(transformation)[None])
        if verdicts is None:
            raise NotImplementedError(f"{type(self).__name__} checks nothing. Give it a Check method.")
        return bool(verdicts[0])


@dataclass
class CorrespondenceCheckerBasedOnEdgeLength(CorrespondenceChecker):
    """Any two points must be at least this share as far apart in one cloud as in the other."""

    similarity_threshold: float = 0.9
    require_pointcloud_alignment_ = False


@dataclass
class CorrespondenceCheckerBasedOnDistance(CorrespondenceChecker):
    """The pose must bring each pair within this distance."""

    distance_threshold: float


@dataclass
class CorrespondenceCheckerBasedOnNormal(CorrespondenceChecker):
    """The pose must bring each pair's normals within this angle, in radians. Clouds without normals pass."""

    normal_angle_threshold: float


@dataclass
class CorrespondenceCheckerBasedOnSourceRotation(CorrespondenceChecker):
    """The pose's roll, pitch and yaw must be within these three angles, in radians. A negative one is no limit."""

    rotation_threshold: Any


def keep_lengths(source: Surface, target: Surface, samples: np.ndarray, similarity: float) -> np.ndarray:
    """Which of the (H, n, 2) samples of pairs have about the same shape in both clouds."""
    first, second = np.triu_indices(samples.shape[1], 1)
    corners = source.points[samples[..., 0]], target.points[samples[..., 1]]
    ours, theirs = (np.square(points[:, first] - points[:, second]).sum(2) for points in corners)
    return (np.minimum(ours, theirs) >= similarity**2 * np.maximum(ours, theirs)).all(1)


def passing(checker: Any, source: Surface, target: Surface, samples: np.ndarray, poses: np.ndarray) -> Any:
    """Which samples pass one of the checkers above, ours or Open3D's own. None for a checker of another kind."""
    rows, columns, turns = samples[..., 0], samples[..., 1], poses[:, :3, :3].swapaxes(1, 2)
    match type(checker).__name__.removeprefix("CorrespondenceCheckerBasedOn"):
        case "EdgeLength":
            return keep_lengths(source, target, samples, checker.similarity_threshold)
        case "Distance":
            gaps = source.points[rows] @ turns + poses[:, None, :3, 3] - target.points[columns]
            return (np.linalg.norm(gaps, axis=2) <= checker.distance_threshold).all(1)
        case "Normal":
            if source.known_normals is None or target.known_normals is None:
                return np.ones(len(samples), bool)
            cosines = (source.normals[rows] @ turns * target.normals[columns]).sum(2)
            return (cosines >= np.cos(checker.normal_angle_threshold)).all(1)
        case "SourceRotation":
            angles = np.reshape([rigid.to_euler(pose) for pose in poses], (-1, 3))
            limits = np.ravel(checker.rotation_threshold)
            return ((limits < 0) | (abs(angles) <= limits)).all(1)
    return None
