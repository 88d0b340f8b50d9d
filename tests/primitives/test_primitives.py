"""Each primitive against a dense formula in PyTorch, on random plans."""

from functools import partial

import pytest
import torch

import voxloom as vl
from tests.sparse.reference import assert_same_with_gradients
from voxloom.primitives import CSR, Adjacency, Norm, Taps, conv, gather, sddmm, segment_max, spmm


def random_taps(taps, inputs, outputs, device):
    table = torch.full((taps, outputs), -1, dtype=torch.int32)
    for row in table:
        links = int(torch.randint(min(inputs, outputs) + 1, ()))
        row[torch.randperm(outputs)[:links]] = torch.randperm(inputs)[:links].int()
    return Taps.from_table(table.to(device), torch.empty(inputs, 0, device=device))


def reference_conv(x, weight, table, groups):
    rows = torch.cat([x, x.new_zeros(1, x.shape[1])])[table.long()].unflatten(2, (groups, -1))
    return torch.einsum("tmgi,tigo->mgo", rows, weight.unflatten(2, (groups, -1))).flatten(1)


def random_edges(inputs, outputs, device, fixed):
    """A plan, with the output and the input of each edge. No list repeats a row."""
    lengths = torch.full((outputs,), 3) if fixed else torch.randint(inputs + 1, (outputs,))
    columns = torch.cat([torch.randperm(inputs + 1)[:n] - 1 for n in lengths]).int().to(device)
    splits = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int().to(device)
    lists = CSR(None, columns.view(outputs, 3)) if fixed else CSR(splits, columns)
    rows = torch.arange(outputs).repeat_interleave(lengths).to(device)
    return Adjacency(lists, torch.empty(inputs, 0, device=device)), rows, columns.long()


def leaf(*shape, device, dtype=torch.float64):
    return torch.randn(*shape, dtype=dtype).to(device).requires_grad_()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("cin", "cout", "groups"), [(1, 3, 1), (33, 18, 1), (64, 32, 1), (6, 9, 3), (20, 20, 20)])
