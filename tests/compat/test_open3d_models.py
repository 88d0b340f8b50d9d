"""Operators beneath Open3D-ML's models on both back ends, against PyTorch and values worked out by hand."""

import numpy as np
import pytest
import torch

from voxloom.compat.open3d.ml import contrib
from voxloom.compat.open3d.ml.torch import ops


def test_devoxelising_equals_grid_sample(device):
    features, coords = torch.randn(2, 2, 4, 4, 4, device=device), 3 * torch.rand(2, 3, 5, device=device)
    coords[..., 0] = torch.tensor([0, 3, 1])
    grid = (coords.mT.flip(2) / 1.5 - 1)[:, None, None]
    expected = torch.nn.functional.grid_sample(features.requires_grad_(), grid, align_corners=True).flatten(2)
    found, *corners = ops.trilinear_devoxelize_forward(4, True, coords, features.detach())
    gradient = torch.randn_like(found)
    wanted = torch.autograd.grad(expected, features, gradient)[0].flatten(2)
    torch.testing.assert_close([found, ops.trilinear_devoxelize_backward(gradient, *corners, 4)], [expected, wanted])
    assert [x.shape for x in ops.trilinear_devoxelize_forward(4, False, coords, features)[1:]] == [(1,), (1,)]
    with pytest.raises(RuntimeError, match="outside the grid"):
        ops.trilinear_devoxelize_forward(4, True, coords + 0.5, features)


def test_a_long_box_pools_all_its_points(device):
    points = torch.tensor([[[12.0, -1, 0], [0, 1, 0], [0, -1, 0]]], device=device)
    boxes = torch.tensor([[[0.0, 0, 0, 2, 2, 30, 0], [0, 0, 9, 2, 2, 30, 0]]], device=device)
    pooled, empty = ops.roi_pool(points, boxes, points[..., :1] + 1, 3)
    assert pooled[0, ..., 3].tolist() == [[13, 1, 13], [0, 0, 0]] and empty.tolist() == [[0, 1]]


def test_continuous_convolution_interpolates_the_filter(device):
    filters, none = torch.tensor([10.0, 20], device=device).reshape(1, 1, 2, 1, 1), torch.empty(0)
    inputs = torch.tensor([[0.25, 0, 0], [-2, 0, 0]], device=device)
    index, splits = torch.tensor([0, 1], device=device), torch.tensor([0, 1, 2], device=device)
    arguments = filters, 0 * inputs, torch.ones(1, 1), torch.zeros(3), inputs, inputs[:, :1] * 0 + 1, none, index, none
    assert ops.continuous_conv(*arguments, splits, True, "identity").tolist() == [[17.5], [10]]
    with pytest.raises(RuntimeError, match="list for each of the 2 outputs"):
        ops.continuous_conv(*arguments, splits[::2])


def test_subsampling_skips_what_is_not_finite_and_spreads_a_cap():
    points = np.float32([[x, 0, 0] for x in (np.nan, 0.1, 0.3, 0.2, -np.inf, 0.5, 1.5, 2.5, 3.5)])
    classes = np.int32([9, 4, 5, 5, 9, 0, 1, 2, 3])
    thinned, lengths, commonest = contrib.subsample_batch(points, np.int32([4, 0, 5]), None, classes, 1, max_p=2)
    assert thinned[:, 0].tolist() == pytest.approx([0.2, 0.5, 2.5])
    assert lengths.tolist() == [1, 0, 2] and commonest.tolist() == [5, 0, 2]
    assert contrib.subsample(points[:0]).shape == (0, 3)
