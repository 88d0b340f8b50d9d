"""Pooling against dense PyTorch, and its corner cases."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import voxloom as vl
from tests.sparse.reference import assert_same_with_gradients, line, pick, random_tensor, scatter


@pytest.mark.parametrize(("kernel", "stride", "padding", "dilation"), [(2, None, 0, 1), (3, 2, 1, 1), (2, 1, 1, 2)])
def test_equals_dense(device, kernel, stride, padding, dilation):
    x = random_tensor(np.random.default_rng(0), (6, 5, 4), 3, device)
    options = {"stride": stride or kernel, "padding": padding, "dilation": dilation}
    stored, box = scatter(x, torch.ones_like(x.features)), x.features.new_ones(3, 1, kernel, kernel, kernel)
    references = {
        "max": lambda: functional.max_pool3d(scatter(x).masked_fill(stored == 0, -torch.inf), kernel, **options),
        "sum": lambda: functional.conv3d(scatter(x), box, groups=3, **options),
        "mean": lambda: references["sum"]() / functional.conv3d(stored, box, groups=3, **options).clamp(min=1),
    }
    for reduce, reference in references.items():
        y = vl.sparse_pool(x, kernel, stride=stride, padding=padding, dilation=dilation, reduce=reduce)
        assert_same_with_gradients(y.features, pick(reference(), y), (x.features,))


def test_only_stored_sites_count(device):
    x = line([0, 1, 2], [-3, -1, -1], device)
    y = vl.sparse_pool(x, 4)
    y.features.sum().backward()
    assert y.features.item() == -1 and x.features.grad.ravel().tolist() == [0, 1, 0]
    assert vl.sparse_pool(x, 4, reduce="mean").features.item() == pytest.approx(-5 / 3)


@pytest.mark.parametrize("reduce", ["max", "mean", "sum"])
def test_nan_and_unreached_sites(device, reduce):
    x, onto = line([0, 1, 2], [1, float("nan"), 3], device), line([1, 9, 0], [0, 0, 0], device)
    torch.testing.assert_close(
        vl.sparse_pool(x, 2, onto=onto, reduce=reduce).features.ravel().cpu(),
        torch.tensor([3, 0, torch.nan]),
        equal_nan=True,
    )


@pytest.mark.parametrize("reduce", ["max", "mean", "sum"])
def test_no_sites(device, reduce):
    x = line([], [], device)
    y = vl.sparse_pool(x, 2, reduce=reduce).features
    y.sum().backward()
    assert y.shape == x.features.grad.shape == (0, 1)
    assert vl.global_pool(x, reduce=reduce).tolist() == [[0]]
    assert vl.sparse_pool(x, 2, reduce=reduce, onto=line([3], [1], device)).features.tolist() == [[0]]


@pytest.mark.parametrize("reduce", ["max", "mean", "sum"])
def test_gradcheck(device, reduce):
    x = random_tensor(np.random.default_rng(0), (5, 4), 2, device)

    def pool(features):
        pooled = vl.sparse_pool(x.with_features(features**3), 3, stride=2, reduce=reduce)
        return vl.global_pool(pooled, reduce=reduce) ** 2

    assert torch.autograd.gradcheck(pool, (x.features,), fast_mode=True)
    assert torch.autograd.gradgradcheck(pool, (x.features,), fast_mode=True)


@pytest.mark.parametrize(("reduce", "expected"), [("max", [5, 0, -1]), ("mean", [5, 0, -2]), ("sum", [5, 0, -4])])
def test_global_pool_skips_padding_and_empty_clouds(device, reduce, expected):
    x = line([0, 0, 1, 0], [-1, 5, -3, 99], device, batch=torch.tensor([2, 0, 2, -1], device=device))
    assert vl.global_pool(x, reduce=reduce).ravel().tolist() == expected