def test_conv(device, dtype, cin, cout, groups):
    taps = random_taps(5, 150, 210, device)
    x, weight = leaf(150, cin, device=device, dtype=dtype), leaf(5, cin // groups, cout, device=device, dtype=dtype)
    expected = reference_conv(x, weight, taps.table, groups)
    tolerance = 1e-9 if dtype == torch.float64 else 2e-4
    assert_same_with_gradients(conv(x, weight, taps, groups=groups), expected, (x, weight), tolerance)


def test_conv_over_many_blocks(device, interpreted):
    rows = 700 if interpreted else 9000
    taps = random_taps(3, rows, rows + 1, device)
    x, weight = leaf(rows, 19, device=device), leaf(3, 19, 17, device=device)
    assert_same_with_gradients(conv(x, weight, taps), reference_conv(x, weight, taps.table, 1), (x, weight))


def rectified_problem(cin, cout, rows=600):
    """Features as a ReLU leaves them, whose zeros the CPU skips."""
    x = torch.randn(rows, cin).relu()
    x[1], x[2] = 0, 1
    return x.requires_grad_(), leaf(3, cin, cout, device="cpu", dtype=x.dtype), random_taps(3, rows, rows + 7, "cpu")


@pytest.mark.parametrize(("cin", "cout"), [(64, 64), (65, 96), (79, 192), (96, 128), (200, 64)])
def test_conv_of_rectified_features(cin, cout):
    x, weight, taps = rectified_problem(cin, cout)
    assert_same_with_gradients(conv(x, weight, taps), reference_conv(x, weight, taps.table, 1), (x, weight), 2e-4)


def test_a_zero_feature_hides_no_infinity():
    x, weight, _ = rectified_problem(64, 64)
    taps = Taps.from_table(torch.arange(len(x), dtype=torch.int32).repeat(3, 1), x)
    g = torch.ones(len(x), 64)
    g[1, 5], x.data[3, 9] = torch.inf, torch.nan
    y = conv(x, weight, taps)
    assert y.isnan().all(1).nonzero().tolist() == y.isnan().any(1).nonzero().tolist() == [[3]]
    assert torch.autograd.grad(y, weight, g)[0].isfinite().equal((x.T @ g).isfinite().expand(3, -1, -1))
    weight.data[1, 7, 2] = torch.inf
    assert not conv(x, weight, taps)[:, 2].isfinite().any()


@pytest.mark.parametrize("zeros", [False, True])
def test_conv_gives_the_same_bits_on_any_number_of_threads(zeros, request):
    request.addfinalizer(partial(vl.set_num_threads, vl.get_num_threads()))
    x, weight, taps = rectified_problem(64, 64, 17_000)  # enough for results on huge pages
    x.data += not zeros
    results = []
    for threads in (1, 3):
        vl.set_num_threads(threads)
        y = conv(x, weight, taps)
        results.append((y, *torch.autograd.grad(y, (x, weight), y)))
    assert all(a.equal(b) for a, b in zip(*results))
    torch.testing.assert_close(y, reference_conv(x, weight, taps.table, 1), atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("groups", [1, 8])
def test_last_steps_of_conv(device, groups, tracked):
    taps = random_taps(4, 30, 40, device)
    x, weight, residual = leaf(30, 8, device=device), leaf(4, 8 // groups, 8, device=device), leaf(40, 8, device=device)
    bias, mean, variance, scale, shift = torch.rand(5, 8, dtype=torch.float64).to(device)
    with torch.set_grad_enabled(tracked):
        norm = Norm(mean, variance, scale, shift, 0.1)
        y = conv(x, weight, taps, groups=groups, bias=bias, norm=norm, residual=residual, relu=True)
    plain = reference_conv(x, weight, taps.table, groups) + bias
    expected = torch.nn.functional.batch_norm(plain, mean, variance, scale, shift, eps=0.1) + residual
    torch.testing.assert_close(y, expected.relu())


@pytest.mark.parametrize("fixed", [False, True])
def test_spmm_and_sddmm(device, fixed):
    edges, rows, columns = random_edges(300, 12, device, fixed)
    x, g, weights = leaf(300, 5, device=device), leaf(12, 5, device=device), leaf(len(rows), device=device)
    picked = x[columns] * (columns >= 0)[:, None]
    expected = x.new_zeros(12, 5).index_add(0, rows, picked * weights[:, None])
    assert_same_with_gradients(spmm(x, weights, edges), expected, (x, weights))
    picked = x[columns] * (columns >= 0)[:, None]
    assert_same_with_gradients(sddmm(x, g, edges), (picked * g[rows]).sum(1), (x, g))


def test_spmm_divides_by_counts(device):
    edges, rows, columns = random_edges(20, 12, device, False)
    x, counts = leaf(20, 3, device=device), torch.arange(12, dtype=torch.int32, device=device)
    sums = x.new_zeros(12, 3).index_add(0, rows, x[columns] * (columns >= 0)[:, None])
    assert_same_with_gradients(spmm(x, None, edges, counts=counts), sums / counts.clamp(min=1)[:, None], (x,))


def test_gather(device):
    x, rows = leaf(4, 3, device=device), torch.tensor([3, -1, 3, 0], device=device)
    assert_same_with_gradients(gather(x, rows.int()), x[rows] * (rows >= 0)[:, None], (x,))


@pytest.mark.parametrize("smallest", [False, True])
@pytest.mark.parametrize("fixed", [False, True])
def test_maximum(device, fixed, smallest):
    edges, rows, columns = random_edges(9, 25, device, fixed)
    x, real = leaf(9, 11, device=device), columns >= 0
    index, how = rows[real, None].expand(-1, 11), "amin" if smallest else "amax"
    expected = x.new_zeros(25, 11).scatter_reduce(0, index, x[columns[real]], how, include_self=False)
    assert_same_with_gradients(segment_max(x, edges, smallest=smallest), expected, (x,))


@pytest.mark.parametrize("channels", [1, 37])
def test_a_nan_wins_wherever_it_is_listed(device, channels):
    x = torch.tensor([1, torch.nan, 3, -torch.inf], device=device)[:, None].repeat(1, channels)
    columns = torch.tensor([[1, 0, 2], [0, 1, 2], [-1, 2, 1], [-1, 3, -1]], dtype=torch.int32, device=device)
    for smallest in (False, True):
        y = segment_max(x, Adjacency(CSR(None, columns), x), smallest=smallest)
        assert y[:3].isnan().all() and y[3].isneginf().all()


@pytest.mark.parametrize(("every_tie", "expected"), [(False, [0, 1, 0]), (True, [0, 1, 1])])
def test_tied_maxima(device, every_tie, expected):
    x = torch.tensor([[-3.0], [-1], [-1]], device=device, requires_grad=True)
    edges = Adjacency(CSR(None, torch.tensor([[2, 0, 1]], dtype=torch.int32, device=device)), x)
    y = segment_max(x, edges, every_tie=every_tie)
    y.sum().backward()
    assert y.item() == -1 and x.grad.ravel().tolist() == expected


@pytest.mark.parametrize("device", ["numba", pytest.param("triton", marks=pytest.mark.slow)], indirect=True)
def test_derivatives_of_every_order(device):
    taps, (edges, rows, _) = random_taps(3, 5, 6, device), random_edges(6, 4, device, False)

    def chain(x, weight, weights):
        y = conv(x, weight, taps, groups=2)
        return spmm(y, weights, edges) * segment_max(y + torch.arange(6, device=device)[:, None] / 7, edges)

    inputs = leaf(5, 4, device=device), leaf(3, 2, 2, device=device), leaf(len(rows), device=device)
    assert torch.autograd.gradcheck(chain, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(chain, inputs, fast_mode=True)
