"""FPFH features, and the pairs of points that they suggest."""

from typing import Any

import numpy as np

from voxloom.compat.open3d import _features
from voxloom.compat.open3d.t.pipelines.registration._clouds import as_array, as_numpy, as_surface, for_caller
from voxloom.frameworks import framework_of


def compute_fpfh_feature(input: Any, max_nn: int | None = 100, radius: float | None = None, indices: Any = None) -> Any:
    """Return (N, 33) features of each point, or of those in `indices`, in the order of their rows."""
    features = _features.describe(as_surface("compute_fpfh_feature", "input", input), radius, max_nn)
    return for_caller(features if indices is None else features[np.unique(as_numpy(indices))], input, on_device=True)


def correspondences_from_features(
    source_features: Any, target_features: Any, mutual_filter: bool = False, mutual_consistency_ratio: float = 0.1
) -> Any:
    """Return (n, 2) pairs of each source row and the target row whose feature is nearest.

    `mutual_filter` keeps the pairs that choose each other, unless they are fewer than that ratio of the source.
    """
    ours, theirs = (framework_of(each).to_buffer(each) for each in map(as_array, (source_features, target_features)))
    pairs = _features.match_features(ours, theirs, mutual_filter, mutual_consistency_ratio)
    return for_caller(pairs, source_features, on_device=True)
