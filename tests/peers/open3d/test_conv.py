"""Open3D's convolutions and list operators against Open3D itself."""

import numpy as np
import open3d.ml.torch as theirs
import pytest
import torch

import voxloom.compat.open3d.ml.torch as ours
from tests.sparse.test_csr import peak_bytes

NONE = torch.empty(0)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random_call(seed, transposed):
    """Keyword arguments of either operator. Bits of the seed choose the importances and the normalisation."""
    rng = np.random.default_rng(seed)
    kernel, (inputs, outputs) = [(27,), (3, 3, 3), (2, 4)][seed % 3], rng.integers(5, 60, 2).tolist()
    linked = torch.rand(outputs, int(np.prod(kernel))) < 0.3
    linked[1] = False
    taps = torch.where(linked)[1].to(torch.uint8)
    call = {
        "filters": torch.randn(*kernel, *rng.choice([1, 3, 18], 2).tolist(), requires_grad=True),
        "neighbors_index": torch.randint(inputs, taps.shape, dtype=torch.int32),
        "neighbors_kernel_index": taps,
        "neighbors_importance": torch.rand(len(taps)) + 0.1 if seed & 1 else NONE,
        "neighbors_row_splits": torch.nn.functional.pad(linked.sum(1).cumsum(0), (1, 0)),
        "normalize": bool(seed & 2),
    }
    call["inp_features"] = torch.randn(inputs, call["filters"].shape[-2], requires_grad=True)
    if not transposed:
        return call | {"inp_importance": torch.rand(inputs) if seed & 4 else NONE}
    lists = (call[f"neighbors_{name}"] for name in ("index", "row_splits", "importance"))
    index, splits, importance = theirs.ops.invert_neighbors_list(inputs, *lists)
    return call | {
        "out_importance": torch.rand(outputs) if seed & 4 else NONE,
        "inp_neighbors_index": index,
        "inp_neighbors_importance_sum": theirs.ops.reduce_subarrays_sum(importance, splits),
        "inp_neighbors_row_splits": splits,
    }


def with_gradients(y, *inputs):
    return y, *torch.autograd.grad(y.sin().sum(), inputs)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4)


def one_row(index, taps, **changes):
    """A call of `sparse_conv` on features [1, 10], with one output and two taps of weight 1."""
    lists = torch.tensor(index).int(), torch.tensor(taps, dtype=torch.int16), NONE, torch.tensor([0, len(index)])
    names = [f"neighbors_{name}" for name in ("index", "kernel_index", "importance", "row_splits")]
    call = {"filters": torch.ones(2, 1, 1, requires_grad=True), "inp_features": torch.tensor([[1.0], [10.0]])}
    return call | {"inp_importance": NONE} | dict(zip(names, lists)) | changes


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", ["sparse_conv", "sparse_conv_transpose"])
def test_operators(name, seed):
    call = random_call(seed, name.endswith("transpose"))
    actual, expected = (
        with_gradients(getattr(module.ops, name)(**call), call["inp_features"], call["filters"])
        for module in (ours, theirs)
    )
    assert_close(actual, expected)
    call.pop("inp_neighbors_index", None)
    assert_close(
        getattr(ours.ops, f"{name}_backprop_filter")(**call, out_features_gradient=expected[0].cos()), expected[2]
    )


def test_edges_that_share_a_tap_all_reach_the_filter_gradient():
    """Open3D's gradient keeps only the last."""
    call = one_row([0, 1], [0, 0])
    ours.ops.sparse_conv(**call).backward()
    assert call["filters"].grad.flatten().tolist() == [11, 0]


@pytest.mark.parametrize("missing", ["inp_neighbors_importance_sum", "neighbors_importance"])
def test_a_transpose_honours_either_importance_without_the_other(missing):
    """Open3D ignores the one that is given, or crashes. Here the missing one takes its default."""
    call = random_call(3, True)
    counts = call["inp_neighbors_row_splits"].diff().float()
    default = counts if missing.endswith("sum") else torch.ones_like(call[missing])
    actual = with_gradients(ours.ops.sparse_conv_transpose(**call | {missing: NONE}), call["filters"])
    assert_close(actual, with_gradients(theirs.ops.sparse_conv_transpose(**call | {missing: default}), call["filters"]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (one_row([2], [0]), "input rows from 2"),
        (one_row([0], [-1]), "taps from -1"),
        (one_row([0], [0], neighbors_row_splits=torch.tensor([0, 9])), "row splits"),
        (one_row([0], [0], inp_importance=torch.ones(1)), "input importance has 1"),
        (one_row([0], [0], neighbors_importance=torch.ones(2), normalize=True), "edge importance has 2"),
        (one_row([0], [0], max_temp_mem_MB=-1), "max_temp_mem_MB"),
    ],
)
def test_bad_lists_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        ours.ops.sparse_conv(**call)


def test_max_temp_mem_is_honoured():
    edges = torch.arange(400_000)
    lists = (edges % 1000).int(), (edges % 8).byte(), torch.ones(len(edges)), torch.arange(0, len(edges) + 1, 400)
    arguments = torch.ones(8, 64, 4), torch.ones(1000, 64), NONE, *lists
    assert peak_bytes(lambda: ours.ops.sparse_conv(*arguments, max_temp_mem_MB=5), "cpu") < 5 << 20
    assert ours.ops.sparse_conv(*arguments, max_temp_mem_MB=0).eq(400 * 64).all()


