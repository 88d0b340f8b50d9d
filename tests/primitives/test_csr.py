"""The list kernels on lists of very unequal lengths, and in every element type."""

import numpy as np
import pytest
import torch

from voxloom.primitives import CSR, Adjacency, gather, sddmm, segment_max, spmm

INPUTS = 330


def plan(lengths, device, *, fixed=False, spare=0):
    """Random lists without repeats, with holes, and with `spare` entries past the last split."""
    rng = np.random.default_rng(0)
    lists = [np.where(rng.random(n) < 0.1, -1, rng.permutation(INPUTS)[:n]) for n in lengths]
    columns = torch.tensor(np.concatenate([*lists, np.arange(spare)]), dtype=torch.int32, device=device)
    splits = torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=device)
    forward = CSR(None, columns.view(len(lengths), -1)) if fixed else CSR(splits, columns)
    return Adjacency(forward, torch.empty(INPUTS, 0, device=device)), lists


def values(channels, dtype, device):
    """Small whole numbers, so that every type holds them, sums them exactly, and has ties."""
    return torch.tensor(np.random.default_rng(1).integers(-2, 3, (INPUTS, channels)), device=device).to(dtype)


def per_list(function, x, lists):
    x = x.detach().cpu().double().numpy()
    return np.array([function(x[rows[rows >= 0]], axis=0) if (rows >= 0).any() else 0 * x[0] for rows in lists])


def assert_equal(tensor, expected):
    np.testing.assert_array_equal(tensor.detach().cpu().double().numpy(), expected)


UNEVEN = [0, 1, 63, 64, 0, 129, 2, 300, 0]
PLANS = {
    "uneven": {"lengths": UNEVEN, "spare": 70},
    "long": {"lengths": [330, 270]},
    "wide": {"lengths": [150] * 3, "fixed": True},
}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int32", "int64"])
def test_types(device, interpreted, dtype):
    if interpreted and dtype == "bfloat16":
        pytest.skip("the interpreter has no bfloat16")
    edges, lists = plan([0, 140, 2], device)
    x = values(5, getattr(torch, dtype), device)
    results = {
        np.sum: spmm(x, None, edges),
        np.max: segment_max(x, edges),
        np.min: segment_max(x, edges, smallest=True),
    }
    for function, y in results.items():
        assert y.dtype == x.dtype
        assert_equal(y, per_list(function, x, lists))


def test_int64_keeps_every_bit(device):
    x = torch.tensor([[2**62 + 1], [2**62 + 2], [-(2**63)]], device=device)
    edges = Adjacency(CSR(None, torch.tensor([[0, 1], [2, -1]], dtype=torch.int32, device=device)), x)
    assert segment_max(x, edges).tolist() == [[2**62 + 2], [-(2**63)]]
    assert gather(x, edges.forward.columns[0]).tolist() == [[2**62 + 1], [2**62 + 2]]


@pytest.mark.parametrize(("name", "channels"), [("uneven", 3), ("uneven", 33), ("long", 130), ("wide", 8)])
def test_weighted_sums_and_their_gradients(device, interpreted, name, channels):
    edges, lists = plan(device=device, **PLANS[name])
    x = values(channels, torch.float32, device).requires_grad_()
    matrix = np.zeros((len(lists), INPUTS))
    weights = np.arange(edges.forward.columns.numel()) % 3 - 1.0
    rows, columns = np.repeat(np.arange(len(lists)), [len(rows) for rows in lists]), np.concatenate(lists)
    real = np.flatnonzero(columns >= 0)
    matrix[rows[real], columns[real]] = weights[real]
    y = spmm(x, torch.tensor(weights, dtype=torch.float32, device=device), edges)
    g, plain = x[: len(lists)].detach(), x.detach().cpu().numpy()
    assert_equal(y, matrix @ plain)
    if not interpreted or channels < 10:
        assert_equal(torch.autograd.grad(y, x, g)[0], matrix.T @ plain[: len(lists)])
    dots = np.zeros(len(weights))
    dots[real] = (plain[columns[real]] * plain[rows[real]]).sum(1)
    assert_equal(sddmm(x.detach(), g, edges), dots)


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize("every_tie", [False, True])
def test_gradients_of_tied_maxima(device, name, every_tie):
    edges, lists = plan(device=device, **PLANS[name])
    x = values(2, torch.float32, device).requires_grad_()
    y = segment_max(x, edges, every_tie=every_tie)
    plain, expected = x.detach().cpu().numpy(), np.zeros(x.shape)
    for rows in (np.sort(rows[rows >= 0]) for rows in lists if (rows >= 0).any()):
        for c in range(2):
            tied = rows[plain[rows, c] == plain[rows, c].max()]
            expected[tied if every_tie else tied[0], c] += 1
    assert_equal(y, per_list(np.max, x, lists))
    assert_equal(torch.autograd.grad(y.sum(), x)[0], expected)


