"""FPFH features, and the pairs of points that they suggest."""

import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from voxloom.compat.open3d import _features
from voxloom.compat.open3d.pipelines.registration._problems import as_surface, pairs_like


@dataclass
class Feature:
    """`data` holds a column for each point."""

    data: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))

    def dimension(self) -> int:
        return self.data.shape[0]

    def num(self) -> int:
        return self.data.shape[1]

    def resize(self, dim: int, n: int) -> None:
        self.data = np.zeros((dim, n))

    def select_by_index(self, indices: Any, invert: bool = False) -> "Feature":
        """Return the columns of these points, or of the others, in their present order."""
        return Feature(self.data[:, np.isin(np.arange(self.num()), indices, invert=invert)])


def compute_fpfh_feature(input: Any, search_param: Any, indices: Any = None) -> Any:
    """Describe each point, or those in `indices`. `search_param` has `knn`, `radius`, or `radius` and `max_nn`."""
    most = getattr(search_param, "max_nn", getattr(search_param, "knn", None))
    cloud = as_surface("compute_fpfh_feature", "input", input)
    feature = sys.modules[str(__package__)].Feature()
    feature.data = _features.describe(cloud, getattr(search_param, "radius", None), most).T
    return feature if indices is None else feature.select_by_index(indices)


def correspondences_from_features(
    source_features: Any, target_features: Any, mutual_filter: bool = False, mutual_consistency_ratio: float = 0.1
) -> Any:
    """Pair each source point with the target point whose feature is nearest.

    `mutual_filter` keeps the pairs that choose each other, unless they are fewer than that ratio of the source.
    """
    ours, theirs = (np.asarray(feature.data, float).T for feature in (source_features, target_features))
    return pairs_like(source_features, _features.match_features(ours, theirs, mutual_filter, mutual_consistency_ratio))
