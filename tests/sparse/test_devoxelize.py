"""Trilinear interpolation from voxels, against `grid_sample` on the dense grid."""

import numpy as np
import pytest
import torch
from torch.nn.functional import grid_sample

import voxloom as vl
from tests.sparse.reference import assert_same_with_gradients, line, random_tensor, scatter


def test_equals_the_dense_interpolation_over_occupied_voxels(device):
    rng, shape, size, origin = np.random.default_rng(0), (4, 3, 5), (0.5, 1, 2), (10, -3, 0)
    x = random_tensor(rng, shape, 2, device, clouds=2)
    places, batch = rng.uniform(-1, 6, (200, 3)), torch.tensor(rng.integers(0, 2, 200), device=device)
    grid = torch.tensor(2 * places / shape - 1, device=device).flip(1).expand(2, 1, 1, -1, -1)
    sums, weights = (
        grid_sample(scatter(x, values), grid, align_corners=False)[batch, :, 0, 0, torch.arange(200)]
        for values in (x.features, torch.ones_like(x.features))
    )
    y = vl.devoxelize(x, torch.tensor(origin + places * size, device=device), size, batch=batch, origin=origin)
    assert_same_with_gradients(y, sums / weights.masked_fill(weights == 0, 1), (x.features,))


def test_points_without_a_corner_get_zero(device):
    x = line([0, 1, 2], [10, 30, torch.nan], device)
    points = torch.tensor([[0.75], [0.25], [1.5], [9], [torch.nan], [torch.inf], [1e30]], device=device)
    assert vl.devoxelize(x, points, 1).tolist() == [[15], [10], [30], [0], [0], [0], [0]]
    assert vl.devoxelize(x, points[:0], 1).shape == (0, 1)
    with pytest.raises(ValueError, match="voxel_size"):
        vl.devoxelize(x, points, 0)
