"""The spconv drop-in against dense convolution, and the habits of the programs that use it."""

import copy
import gc
import pickle
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import voxloom.compat.spconv.pytorch as spconv
from voxloom.compat.cumm import tensorview
from voxloom.compat.spconv import constants


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def cloud(device, shape=(5, 6), rows=14, channels=3):
    cells = torch.randperm(2 * torch.Size(shape).numel())[:rows]
    indices = torch.stack(torch.unravel_index(cells, (2, *shape))).int().T.to(device)  # not contiguous
    features = torch.randn(rows, channels, device=device, dtype=torch.float64, requires_grad=True)
    return spconv.SparseConvTensor(features, indices, torch.tensor(shape), 2)


def line(device, sites, values, size=8):
    """A 1-D tensor of one channel."""
    indices = torch.tensor([[0, site] for site in sites], dtype=torch.int32, device=device).reshape(-1, 2)
    features = torch.tensor(values, dtype=torch.float32, device=device).reshape(-1, 1).requires_grad_()
    return spconv.SparseConvTensor(features, indices, [size], 1)


def weighted(layer, values, device):
    layer.weight.data = torch.tensor(values, dtype=torch.float32).reshape(layer.weight.shape)
    return layer.to(device)


def densified(x):
    grid = x.features.new_zeros(x.batch_size, *x.spatial_shape, x.features.shape[1])
    return grid.index_put(tuple(x.indices.long().T), x.features).movedim(-1, 1)


def assert_samples(y, dense, inputs):
    expected = dense.movedim(1, -1)[tuple(y.indices.long().T)]
    assert y.spatial_shape == list(dense.shape[2:])
    torch.testing.assert_close(*[(v, *torch.autograd.grad(v.sin().sum(), inputs)) for v in (y.features, expected)])


def test_convolutions_equal_dense_ones(device):
    x = cloud(device)
    subm = spconv.SubMConv2d(3, 4, (3, 5), stride=2, padding=9, dilation=(2, 1))  # stride and padding are ignored
    down, up = spconv.SparseConv2d(3, 4, 3, 2, 1, indice_key="k"), spconv.SparseConvTranspose2d(3, 4, (2, 3), 2, (0, 1))
    inverse = spconv.SparseInverseConv2d(4, 2, 3, "k")
    nn.ModuleList([subm, down, up, inverse]).to(device, torch.float64)
    coarse = down(x)
    coarse = coarse.replace_feature(coarse.features.detach().requires_grad_())
    for layer, given, dense, axes in (
        (subm, x, lambda *a: F.conv2d(*a, 1, 2, (2, 1)), (0, 3, 1, 2)),
        (down, x, lambda *a: F.conv2d(*a, 2, 1), (0, 3, 1, 2)),
        (up, x, lambda *a: F.conv_transpose2d(*a, 2, (0, 1)), (3, 0, 1, 2)),
        (inverse, coarse, lambda *a: F.conv_transpose2d(*a, 2, 1, (0, 1)), (3, 0, 1, 2)),
    ):
        expected = dense(densified(given), layer.weight.permute(axes), layer.bias)
        assert_samples(layer(given), expected, [given.features, *layer.parameters()])
    assert torch.equal(inverse(coarse).indices, x.indices)


def test_a_kernel_of_one_reshapes_its_weight():
    x = spconv.SparseConvTensor(torch.tensor([[1.0, 0]]), torch.zeros(1, 2).int(), [4], 1)
    assert weighted(spconv.SubMConv1d(2, 2, 1, bias=False), [1, 2, 3, 4], "cpu")(x).features.tolist() == [[1, 2]]
    assert weighted(spconv.SparseConv1d(2, 2, 1, 2, bias=False), [1, 2, 3, 4], "cpu")(x).features.tolist() == [[1, 3]]


