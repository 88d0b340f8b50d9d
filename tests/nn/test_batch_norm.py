"""The fused batch norm against PyTorch's own, in float64."""

import copy

import pytest
import torch

from voxloom.nn._batch_norm import batch_norm_act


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
    for ours, exact in zip(outcome(batch_norm_act, x, norm, residual, relu, g), expected, strict=True):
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

    torch.testing.assert_close(second_order(batch_norm_act), second_order(plain))


@pytest.mark.parametrize("options", [{"affine": False}, {"momentum": None}, {"track_running_stats": False}])
def test_unusual_layers(device, options):
    assert_matches(torch.randn(20, 4, device=device), layer(4, device, **options), None, True, 1e-5)


def test_layers_whose_buffers_were_replaced(device):
    strided, uncounted, counted_on_the_host = (layer(4, device) for _ in range(3))
    strided.running_var = torch.rand(8, device=device)[::2]
    uncounted.num_batches_tracked, counted_on_the_host.num_batches_tracked = None, torch.tensor(5)
    for norm in (strided, uncounted, counted_on_the_host):
        assert_matches(torch.randn(20, 4, device=device), norm, None, True, 1e-5)


def test_hooks_run_and_one_row_is_refused(device):
    norm, seen = layer(4, device), []
    with pytest.raises(ValueError, match="more than 1 value"):
        batch_norm_act(torch.randn(1, 4, device=device), norm)
    norm.register_forward_hook(lambda *_: seen.append(True))
    batch_norm_act(torch.randn(5, 4, device=device), norm)
    assert seen == [True]


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "dtype"), [(96, torch.float16), (256, torch.bfloat16)])
def test_half_features_with_float32_parameters(channels, dtype):
    x, residual = torch.randn(2, 100_003, channels, device="cuda").to(dtype)
    norm = layer(channels, "cuda")
    assert_matches(x, norm, residual, True, 5e-3)
    assert_matches(x, norm, None, True, 5e-3)
    first, second = (outcome(batch_norm_act, x, copy.deepcopy(norm), residual, True, x) for _ in range(2))
    assert all(a.equal(b) for a, b in zip(first, second))


def test_what_a_hook_keeps_is_not_overwritten():
    norm, kept, x = layer(4, "cpu"), [], torch.randn(50, 4)
    norm.register_forward_hook(lambda module, inputs, output: kept.append(output))
    batch_norm_act(x, norm, torch.ones(50, 4), True)
    torch.testing.assert_close(kept[0], torch.nn.functional.batch_norm(x, None, None, norm.weight, norm.bias, True))