def test_nan_and_infinity_reach_only_the_lists_that_hold_them(device):
    edges, lists = plan(UNEVEN, device)
    x = values(2, torch.float32, device)
    x[lists[7][150:200].max(), 0], x[1:, 1] = torch.nan, -torch.inf
    assert_equal(segment_max(x, edges), per_list(np.max, x, lists))
    assert_equal(spmm(x, None, edges), per_list(np.sum, x, lists))


def test_a_long_list_of_holes_is_empty(device):
    columns = torch.full((2, 200), -1, dtype=torch.int32, device=device)
    columns[1, 100] = 0
    x = torch.tensor([[-5.0]], device=device)
    assert segment_max(x, Adjacency(CSR(None, columns), x)).tolist() == [[0], [-5]]


@pytest.mark.parametrize("name", PLANS)
def test_reversed_lists(device, name):
    edges, lists = plan(device=device, **PLANS[name])
    splits, targets, edge_ids = (array.tolist() for array in edges.backward)
    pairs = [(i, j) for i, rows in enumerate(lists) for j in rows]
    expected = sorted((j, slot, i) for slot, (i, j) in enumerate(pairs) if j >= 0)
    assert [(j, edge_ids[e], targets[e]) for j in range(INPUTS) for e in range(splits[j], splits[j + 1])] == expected


@pytest.mark.parametrize(("inputs", "outputs", "channels"), [(0, 0, 2), (0, 3, 2), (3, 0, 2), (3, 3, 0)])
def test_nothing_to_reduce(device, inputs, outputs, channels):
    x = torch.ones(inputs, channels, device=device, requires_grad=True)
    splits = torch.zeros(outputs + 1, dtype=torch.int32, device=device)
    edges = Adjacency(CSR(splits, splits[:0]), x)
    y = spmm(x, None, edges) + segment_max(x, edges)
    assert_equal(y, np.zeros((outputs, channels)))
    assert_equal(torch.autograd.grad(y.sum(), x)[0], np.zeros((inputs, channels)))


@pytest.mark.parametrize("channels", [1, 8])
def test_a_long_sum_keeps_its_precision(device, interpreted, channels):
    count = 3000 if interpreted else 3_000_000
    x = torch.full((1, channels), 0.1, device=device)
    splits = torch.tensor([0, count], dtype=torch.int32, device=device)
    y = spmm(x, None, Adjacency(CSR(splits, splits.new_zeros(count)), x))
    np.testing.assert_allclose(y.cpu(), 0.1 * count, rtol=2e-6)


@pytest.mark.gpu
def test_offsets_past_32_bits():
    rows = 9_000_000
    x = torch.zeros(rows, 256, dtype=torch.float16, device="cuda")
    x[-2:] = torch.tensor([[3.0], [5.0]])
    x.requires_grad_()
    lists = CSR(None, torch.arange(rows, dtype=torch.int32, device="cuda").view(-1, 2))
    for reduce, value, gradient in ((lambda e: spmm(x, None, e), 8, [1, 1]), (lambda e: segment_max(x, e), 5, [0, 1])):
        y = reduce(Adjacency(lists, x))
        assert y[-1].tolist() == [value] * 256
        assert torch.autograd.grad(y, x, torch.ones_like(y))[0][-2:, -1].tolist() == gradient
