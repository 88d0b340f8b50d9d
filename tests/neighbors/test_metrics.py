"""The search options that only the Open3D drop-in uses, on both back ends."""

import numpy as np
import pytest
import torch

from tests.neighbors.reference import cloud, put
from voxloom.compat.open3d.ml.torch._search import FixedRadiusSearch, RadiusSearch


@pytest.mark.parametrize(("metric", "order"), [("L1", 1), ("Linf", np.inf)])
def test_metrics_and_radii(device, monkeypatch, metric, order):
    monkeypatch.setattr("voxloom.neighbors.cuda.nearest.LIST_SIZES", (3,))
    points = cloud("lattice", 24, np.random.default_rng(0))
    points[5, 1] = np.nan
    radii, splits = np.float32([1.5, 0, 1]), (torch.tensor([0, 10, 24]), torch.tensor([0, 1, 3]))
    distances = np.linalg.norm(points[[0, 11, 12], None] - points, order, axis=2)
    distances[0, 10:] = distances[1:, :10] = np.inf
    p, q, r = put(device, points, points[[0, 11, 12]], radii)
    if metric == "L1":
        found, near = RadiusSearch(metric, False, True)(p, q, r, *splits), distances < radii[:, None]
    else:
        found, near = FixedRadiusSearch(metric, True, True)(p, q, 1, *splits), (distances <= 1) & (distances > 0)
    owners = np.repeat(range(3), found.neighbors_row_splits.diff().tolist())
    entries = sorted(zip(owners, found.neighbors_index.tolist(), found.neighbors_distance.tolist()))
    assert entries == list(zip(*near.nonzero(), distances[near]))
