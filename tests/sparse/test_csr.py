"""Convolution over neighbour lists, against a sum over edges in plain PyTorch."""

import re
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch

import voxloom as vl
from voxloom.sparse import csr_blocks


def reference(x, weight, indices, taps, splits, *, point_importance=None, edge_importance=None, normalize=False):
    rows, indices = len(splits) - 1, indices.long()
    owners = torch.arange(rows, device=x.device).repeat_interleave(splits.diff())
    factors = x.new_ones(len(indices)) if edge_importance is None else edge_importance
    if normalize:
        totals = x.new_zeros(rows).index_add(0, owners, factors)
        factors = factors / torch.where(totals == 0, 1, totals)[owners]
    if point_importance is not None:
        factors = factors * point_importance[indices]
    terms = torch.einsum("e,ec,ecd->ed", factors, x[indices], weight.flatten(0, -3)[taps.long()])
    return x.new_zeros(rows, weight.shape[-1]).index_add(0, owners, terms)


def problem(device, lengths, *, inputs=9, kernel=(2, 3), channels=(3, 5), shared=True, dtype=torch.float64):
    """Features, weight, indices, taps and splits. Unless taps are `shared`, a list uses each at most once."""
    rng, count = np.random.default_rng(0), int(np.prod(kernel))
    splits = np.cumsum([0, *lengths])
    turn = np.arange(splits[-1]) % count
    lists = rng.integers(0, inputs, splits[-1]), rng.integers(0, count, splits[-1]) if shared else turn, splits
    floats = rng.normal(size=(inputs, channels[0])), rng.normal(size=(*kernel, *channels))
    operands = [torch.tensor(array, dtype=dtype, device=device, requires_grad=True) for array in floats]
    return [*operands, *(torch.tensor(array, device=device) for array in lists)]


def importances(arrays):
    x, _, indices = arrays[:3]
    sizes = {"point_importance": len(x), "edge_importance": len(indices)}
    return {name: torch.linspace(0.5, 2, size, dtype=x.dtype, device=x.device) for name, size in sizes.items()}


def assert_matches(arrays, options, **cap):
    results = []
    for y in (vl.csr_conv(*arrays, **options, **cap), reference(*arrays, **options)):
        results.append((y, *torch.autograd.grad(y.sin().sum(), arrays[:2])))
    torch.testing.assert_close(*results)


def least_cap(arrays):
    with pytest.raises(ValueError, match="max_scratch_bytes is 1") as error:
        vl.csr_conv(*arrays, max_scratch_bytes=1)
    return int(re.search(r"from (\d+)", str(error.value))[1])


@pytest.mark.parametrize(
    ("shared", "names", "normalize"),
    [
        (False, (), False),
        (True, (), False),
        (False, (), True),
        (True, ("point_importance",), False),
        (True, ("point_importance", "edge_importance"), True),
    ],
)
def test_values_and_gradients(device, shared, names, normalize):
    arrays = problem(device, [0, 3, 6, 1, 0, 5, 0], shared=shared)
    assert_matches(arrays, {name: importances(arrays)[name] for name in names} | {"normalize": normalize})


def test_edges_on_one_tap_add_up_in_the_weight_gradient(device):
    x, weight = torch.tensor([[1.0], [10.0]], device=device), torch.ones(1, 1, 1, device=device, requires_grad=True)
    y = vl.csr_conv(x, weight, *(torch.tensor(values, device=device) for values in ([0, 1], [0, 0], [0, 2])))
    y.backward()
    assert (y.item(), weight.grad.item()) == (11, 11)


def test_subnormal_importances_normalise_like_any_others(device):
    arrays = problem(device, [2, 1], dtype=torch.float32)
    shares = torch.tensor([32.0, 96, 1])
    faint = (shares * 2**-140).to(device)  # as a Gaussian of a long distance gives
    expected = reference(*arrays, edge_importance=shares.to(device), normalize=True)
    torch.testing.assert_close(vl.csr_conv(*arrays, edge_importance=faint, normalize=True), expected)


def test_importances_that_sum_to_zero_divide_by_one():
    lists = np.array([0, 1]), np.array([0, 0]), np.array([0, 2])
    options = {"edge_importance": np.array([1.0, -1.0]), "normalize": True}
    assert vl.csr_conv(np.array([[1.0], [10.0]]), np.ones((1, 1, 1)), *lists, np.array([0.5]), **options) == -8.5


@pytest.mark.parametrize(("lengths", "inputs"), [([], 4), ([0, 0], 4), ([0], 0)])
def test_no_edges_give_zeros_and_zero_gradients(device, lengths, inputs):
    x, weight, *lists = problem(device, lengths, inputs=inputs)
    y = vl.csr_conv(x, weight, *lists, normalize=bool(inputs))
    y.sum().backward()
    assert y.shape == (len(lengths), 5) and not y.any() and not weight.grad.any() and not x.grad.any()