@pytest.mark.parametrize("dtype", [None, torch.uint8, torch.int64, torch.float64])
def test_invert_neighbors_list(dtype):
    index, splits = torch.tensor([3, 0, 1, 3, 0, 3]).int(), torch.tensor([0, 2, 2, 5, 6])
    attributes = NONE if dtype is None else torch.arange(12).reshape(6, 2).to(dtype)
    actual, expected = (module.ops.invert_neighbors_list(5, index, splits, attributes) for module in (ours, theirs))
    order = np.lexsort((expected.neighbors_index, np.repeat(range(5), expected.neighbors_row_splits.diff())))
    rows = expected.neighbors_attributes if dtype is None else expected.neighbors_attributes[order]
    assert actual._fields == expected._fields
    torch.testing.assert_close(tuple(actual), (expected.neighbors_index[order], expected.neighbors_row_splits, rows))
    with pytest.raises(ValueError, match="there are 3"):
        ours.ops.invert_neighbors_list(3, index, splits, attributes)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32, torch.float64])
def test_reduce_subarrays_sum(dtype):
    for values, splits in (([1, -2, 5, 9], [0, 3, 3, 4]), ([], [0, 0, 0])):
        arguments = torch.tensor(values, dtype=dtype), torch.tensor(splits)
        torch.testing.assert_close(
            ours.ops.reduce_subarrays_sum(*arguments), theirs.ops.reduce_subarrays_sum(*arguments)
        )
    with pytest.raises(ValueError, match="row splits"):
        ours.ops.reduce_subarrays_sum(torch.ones(2, dtype=dtype), torch.tensor([0, 3]))


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("name", ["SparseConv", "SparseConvTranspose"])
def test_layers(name, seed):
    """On and off the grid, single and batched, with and without importance and normalisation."""
    side, size, on_grid, batched = 1 + seed % 5, [1.0, 0.1, 0.25][seed % 3], seed & 1, seed & 8
    positions = [(torch.randint(-3, 3, (n, 3)) + 0.5 if on_grid else torch.rand(n, 3) * 5) * size for n in (70, 50)]
    options = {"normalize": bool(seed & 2), "activation": torch.tanh, "bias_initializer": torch.nn.init.normal_}
    options["offset"] = torch.tensor([0.3, -0.2, 1.0]) if seed % 7 == 4 else None
    real, mine = (getattr(module.layers, name)(3, 5, [side] * 3, **options) for module in (theirs, ours))
    mine.load_state_dict(real.state_dict())
    features, results = torch.randn(70, 3, requires_grad=True), []
    importance = torch.rand(70 if name == "SparseConv" else 50) if seed & 4 else None
    for module, layer in ((ours, mine), (theirs, real)):
        rows = [features, *positions]
        if batched:
            rows = [module.classes.RaggedTensor.from_row_splits(x, [0, len(x) // 3, len(x)]) for x in rows]
        y = layer(*rows, size, importance)
        results.append(with_gradients(y.values if batched else y, features, layer.kernel, layer.bias))
    assert_close(*results)


def test_ragged_tensors():
    def uses(module):
        x = module.classes.RaggedTensor.from_row_splits([3, 1, 4, 1, 5], [0, 2, 2, 5])
        y = x * x - torch.tensor(1.0)
        y += x
        return len(y), y.shape, y.dtype, y[2].tolist(), [item.tolist() for item in y.to_list()]

    assert uses(ours) == uses(theirs)


@pytest.mark.parametrize("interpolation", ["linear", "linear_border", "nearest_neighbor"])
@pytest.mark.parametrize("mapping", ["ball_to_cube_radial", "ball_to_cube_volume_preserving", "identity"])
@pytest.mark.parametrize(("transposed", "align_corners"), [(False, False), (False, True), (True, False)])
def test_continuous_convolution(transposed, align_corners, mapping, interpolation):
    inputs = torch.rand(40, 3)
    outputs = torch.cat([inputs[:2], torch.rand(20, 3)])
    index, splits, _ = theirs.layers.FixedRadiusSearch()(inputs, outputs, 0.4)
    leaves = torch.randn(2, 3, 4, 2, 3, requires_grad=True), torch.randn(40, 2, requires_grad=True)
    given = {"filters": leaves[0], "inp_features": leaves[1], "inp_positions": inputs, "out_positions": outputs}
    given |= {"neighbors_index": index, "neighbors_row_splits": splits, "neighbors_importance": torch.rand(len(index))}
    given |= {"extents": 0.7 + torch.rand(40, 1) if transposed else torch.tensor([[0.8, 0.7, 0.9]])}
    given |= {"offset": torch.tensor([0.1, -0.2, 0.3]), "normalize": True, "align_corners": align_corners}
    if transposed:
        back = theirs.ops.invert_neighbors_list(40, index, splits, given["neighbors_importance"])
        given |= {"inp_neighbors_index": back[0], "inp_neighbors_row_splits": back[1], "out_importance": torch.rand(22)}
        given["inp_neighbors_importance_sum"] = theirs.ops.reduce_subarrays_sum(back[2], back[1])
    else:
        given["inp_importance"] = torch.rand(40)
    name, gradient, results = "continuous_conv" + "_transpose" * transposed, torch.randn(22, 3), []
    for module in ours, theirs:
        y = getattr(module.ops, name)(**given, coordinate_mapping=mapping, interpolation=interpolation)
        results.append([y, *torch.autograd.grad(y, leaves, gradient)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
