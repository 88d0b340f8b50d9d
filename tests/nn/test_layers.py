"""The layers and the U-Net against dense PyTorch."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.utils import prune

import voxloom as vl
from tests.sparse.reference import assert_same_with_gradients, pick, random_tensor, scatter


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def dense_unet(net, x):
    """The same network on a full 2-D grid, masked to the occupied cells of each level."""

    def unit(module, grid, mask, residual=0):
        layer, norm = module.conv, copy.deepcopy(module.norm)
        if isinstance(layer, vl.nn.SparseConvTranspose):
            grid = functional.conv_transpose2d(grid, layer.weight.permute(2, 3, 0, 1), stride=2)
        else:
            grid = functional.conv2d(
                grid, layer.weight.permute(3, 2, 0, 1), layer.bias, layer.stride, layer.padding, layer.dilation
            )
        cells = grid.movedim(1, -1)
        statistics = norm.running_mean, norm.running_var, module.norm.weight, module.norm.bias
        normed = functional.batch_norm(cells[mask], *statistics, training=norm.training)
        grid = torch.zeros_like(cells).index_put((mask,), normed).movedim(-1, 1) + residual
        return grid.relu() if hasattr(module, "act") else grid

    def stage(blocks, grid, mask):
        for block in blocks:
            shortcut = grid if block.shortcut is None else unit(block.shortcut, grid, mask)
            grid = unit(block.second, unit(block.first, grid, mask), mask, shortcut).relu()
        return grid

    grid, mask, skips = scatter(x), scatter(x, torch.ones_like(x.features))[:, 0] > 0, []
    for module in net.stem:
        grid = unit(module, grid, mask)
    for module, blocks in zip(net.down, net.encoder):
        skips.append((grid, mask))
        mask = functional.max_pool2d(mask.double(), 2) > 0
        grid = stage(blocks, unit(module, grid, mask), mask)
    for module, blocks in zip(net.up, net.decoder):
        skip, mask = skips.pop()
        grid = stage(blocks, torch.cat([unit(module, grid, mask), skip], 1), mask)
    return net.head(pick(grid, x))


def small_unet(device):
    return vl.nn.SparseUNet(2, 3, channels=(4, 6, 6), up_channels=(5, 3), ndim=2).to(device).double()


def test_unet_equals_dense(device):
    x, net = random_tensor(np.random.default_rng(0), (8, 8), 2, device), small_unet(device)
    assert_same_with_gradients(net(x).features, dense_unet(net, x), (x.features, *net.parameters()), 1e-8)
    net.eval()
    with torch.no_grad():
        torch.testing.assert_close(net(x).features, dense_unet(net, x))


def test_padding_changes_neither_outputs_nor_statistics(device):
    x, net = random_tensor(np.random.default_rng(0), (8, 8), 2, device), small_unet(device)
    net.stem[1].norm = torch.nn.BatchNorm1d(4, affine=False, track_running_stats=False).eval()
    twin, rows = copy.deepcopy(net), len(x.features)
    sites = vl.Sites(functional.pad(x.coords, (0, 0, 0, 9)), batch=functional.pad(x.batch, (0, 9), value=-1))
    padded = vl.SparseTensor(functional.pad(x.features, (0, 0, 0, 9), value=7), twin.plan(sites, capacities=(40, 12)))
    assert_same_with_gradients(twin(padded).features[:rows], net(x).features, (x.features,), 1e-8)
    torch.testing.assert_close(twin.state_dict(), net.state_dict())


@pytest.mark.parametrize("rows", [0, 1])
def test_unet_trains_on_next_to_nothing(rows):
    net = small_unet("cpu")
    net(vl.SparseTensor(torch.ones(rows, 2).double(), torch.zeros(rows, 2).int())).features.sum().backward()
    assert all(p.grad.isfinite().all() for p in net.parameters())
    assert all(buffer.isfinite().all() for buffer in net.buffers())


def test_layers_equal_their_dense_counterparts():
    x = random_tensor(np.random.default_rng(0), (8, 6), 4, "cpu")
    near = vl.nn.SubMConv(4, 6, (3, 1), dilation=2, groups=2).double()
    expected = functional.conv2d(scatter(x), near.weight.permute(3, 2, 0, 1), near.bias, 1, "same", 2, 2)
    torch.testing.assert_close(near(x).features, pick(expected, x))
    down = vl.nn.SparseConv(4, 5, 3, stride=2, padding=1, ndim=2).double()
    y = down(x)
    torch.testing.assert_close(
        y.features, pick(functional.conv2d(scatter(x), down.weight.permute(3, 2, 0, 1), down.bias, 2, 1), y)
    )
    up = vl.nn.SparseConvTranspose(5, 2, 3, stride=2, padding=1, output_padding=1, ndim=2).double()
    expected = functional.conv_transpose2d(scatter(y), up.weight.permute(2, 3, 0, 1), up.bias, 2, 1, 1)
    for z in (up(y), up(y, onto=x)):
        torch.testing.assert_close(z.features, pick(expected, z))


def test_pooling_layers():
    x = vl.SparseTensor(torch.tensor([[1.0], [3.0]]), torch.tensor([[0, 0], [1, 1]]))
    assert vl.nn.SparseMaxPool(2)(x).features.item() == 3
    assert vl.nn.SparseAvgPool(2)(x).features.item() == 2


def test_bad_layers():
    with pytest.raises(ValueError, match="groups=4"):
        vl.nn.SubMConv(6, 8, groups=4)
    with pytest.raises(ValueError, match="entries"):
        vl.nn.SubMConv(20_000, 20_000)
    with pytest.raises(ValueError, match="up_channels"):
        vl.nn.SparseUNet(1, 1, channels=(4, 8), up_channels=(4, 4))
    x = vl.SparseTensor(torch.ones(1, 2), torch.zeros(1, 2).int())
    with pytest.raises(ValueError, match="2 axes"):
        vl.nn.SparseUNet(2, 1)(x)
    with pytest.raises(ValueError, match="2 channels"):
        vl.nn.SparseUNet(3, 1, ndim=2)(x)
    cloud_first = vl.SparseTensor(torch.ones(1, 2), torch.zeros(1, 4).int())
    for apply in (
        vl.nn.SubMConv(2, 2),
        vl.nn.SparseUNet(2, 1),
        vl.nn.SparseMaxPool((2, 2, 2)),
        lambda x: vl.sparse_conv(x, torch.ones(2, 2, 2, 2, 2)),
    ):
        with pytest.raises(ValueError, match=r"batch=coords\[:, 0\]"):
            apply(cloud_first)
    with pytest.raises(TypeError, match="Pass Sites"):
        vl.nn.SparseUNet(2, 1, ndim=2).plan(x)
    with pytest.raises(ValueError, match="capacities is 9"):
        vl.nn.SparseUNet(2, 1, ndim=2).plan(x.sites, capacities=9)
    with pytest.raises(ValueError, match="kernel_size is 0"):
        vl.nn.SparseMaxPool(0)


@pytest.mark.parametrize("training", [False, True])
def test_an_altered_unet_equals_dense(training):
    x, net = random_tensor(np.random.default_rng(0), (8, 8), 2, "cpu"), small_unet("cpu").train(training)
    prune.random_unstructured(net.stem[0].conv, "weight", 0.5)
    net.stem[0].conv.weight_orig.data *= 3
    net.stem[1].conv = vl.nn.SubMConv(4, 4, 3, dilation=2, bias=False, ndim=2).double()
    net.down[0].conv = vl.nn.SparseConv(4, 4, 2, stride=2, ndim=2).double()
    net.encoder[0][0].first.conv = vl.nn.SubMConv(4, 6, 5, bias=False, ndim=2).double()
    with torch.no_grad():
        torch.testing.assert_close(net(x).features, dense_unet(net, x))
    net.stem[1].conv = vl.nn.SparseConv(4, 4, 3, ndim=2).double()
    with pytest.raises(ValueError, match="replaced"):
        net(x)


@pytest.mark.parametrize("training", [False, True])
def test_hooks_inside_the_unet_see_what_passes(training):
    x, net = random_tensor(np.random.default_rng(0), (8, 8), 2, "cpu"), small_unet("cpu").train(training)
    seen = []
    for module in (net.up[1].conv, net.decoder[1][0].second.norm):
        module.register_forward_hook(lambda module, inputs, output: seen.append(output))
    with torch.no_grad():
        torch.testing.assert_close(net(x).features, dense_unet(copy.deepcopy(net), x))
    assert seen[0].sites is x.sites and seen[1].shape == (len(x.features), 3)


def test_parts_that_no_longer_fit_are_refused(device):
    x, net = random_tensor(np.random.default_rng(0), (8, 8), 2, device), small_unet(device).eval()
    layer = vl.nn.SubMConv(2, 2, 3, ndim=2).to(device).double()
    layer.weight.data = layer.weight.data[:1]
    with pytest.raises(ValueError, match=r"kernel_size is \(3, 3\)"):
        layer(x)
    with pytest.raises(AttributeError):
        layer.dilation = (2, 2)
    net.down[0].conv.to("meta")
    with torch.no_grad(), pytest.raises(ValueError, match="meta"):
        net(x)
    net.stem[0] = vl.nn.SparseUNet(2, 3, channels=(3,), ndim=2).stem[0].to(device).double()
    with torch.no_grad(), pytest.raises(ValueError, match="3 channels"):
        net(x)


def test_training_on_maps_planned_in_inference_mode(device):
    x, layer = random_tensor(np.random.default_rng(0), (5, 5), 2, device), vl.nn.SubMConv(2, 2, ndim=2)
    with torch.inference_mode():
        x.sites.subm_map(3)
    layer.to(device).double()
    expected = functional.conv2d(scatter(x), layer.weight.permute(3, 2, 0, 1), layer.bias, padding=1)
    assert_same_with_gradients(layer(x).features, pick(expected, x), (x.features, layer.weight))