def test_pools(device):
    x = line(device, [0, 1, 2, 3, 4], [-1, -3, 2, 2, 0])
    y = spconv.SparseMaxPool1d(2)(x)
    y.features.sum().backward()
    assert (y.features.flatten().tolist(), x.features.grad.flatten().tolist()) == ([0, 2, 0], [0, 0, 1, 1, 1])
    with torch.no_grad():
        assert spconv.SparseMaxPool1d(2)(x).features.flatten().tolist() == [0, 2, 0]
    assert spconv.SparseAvgPool1d(4)(x).features.flatten().tolist() == [0, 0]
    assert spconv.SparseAvgPool1d(2)(x).features.flatten().tolist() == [-2, 2, 0]
    repeated = line(device, [1, 1], [-1, -3])
    assert (spconv.SparseGlobalMaxPool()(repeated).item(), spconv.SparseGlobalAvgPool()(repeated).item()) == (-1, -2)


def test_repeated_sites_read_themselves_and_else_the_lowest_row(device):
    x = line(device, [1, 0, 1, 2], [1, 10, 100, 1000])
    subm = weighted(spconv.SubMConv1d(1, 1, 3, bias=False), [1, 2, 3], device)
    y = subm(x).features
    y.sum().backward()
    assert y.flatten().tolist() == [3012, 23, 3210, 2001]
    assert x.features.grad.flatten().tolist() == [6, 4, 2, 8]
    assert subm.weight.grad.flatten().tolist() == [21, 1111, 2001]
    coarse = weighted(spconv.SparseConv1d(1, 1, 2, 2, bias=False, indice_key="k"), [1, 2], device)(x)
    fine = weighted(spconv.SparseInverseConv1d(1, 1, 2, "k", bias=False), [1, -1], device)(coarse).features
    assert (coarse.features.flatten().tolist(), fine.flatten().tolist()) == ([12, 1000], [-12, 12, -12, 1000])
    assert torch.autograd.grad(fine.sum(), x.features)[0].flatten().tolist() == [-2, -1, 0, 1]
    assert x.dense().flatten().tolist()[:3] == [10, 1, 1000]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_edited_indices_are_planned_again(device, mode):
    layer = weighted(spconv.SubMConv1d(1, 1, 3, bias=False), [1, 1, 1], device)
    with mode():
        given = layer(line(device, [0, 1], [0, 1]))
        generated = spconv.SparseMaxPool1d(2)(line(device, [0, 2], [1, 1]))
        for x in (given, generated):
            assert layer(x).features.flatten().tolist() == [2, 2]
            x.indices[:, 1:] *= 2
            assert layer(x).features.flatten().tolist() == [1, 1]


def test_indices_may_be_assigned_while_the_row_counts_differ():
    x, layer = line("cpu", [0], [1]), weighted(spconv.SubMConv1d(1, 1, 3, bias=False), [1, 1, 1], "cpu")
    x = x.replace_feature(torch.ones(2, 1))
    with pytest.raises(ValueError, match="indices has 1 rows"):
        layer(x)
    x.indices = torch.cat([x.indices, x.indices + torch.tensor([0, 1]).int()])
    assert layer(x).features.flatten().tolist() == [2, 2]


def test_keys_go_to_the_output_and_are_checked():
    x = line("cpu", [0, 1, 5], [1, 2, 3])
    y = spconv.SparseSequential(*(spconv.SubMConv1d(1, 1, size, indice_key="a") for size in (3, 1, 3)))(x)
    coarse = spconv.SparseMaxPool1d(2, indice_key="b")(y)
    assert (list(x.indice_dict), list(y.indice_dict), list(coarse.indice_dict)) == ([], ["a"], ["a", "b"])
    assert torch.equal(coarse.find_indice_pair("b").indices, x.indices)
    assert spconv.SparseInverseConv1d(1, 1, 2, "b")(coarse).spatial_shape == [8]
    for layer, given, message in (
        (spconv.SubMConv1d(1, 1, 5, indice_key="a"), y, "kernel size"),
        (spconv.SubMConv1d(1, 1, 3, dilation=2, indice_key="a"), y, "dilation"),
        (spconv.SubMConv1d(1, 1, 3, indice_key="a"), coarse, "Other indices"),
        (spconv.SparseConv1d(1, 1, 3, indice_key="a"), y, "is in use"),
        (spconv.SparseInverseConv1d(1, 1, 3, "a"), y, "names no strided"),
        (spconv.SparseInverseConv1d(1, 1, 2, "c"), coarse, "names no strided"),
        (spconv.SparseInverseConv1d(1, 1, 3, "b"), coarse, "kernel size"),
        (spconv.SparseInverseConv1d(1, 1, 2, "b"), coarse.replace_feature(x.features), "indices has 2 rows"),
    ):
        with pytest.raises(ValueError, match=message):
            layer(given)


