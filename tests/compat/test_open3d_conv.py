"""Open3D's convolution layers and list operators on both back ends, against values worked out by hand."""

import pytest
import torch

import voxloom.compat.open3d.ml.torch as ml3d


def on_x_axis(device, *places):
    return torch.tensor([[place, 0.0, 0.0] for place in places], device=device).reshape(-1, 3)


def layer_along_x(kind, weights, device, **options):
    """One channel, with these weights along x wherever y and z fall."""
    layer = kind(1, 1, [len(weights)] * 3, **options)
    layer.kernel.data[:] = torch.tensor(weights).reshape(-1, 1, 1)
    return layer.to(device)


def test_off_grid_points_snap_and_share_taps(device):
    layer, x = (
        layer_along_x(ml3d.layers.SparseConv, [1, 2, 3], device),
        torch.tensor([[1.0], [10], [100]], device=device),
    )
    y = layer(x, on_x_axis(device, 0.4, 0.6, -0.7), on_x_axis(device, 0, 9), 0.5)
    y.sum().backward()
    assert y.flatten().tolist() == [133, 0]
    assert sorted(layer.nns.neighbors_index.tolist()) == [0, 1, 2]
    assert layer.nns.neighbors_row_splits.tolist() == [0, 3, 3]
    assert layer.kernel.grad[1, 1].flatten().tolist() == [100, 0, 11]


def test_a_batched_transpose_normalises_each_input(device):
    layer = layer_along_x(ml3d.layers.SparseConvTranspose, [2, 6], device, normalize=True)
    rows = torch.tensor([[1.0], [10]], device=device), on_x_axis(device, 0, 0), on_x_axis(device, 0, 1, 1)
    y = layer(*(ml3d.classes.RaggedTensor.from_row_splits(x, [0, len(x) - 1, len(x)]) for x in rows), torch.tensor(1.0))
    assert [item.flatten().tolist() for item in y] == [[1, 3], [60]]
    assert layer.nns_inp.neighbors_row_splits.tolist() == [0, 2, 3]


def test_no_inputs_or_no_outputs(device):
    layer, point, none = ml3d.layers.SparseConv(1, 2, [3] * 3).to(device), on_x_axis(device, 0), on_x_axis(device)
    assert layer(point[:, :1], point, none, 1.0).shape == (0, 2)
    assert layer(none[:, :1], none, point, 1.0).tolist() == [[0, 0]]


def test_a_transpose_divides_by_subnormal_sums(device):
    one, none = torch.ones(1, 1, 1, device=device), torch.empty(0)
    zero, splits, faint = (torch.tensor(x, device=device) for x in ([0], [0, 1], [2**-140]))
    y = ml3d.ops.sparse_conv_transpose(one, none, 3 * one[0], zero, 2 * faint, splits, zero, zero, faint, splits, True)
    assert y.item() == 1.5


def test_list_operators(device):
    index, splits, values = (torch.tensor(x, device=device) for x in ([2, 0, 2], [0, 2, 2, 3], [1.0, 10, 100]))
    inverted = ml3d.ops.invert_neighbors_list(4, index, splits, values)
    assert [x.tolist() for x in inverted] == [[0, 0, 2], [0, 1, 1, 3, 3], [10, 1, 100]]
    assert ml3d.ops.reduce_subarrays_sum(values, splits).tolist() == [11, 0, 100]


def test_bad_arguments_are_refused():
    layer, points = ml3d.layers.SparseConv(3, 2, [3] * 3), on_x_axis("cpu", 0, 1)
    one, two = (ml3d.classes.RaggedTensor.from_row_splits(points, splits) for splits in ([0, 2], [0, 1, 2]))
    for arguments, message in (
        *(((points, points, points, size), "voxel_size") for size in (0.0, 1e-44, 1e39, torch.nan, None)),
        ((points, points, points, torch.ones(3)), "voxel_size"),
        ((points[:1], points, points, 1.0), "inp_features has 1 rows"),
        ((one, one, two, 1.0), "numbers of clouds"),
    ):
        with pytest.raises(ValueError, match=message):
            layer(*arguments)
    with pytest.raises(TypeError, match="all or none"):
        layer(one, points, points, 1.0)
    with pytest.raises(ValueError, match="offset"):
        ml3d.layers.SparseConv(3, 2, [3] * 3, offset=torch.full((3,), torch.nan))(points, points, points, 1.0)
    with pytest.raises(TypeError, match="inp_neighbors_attributes"):
        ml3d.ops.invert_neighbors_list(1, torch.tensor([0]), torch.tensor([0, 1]), None)
    with pytest.raises(ValueError, match="no cube"):
        ml3d.layers.SparseConv(1, 1, [3, 3, 1])


@pytest.mark.parametrize("caught", [RuntimeError, ValueError])
def test_bad_row_splits_raise_what_programs_for_open3d_catch(caught):
    with pytest.raises(caught, match="row_splits"):
        ml3d.classes.RaggedTensor.from_row_splits([1, 2], [0, 3])
    with pytest.raises(caught, match="row splits"):
        ml3d.ops.reduce_subarrays_sum(torch.ones(2), torch.tensor([0, 3]))
    with pytest.raises(caught, match="invalid shape"):
        ml3d.ops.invert_neighbors_list(1, torch.tensor([0]), torch.tensor([[0, 1]]), torch.empty(0))
