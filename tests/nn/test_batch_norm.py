"""The fused batch norm against PyTorch's own, in float64."""

import copy
from functools import partial

import pytest
import torch

from voxloom.nn._normalization import normalize


def fused(x, norm, residual, relu, batch=None):
    return normalize(x, norm, batch, residual, relu)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def layer(channels, device, **options):
    norm = torch.nn.BatchNorm1d(channels, **options)
    for parameter in norm.parameters():
        parameter.data.normal_()
    return norm.to(device)


def plain(x, norm, residual, relu):
    y = norm(x) if residual is None else norm(x) + residual
    return y.relu() if relu else y


def outcome(function, x, norm, residual, relu, g):
    """The result, every gradient, and the layer's state afterwards."""
    x, residual = (tensor if tensor is None else tensor.detach().requires_grad_() for tensor in (x, residual))
    y = function(x, norm, residual, relu)
    leaves = [x, *norm.parameters(), *([] if residual is None else [residual])]
    return y, *torch.autograd.grad(y, leaves, g), *norm.buffers()


def assert_matches(x, norm, residual, relu, tolerance):
    g, wide = torch.randn_like(x), residual if residual is None else residual.double()
    expected = outcome(plain, x.double(), copy.deepcopy(norm).double(), wide, relu, g.double())
    for ours, exact in zip(outcome(fused, x, norm, residual, relu, g), expected, strict=True):
        assert (ours - exact).double().norm() <= tolerance * exact.double().norm()


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("with_residual", [False, True])
def test_values_gradients_and_running_statistics(device, with_residual, relu):
    x, residual = torch.randn(2, 150, 10, device=device)
    assert_matches(3 * x + 1, layer(10, device, momentum=0.3), residual if with_residual else None, relu, 1e-5)


def test_a_large_mean_does_not_cancel_the_variance(device):
    assert_matches(torch.randn(300, 3, device=device) + 1000, layer(3, device), None, False, 1e-3)


@pytest.mark.parametrize("with_residual", [False, True])
def test_gradients_of_gradients(device, with_residual):
    norm = layer(3, device).double()
    x, residual, g = (torch.randn(6, 3, dtype=torch.float64, device=device, requires_grad=True) for _ in range(3))

    def second_order(function):
        y = function(x, norm, residual if with_residual else None, True)
        first = torch.autograd.grad(y, (x, norm.weight, norm.bias), g, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), (x, norm.weight, g))

    torch.testing.assert_close(second_order(fused), second_order(plain))


@pytest.mark.parametrize("options", [{"affine": False}, {"momentum": None}, {"track_running_stats": False}])
def test_unusual_layers(device, options):
    assert_matches(torch.randn(20, 4, device=device), layer(4, device, **options), None, True, 1e-5)


def test_layers_whose_buffers_were_replaced(device):
    strided, uncounted, counted_on_the_host = (layer(4, device) for _ in range(3))
    strided.running_var = torch.rand(8, device=device)[::2]
    uncounted.num_batches_tracked, counted_on_the_host.num_batches_tracked = None, torch.tensor(5)
    for norm in (strided, uncounted, counted_on_the_host):
        assert_matches(torch.randn(20, 4, device=device), norm, None, True, 1e-5)


@pytest.mark.parametrize("with_residual", [False, True])
def test_padding_rows_do_not_count(device, with_residual):
    (x, residual, g), norm = torch.randn(3, 600, 5, device=device), layer(5, device)
    real = torch.rand(600, device=device) < 0.7
    real[:300], residual = False, residual if with_residual else None
    x[~real], batch = torch.nan, real.int() - 1
    expected = outcome(
        plain, x[real], copy.deepcopy(norm), residual if residual is None else residual[real], True, g[real]
    )
    found = outcome(partial(fused, batch=batch), x, norm, residual, True, g)
    assert found[1][~real].eq(0).all()
    torch.testing.assert_close([a[real] if a.shape == x.shape else a for a in found], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("rows", [0, 1])
def test_fewer_than_two_rows_leave_the_running_statistics_alone(device, rows, momentum):
    norm = layer(4, device, momentum=momentum)
    x = torch.ones(rows, 4, device=device)
    y, dx, dw, db, mean, variance, batches = outcome(fused, x, norm, None, False, x)
    assert y.equal(norm.bias.expand(rows, 4)) and not dx.any() and not dw.any() and db.eq(rows).all()
    assert (mean.tolist(), variance.tolist(), batches.item()) == ([0] * 4, [1] * 4, 0)


def test_forward_mode():
    norm = layer(3, "cpu", track_running_stats=False)
    x, residual, *tangents = torch.randn(4, 9, 3)
    found, expected = (
        torch.func.jvp(lambda x, r, f=function: f(x, norm, r, True), (x, residual), tuple(tangents))
        for function in (fused, plain)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "dtype"), [(96, torch.float16), (256, torch.bfloat16)])
def test_half_features_with_float32_parameters(channels, dtype):
    x, residual = torch.randn(2, 100_003, channels, device="cuda").to(dtype)
    norm = layer(channels, "cuda")
    assert_matches(x, norm, residual, True, 5e-3)
    assert_matches(x, norm, None, True, 5e-3)
    first, second = (outcome(fused, x, copy.deepcopy(norm), residual, True, x) for _ in range(2))
    assert all(a.equal(b) for a, b in zip(first, second))