def test_bad_input_is_refused(device):
    layer = spconv.SubMConv1d(1, 1, 3).to(device)
    negative = line(device, [0], [1])
    negative.indices[0, 0] = -1
    for x, message in (
        (line(device, [8], [1]), "outside shape"),
        (line(device, [1, 1, -1], [1, 1, 1]), "outside shape"),
        (negative, "batch index -1"),
        (cloud(device, channels=2), "built for 1 channels"),
        (cloud(device, channels=1).replace_feature(torch.ones(14, 1, device=device)), "has 2 axes"),
    ):
        with pytest.raises(ValueError, match=message):
            layer(x)
    with pytest.raises(TypeError, match="float64"):
        layer(cloud(device, (20,), channels=1))
    for other in layer, spconv.SparseMaxPool1d(2), spconv.SparseGlobalAvgPool():
        with pytest.raises(TypeError, match="from the same package"):
            other(torch.ones(1, 1))
        with pytest.raises(ValueError, match="batch index -1"):
            other(negative)
    with pytest.raises(TypeError, match="complex"):
        negative.replace_feature(negative.features * 1j).dense()
    with pytest.raises(ValueError, match="no centre"):
        spconv.SubMConv3d(1, 1, 2)
    with pytest.raises(ValueError, match="replace_feature"):
        negative.features = negative.features


def unit_and_parts(device):
    parts = spconv.SubMConv2d(3, 4, 3), nn.BatchNorm1d(4), nn.ReLU()
    for array in (parts[1].running_mean, parts[1].running_var, parts[1].weight, parts[1].bias):
        array.data.uniform_(0.2, 0.7)
    return spconv.SparseSequential(OrderedDict(conv=parts[0], norm=parts[1]), act=parts[2]).to(device).double(), parts


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("gradients", [False, True])
def test_a_fused_unit_equals_its_parts(device, training, gradients):
    x, (unit, _) = cloud(device), unit_and_parts(device)
    twin = copy.deepcopy(unit.train(training))
    with torch.set_grad_enabled(gradients):
        torch.testing.assert_close(unit(x).features, twin[2](twin[1](twin[0](x).features)))
    torch.testing.assert_close(unit.state_dict(), twin.state_dict())


@pytest.mark.parametrize("position", range(3))
def test_hooks_see_every_step(position):
    x, (unit, parts), seen = cloud("cpu"), unit_and_parts("cpu"), []
    with torch.no_grad():
        expected = unit.eval()(x).features
        parts[position].register_forward_hook(lambda module, *_: seen.append(module))
        torch.testing.assert_close(unit(x).features, expected)
    assert seen == [parts[position]]


def test_no_rows(device):
    layers = spconv.SubMConv1d(1, 2, 3), nn.BatchNorm1d(2), spconv.SparseConv1d(2, 3, 2, 2), spconv.SparseMaxPool1d(2)
    y = spconv.SparseSequential(*layers).to(device)(line(device, [], []))
    y.features.sum().backward()
    assert (y.features.shape, y.indices.shape, y.dense().shape) == ((0, 3), (0, 2), (1, 3, 2))
    assert not layers[0].weight.grad.any()


