"""Fused containers against the same steps in PyTorch's own layers."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrize

import voxloom as vl
from tests.sparse.reference import assert_same_with_gradients, random_tensor
from voxloom.frameworks.torch import FRAMEWORK
from voxloom.nn import BatchNorm, Linear, ReLU, Residual, Sequential, SparseConv, SparseConvTranspose, SubMConv
from voxloom.runtime.dispatch import Kernel


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Doubling(nn.Module):
    def forward(self, x):
        return 2 * x


def block(inputs, outputs):
    first = Sequential(SubMConv(inputs, outputs, ndim=2), BatchNorm(outputs), ReLU())
    body = Sequential(first, SubMConv(outputs, outputs, bias=False, ndim=2), nn.BatchNorm1d(outputs))
    shortcut = None if inputs == outputs else Sequential(Linear(inputs, outputs), BatchNorm(outputs))
    return Sequential(Residual(body, shortcut), nn.ReLU(inplace=True))


def randomized(network, device="cpu"):
    for module in network.modules():
        if isinstance(module, nn.BatchNorm1d):
            for array in (module.weight, module.bias, module.running_mean, module.running_var):
                array.data.uniform_(0.5, 1.5)
    return network.to(device).double()


def by_hand(layer, x):
    """Each convolution by itself, and everything else by PyTorch."""
    if isinstance(layer, nn.Sequential):
        for child in layer:
            x = by_hand(child, x)
        return x
    if isinstance(layer, Residual):
        return by_hand(layer.body, x) + (x if layer.shortcut is None else by_hand(layer.shortcut, x))
    if isinstance(layer, SubMConv | SparseConv | Doubling):
        return layer(x)
    return x.with_features(layer(x.features))


@pytest.mark.parametrize("training", [False, True])
def test_fused_equals_by_hand(device, training):
    down = [Sequential(SparseConv(3, 3, size, stride=2, ndim=2), BatchNorm(3)) for size in (2, 1)]
    layers = block(2, 3), Doubling(), block(3, 3), nn.Sequential(nn.GELU()), BatchNorm(3), Residual(*down), ReLU()
    network = randomized(Sequential(*layers, Linear(3, 2)), device).train(training)
    x, twin = random_tensor(np.random.default_rng(0), (6, 6), 2, device), copy.deepcopy(network)
    assert_same_with_gradients(network(x).features, by_hand(twin, x).features, (x.features,), 1e-8)
    with torch.no_grad():
        torch.testing.assert_close(network(x).features, by_hand(twin, x).features)
    torch.testing.assert_close(network.state_dict(), twin.state_dict())


def test_a_block_takes_one_kernel_for_each_convolution(monkeypatch):
    x, network = random_tensor(np.random.default_rng(0), (6, 6), 2, "cpu"), randomized(block(2, 3)).eval()
    up = randomized(Sequential(Sequential(SparseConvTranspose(3, 3, 2, stride=2, ndim=2), BatchNorm(3)), ReLU())).eval()
    kernels, call = [], Kernel.__call__
    monkeypatch.setattr(
        Kernel, "__call__", lambda k, *args, **options: kernels.append(k.name) or call(k, *args, **options)
    )
    with torch.no_grad(), torch.profiler.profile() as profile:
        assert up(vl.sparse_pool(network(x), 2), onto=x).sites is x.sites
    assert kernels.count("conv") == 4
    assert not {event.key for event in profile.key_averages()} & {"aten::batch_norm", "aten::relu", "aten::add"}


@pytest.mark.parametrize("norm", [BatchNorm(2), nn.BatchNorm1d(2), nn.SyncBatchNorm(2)], ids=lambda n: type(n).__name__)
def test_a_norm_with_hooks_is_called_and_sees_no_padding(norm):
    x, seen = random_tensor(np.random.default_rng(0), (6, 6), 2, "cpu"), []
    norm.double().register_forward_hook(lambda module, inputs, output: seen.append(getattr(output, "features", output)))
    y, expected = Sequential(norm, ReLU())(x.pad(99)), nn.functional.batch_norm(x.features, None, None, training=True)
    torch.testing.assert_close((seen[0][: len(expected)], y.features[: len(expected)]), (expected, expected.relu()))


def test_a_norm_inside_a_dense_layer_sees_no_padding():
    x = random_tensor(np.random.default_rng(0), (6, 6), 2, "cpu")
    dense = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)).double()
    torch.testing.assert_close(Sequential(dense)(x.pad(99)).features[: len(x.sites)], dense(x.features))


def test_a_wrapper_is_given_what_the_layer_inside_it_takes():
    x = random_tensor(np.random.default_rng(0), (6, 6), 2, "cpu")
    net, linear = vl.nn.SparseUNet(2, 2, channels=(2, 2), ndim=2).double(), nn.Linear(2, 2).double()
    parametrize.register_parametrization(linear, "weight", Doubling())
    expected = linear(net(x).features)
    net.encoder[0][0] = checkpoint_wrapper(net.encoder[0][0])
    torch.testing.assert_close(Sequential(net, checkpoint_wrapper(linear))(x).features, expected)


class Negating:
    def forward(self, x):
        return -super().forward(x)


class NegatedByMixin(Negating, SubMConv):
    pass


class Negated(SubMConv):
    def forward(self, x):
        return -super().forward(x)


@pytest.mark.parametrize("kind", [Negated, NegatedByMixin])
def test_a_subclass_keeps_its_own_forward(kind):
    x, layer = random_tensor(np.random.default_rng(0), (6, 6), 2, "cpu"), kind(2, 2, ndim=2).double()
    expected = -vl.subm_conv(x, layer.weight, layer.bias).features
    torch.testing.assert_close(Sequential(layer, ReLU())(x).features, expected.relu())


def test_bad_input():
    x = random_tensor(np.random.default_rng(0), (6, 6), 2, "cpu")
    for layer in BatchNorm(3), Linear(3, 3):
        with pytest.raises(ValueError, match="2 channels"):
            layer(x)
    with pytest.raises(ValueError, match="channels and types"), torch.no_grad():
        Residual(SubMConv(2, 3, ndim=2).double())(x)
    with pytest.raises(TypeError, match="body is of type list"):
        Residual([ReLU()])


@pytest.mark.parametrize("device", ["triton"], indirect=True)
@pytest.mark.parametrize("second", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_training_step_has_the_gradients_of_its_parts(device, second):
    down = Sequential(SparseConv(3, 2, 2, stride=2, ndim=2), BatchNorm(2)), SubMConv(2, 2, 1, ndim=2)
    network = randomized(Sequential(block(2, 3), *down), device)
    x, twin = random_tensor(np.random.default_rng(0), (5, 4), 2, device), copy.deepcopy(network)

    def gradients(y, module):
        leaves = x.features, *module.parameters()
        first = torch.autograd.grad(y.features.sin().sum(), leaves, create_graph=second)
        return torch.autograd.grad(sum(each.square().sum() for each in first), leaves) if second else first

    ours = gradients(network(x), network)
    with mock.patch.object(FRAMEWORK, "launches_eagerly", return_value=False):  # PyTorch's norms, around `conv`
        torch.testing.assert_close(ours, gradients(by_hand(twin, x), twin))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_mixed_precision_gives_gradients_in_the_parameters_own_type(dtype):
    network, x = randomized(block(8, 16), "cuda"), random_tensor(np.random.default_rng(0), (40, 40), 8, "cuda")
    exact = torch.autograd.grad(by_hand(network, x).features.square().sum(), [*network.parameters()])
    with torch.autocast("cuda", dtype):
        y = network.float()(x.to(torch.float32)).features
    ours = torch.autograd.grad(y.float().square().sum(), [*network.parameters()])
    assert (y.dtype, {each.dtype for each in ours}) == (dtype, {torch.float32})
    ours, exact = (torch.cat([each.flatten() for each in gradients]) for gradients in (ours, exact))
    assert (ours - exact).norm() < 0.05 * exact.norm()


@pytest.mark.slow
def test_a_checkpointed_block_has_the_same_gradients(device):
    network, x = randomized(block(2, 3), device), random_tensor(np.random.default_rng(0), (5, 4), 2, device)
    results = checkpoint_wrapper(network)(x).features, by_hand(network, x).features
    assert_same_with_gradients(*results, (x.features, network[0].body[1].weight), 1e-8)
