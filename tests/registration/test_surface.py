"""The levels of a cloud."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from voxloom.registration.surface import Surface


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("count", "size"),
    [(1, 0.1), (1003, 0.3), (40_000, 0.1), (140_000, 0.001), (100, 1e-6)],
    ids=["one", "few", "growing table", "too many to hash", "too far apart to hash"],
)
def test_pooled_points_are_the_means_of_sorted_cells(count, size, dtype):
    points, origin = np.random.default_rng(0).normal(size=(count, 4)).astype(dtype)[:, :3], np.array([0.3, -0.2, 0.1])
    cells = np.floor((points - origin.astype(dtype)) / dtype(size))
    inverse = np.unique(cells, axis=0, return_inverse=True)[1].ravel()
    means = np.stack([np.bincount(inverse, column) for column in points.T], 1) / np.bincount(inverse)[:, None]
    assert_allclose(Surface(points).pooled(size, origin).points, means.astype(dtype), rtol=1e-6, strict=True)