def test_a_folded_activation_follows_the_added_input():
    x, layer = line("cpu", [0, 4], [-1, 2]), weighted(spconv.SubMConv1d(1, 1, 3, bias=False), [0, 1, 0], "cpu")
    layer.act_type = tensorview.gemm.Activation.ReLU
    assert spconv.SparseSequential(layer)(x).features.flatten().tolist() == [0, 2]
    assert layer(x, line("cpu", [0, 4], [3, -3])).features.flatten().tolist() == [2, 0]
    layer.act_type, layer.act_alpha = tensorview.gemm.Activation.LeakyReLU, 0.5
    assert layer(x).features.flatten().tolist() == [-0.5, 2]


def test_tensor_methods_and_tables():
    x = cloud("cpu")
    assert torch.equal(x.dense(), densified(x))
    assert torch.equal(spconv.SparseConvTensor.from_dense(x.dense(channels_first=False)).dense(), x.dense())
    branches = spconv.ConcatTable().add(spconv.Identity()).add(spconv.SparseReLU())
    assert torch.equal(spconv.SparseSequential(branches, spconv.AddTable())(x).features, x.features + x.features.relu())
    assert spconv.JoinTable()(branches(x)).features.shape == (14, 6)
    other, part = cloud("cpu"), x.select_by_index(torch.tensor([5, 2]))
    assert torch.equal(spconv.tables.AddTableMisaligned()([x, other]).dense(), x.dense() + other.dense())
    assert torch.equal(spconv.functional.sparse_add(part, x).dense(), x.dense() + part.dense())
    assert spconv.functional.sparse_add(part, x).indices is x.indices
    total = x
    total += x.minus()
    assert not total.features.any()


@pytest.mark.parametrize(("layout", "axes"), [("RSCK", (1, 2, 3, 0)), ("RSKC", (1, 2, 0, 3))])
def test_checkpoints_in_older_layouts(monkeypatch, layout, axes):
    saved, loaded = (spconv.SparseConv2d(2, 5, (3, 4), bias=False, record_voxel_count=True) for _ in "ab")
    monkeypatch.setattr(constants, "SAVED_WEIGHT_LAYOUT", layout)
    loaded.load_state_dict({"weight": saved.weight.permute(axes)})
    assert torch.equal(loaded.weight, saved.weight)


def test_layers_are_childless_and_can_be_pickled():
    layer, x = spconv.SparseConv1d(1, 2, 3, record_voxel_count=True), line("cpu", [3], [1])
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x).features, layer(x).features)
    assert not list(layer.children()) and layer.get_max_num_voxels() == 3
    assert (layer.subm, layer.transposed, layer.inverse, layer.ndim, layer.output_padding) == (0, 0, 0, 1, [0])


def test_maps_die_with_their_tensors():
    network = spconv.SparseSequential(
        spconv.SubMConv1d(1, 1, 3, indice_key="a"), spconv.SparseConv1d(1, 1, 2, 2, indice_key="b")
    )
    gc.disable()
    try:
        y = network(line("cpu", [0, 1, 1], [1, 2, 3]))
        tables = [weakref.ref(data._taps.table) for data in y.indice_dict.values()]
        del y
        assert [table() for table in tables] == [None, None]
    finally:
        gc.enable()


@pytest.mark.gpu
def test_autocast_and_mixed_devices():
    x, layer = line("cuda", [0, 1, 1], [1, 2, 3]), spconv.SubMConv1d(1, 8, 3)
    with pytest.raises(ValueError, match="one device"):
        layer(x)
    with torch.autocast("cuda"):
        y = spconv.SparseSequential(layer, spconv.SubMConv1d(8, 8, 1), spconv.SparseConv1d(8, 8, 2, 2)).cuda()(x)
    y.features.sum().backward()
    assert (y.features.dtype, layer.weight.grad.dtype) == (torch.float16, torch.float32)