@pytest.mark.parametrize("weighted", [False, True])
def test_blocks_cut_between_and_within_lists(device, interpreted, weighted, monkeypatch):
    """The first lists share no tap, so an unweighted call starts with plain tables and must then change over."""
    monkeypatch.setattr(csr_blocks, "_costs", lambda *sizes: (0, 100, 20))
    monkeypatch.setattr(csr_blocks, "least_scratch", lambda *sizes: 1)
    arrays = problem(device, [2, 0, 6, 3, 25, 0] * (1 if interpreted else 7), shared=False)
    assert_matches(arrays, importances(arrays) | {"normalize": True} if weighted else {}, max_scratch_bytes=640)


def test_second_and_forward_derivatives():
    x, weight, *lists = arrays = problem("cpu", [2, 0, 4], inputs=3, kernel=(2,), channels=(2, 2))

    def function(x, weight):
        return vl.csr_conv(x, weight, *lists, **importances(arrays), normalize=True)

    assert torch.autograd.gradcheck(function, (x, weight), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, (x, weight))


def test_takes_the_lists_of_a_kernel_map():
    x = vl.SparseTensor(np.array([[1.0], [10.0], [100.0]]), np.array([[0], [1], [2]]))
    lists, weight = x.sites.subm_map(3).lists(), np.array([1.0, 2.0, 3.0]).reshape(3, 1, 1)
    assert vl.csr_conv(x.features, weight, lists.indices, lists.taps, lists.splits).tolist() == [[32], [321], [210]]


def test_half_precision(device):
    arrays = problem(device, [4, 6, 2], dtype=torch.float16)
    y = vl.csr_conv(*arrays, normalize=True)
    y.sum().backward()
    expected = reference(arrays[0].float(), arrays[1].float(), *arrays[2:], normalize=True)
    torch.testing.assert_close(y, expected.half(), atol=5e-3, rtol=5e-3)
    assert arrays[1].grad.dtype == torch.float16


@pytest.mark.parametrize(
    ("position", "values", "message"),
    [
        (2, [0, 9, 1], "input rows from 0 to 9"),
        (2, [0, -1, 1], "input rows from -1"),
        (2, [0, 2**32, 1], "input rows from 0 to 4294967296"),
        (3, [0, 6, 1], "taps from 0 to 6"),
        (3, [0, 1], "taps has 2 entries"),
        (4, [1, 2, 3], "from 1 to 3"),
        (4, [0, 2, 4], "from 0 to 4"),
        (4, [0, 7, 3], "fall"),
        (4, [], "are empty"),
    ],
)
def test_bad_lists_are_refused(device, position, values, message):
    arrays = problem(device, [2, 1])
    arrays[position] = torch.tensor(values, dtype=torch.int64, device=device)
    for normalize in (False, True):
        with pytest.raises(ValueError, match=message):
            vl.csr_conv(*arrays, normalize=normalize)


def test_bad_operands_are_refused():
    x, weight, indices, taps, splits = problem("cpu", [2, 1])
    with pytest.raises(TypeError, match="indices has type float32"):
        vl.csr_conv(x, weight, indices.float(), taps, splits)
    with pytest.raises(TypeError, match="splits is of type NoneType"):
        vl.csr_conv(x, weight, indices, taps, None)
    with pytest.raises(ValueError, match="weight has shape"):
        vl.csr_conv(x, weight[0, 0], indices, taps, splits)
    with pytest.raises(ValueError, match="edge_importance has 0 rows"):
        vl.csr_conv(x, weight, indices, taps, splits, edge_importance=x.new_empty(0))


def peak_bytes(job, device):
    """The most memory that a job holds, its result included."""
    job()  # compiles
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        job()
        return torch.cuda.max_memory_allocated() - before
    tracemalloc.start()  # sees what NumPy and Numba allocate
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("lengths", [[9] * 40_000, [360_000]], ids=["short lists", "one long list"])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_scratch_cap_is_kept(where, lengths, weighted):
    sizes = {"inputs": 40_000, "kernel": (27,), "channels": (32, 32), "dtype": torch.float32}
    x, weight, *lists = arrays = problem(where, lengths, shared=False, **sizes)
    options, rows, edges = importances(arrays) | {"normalize": True} if weighted else {}, len(lengths), sum(lengths)
    g, output, reversal = x.new_ones(rows, 32), rows * 33 * 4, edges * (64 if where == "cuda" else 24)
    for cap in (least_cap(arrays), 12 << 20):
        run = partial(vl.csr_conv, **options, max_scratch_bytes=cap)
        assert peak_bytes(partial(run, *arrays), where) <= cap + output
        for y, operand, allowed in (
            (run(x.detach(), weight, *lists), weight, cap),
            (run(x, weight.detach(), *lists), x, cap + x.nbytes + reversal),
        ):
            assert peak_bytes(partial(torch.autograd.grad, y, operand, g, retain_graph=True), where) <= allowed
