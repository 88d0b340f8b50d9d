"""Convolution against dense PyTorch, and its corner cases."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import voxloom as vl
from tests.sparse.reference import assert_same_with_gradients, line, pick, random_tensor, scatter, site_list


def parameters(rng, kernel, cin, cout, device, dtype=torch.float64):
    arrays = rng.normal(size=(*kernel, cin, cout)), rng.normal(size=cout)
    return [torch.from_numpy(array).to(device, dtype).requires_grad_() for array in arrays]


def dense_conv(grid, weight, bias, **options):
    return getattr(functional, f"conv{grid.ndim - 2}d")(grid, weight.movedim((-1, -2), (0, 1)), bias, **options)


def column(*values, device):
    return torch.tensor(values, dtype=torch.float32, device=device).view(-1, 1, 1)


@pytest.mark.parametrize(
    ("kernel", "dilation", "cin", "cout", "groups"),
    [
        ((3, 3, 3), 1, 3, 18, 1),
        ((3, 1, 3), (2, 1, 1), 33, 1, 1),
        ((5, 3), 2, 18, 18, 18),
        ((3,), 1, 4, 12, 4),
        pytest.param((7, 7, 7), 1, 1, 3, 1, marks=pytest.mark.slow),
    ],
)
def test_submanifold_equals_dense(device, interpreted, kernel, dilation, cin, cout, groups):
    rng = np.random.default_rng(0)
    x = random_tensor(rng, (3, 2, 2) if interpreted and kernel[0] == 7 else (6, 5, 4)[: len(kernel)], cin, device)
    weight, bias = parameters(rng, kernel, cin // groups, cout, device)
    y = vl.subm_conv(x, weight, bias, dilation=dilation, groups=groups)
    expected = dense_conv(scatter(x), weight, bias, padding="same", dilation=dilation, groups=groups)
    assert y.sites is x.sites
    assert_same_with_gradients(y.features, pick(expected, x), (x.features, weight, bias))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_strided_equals_dense(device, seed, transposed):
    rng = np.random.default_rng(seed)
    ndim = seed % 3 + 1
    x = random_tensor(rng, (9, 6, 5)[:ndim], 3, device, fill=0.3 / ndim**2)
    kernel, stride, padding, dilation = (rng.integers(a, b, ndim).tolist() for a, b in ((1, 4), (1, 4), (0, 2), (1, 3)))
    weight, bias = parameters(rng, kernel, 3, 5, device)
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    if transposed:
        options["output_padding"] = [s - 1 for s in stride]

    def dense(grid, w, b):
        if not transposed:
            return dense_conv(grid, w, b, **options)
        return getattr(functional, f"conv_transpose{ndim}d")(grid, w.movedim((-2, -1), (0, 1)), b, **options)

    y = (vl.sparse_conv_transpose if transposed else vl.sparse_conv)(x, weight, bias, **options)
    reached = dense(scatter(x, torch.ones_like(x.features)), torch.ones_like(weight), None)[:, 0] > 0.5
    assert y.shape == reached.shape[1:] and site_list(y) == list(map(tuple, reached.nonzero().tolist()))
    assert_same_with_gradients(y.features, pick(dense(scatter(x), weight, bias), y), (x.features, weight, bias))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 4e-3), (torch.bfloat16, 3e-2)])
def test_narrow_types(device, interpreted, dtype, tolerance):
    if interpreted and dtype == torch.bfloat16:
        pytest.skip("the interpreter has no bfloat16")
    rng = np.random.default_rng(0)
    x = random_tensor(rng, (9, 9), 32, device, dtype=dtype)
    weight, bias = parameters(rng, (3, 3), 32, 16, device, dtype)
    y = vl.subm_conv(x, weight, bias).features
    exact = pick(dense_conv(scatter(x).double(), weight.double(), bias.double(), padding=1), x)
    g, inputs = torch.randn_like(y), (x.features, weight)
    for a, b in zip((y, *torch.autograd.grad(y, inputs, g)), (exact, *torch.autograd.grad(exact, inputs, g.double()))):
        assert a.dtype == dtype and (a.double() - b.double()).norm() < tolerance * b.double().norm()


@pytest.mark.parametrize("device", ["numba", pytest.param("triton", marks=pytest.mark.slow)], indirect=True)
def test_gradcheck(device):
    rng = np.random.default_rng(0)
    x = random_tensor(rng, (4, 4), 2, device, clouds=1, fill=0.5)
    weights = [parameters(rng, kernel, 2, 2, device)[0] for kernel in ((3, 1), (2, 2), (2, 2))]

    def network(features, near, down, up):
        fine = vl.subm_conv(x.with_features(features), near)
        return vl.sparse_conv_transpose(vl.sparse_conv(fine, down, stride=2), up, stride=2, onto=fine).features

    assert torch.autograd.gradcheck(network, (x.features, *weights), fast_mode=True)
    assert torch.autograd.gradgradcheck(network, (x.features, *weights), fast_mode=True)


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("operator", [vl.subm_conv, vl.sparse_conv, vl.sparse_conv_transpose])
def test_no_sites(device, operator, groups):
    x = line([], [], device).with_features(torch.empty(0, 4, device=device, dtype=torch.float64))
    weight, bias = parameters(np.random.default_rng(0), (3,), 4 // groups, 4, device)
    y = operator(x, weight, bias, groups=groups)
    y.features.sum().backward()
    assert y.features.shape == (0, 4) and not weight.grad.any() and not bias.grad.any()


@pytest.mark.parametrize("operator", [vl.sparse_conv, vl.sparse_conv_transpose])
@pytest.mark.parametrize(("sites", "onto"), [([], [0, 1]), ([0, 1], [])])
def test_no_sites_on_one_side(device, operator, sites, onto):
    x, weight = line(sites, sites, device), column(1, 2, device=device).requires_grad_()
    y = operator(x, weight, torch.tensor([7.0], device=device), onto=line(onto, onto, device)).features
    y.sum().backward()
    assert y.ravel().tolist() == [7] * len(onto) and not weight.grad.any() and not x.features.grad.any()


@pytest.mark.parametrize("sites", [[4], [40, -9, 4]])
def test_isolated_sites_meet_only_the_centre_tap(device, sites):
    x = line(sites, sites, device)
    x = x.with_features(x.features.double() * torch.arange(1, 19, device=device))
    weight, bias = parameters(np.random.default_rng(0), (7,), 18, 33, device)
    expected = x.features @ weight[3] + bias
    assert_same_with_gradients(vl.subm_conv(x, weight, bias).features, expected, (x.features, weight, bias))


def test_no_shape_means_no_border(device):
    y = vl.sparse_conv(line([-3, -2, -1, 0], [1, 2, 4, 8], device), column(1, 1, device=device), stride=2)
    assert y.coords.ravel().tolist() == [-2, -1, 0] and y.features.ravel().tolist() == [1, 6, 8]


def test_nothing_wraps_across_rows_or_clouds(device):
    x = line([3, 0], [1, 10], device, batch=torch.tensor([0, 1], device=device), shape=4)
    assert vl.subm_conv(x, column(1, 1, 1, device=device)).features.ravel().tolist() == [1, 10]
    for y in (vl.sparse_conv(x, column(1, 1, 1, device=device), padding=1), vl.sparse_pool(x, 3, stride=1, padding=1)):
        assert site_list(y) == [(0, 2), (0, 3), (1, 0), (1, 1)] and y.features.ravel().tolist() == [1, 1, 10, 10]
    coords, features = torch.tensor([[0, 3], [1, 0]], device=device), torch.tensor([[1.0], [10]], device=device)
    y = vl.subm_conv(vl.SparseTensor(features, coords, shape=(2, 4)), torch.ones(3, 3, 1, 1, device=device))
    assert y.features.ravel().tolist() == [1, 10]


def test_each_geometry_has_its_own_map(device):
    x, weight = line([0, 1, 2], [1, 10, 100], device), column(1, 2, 3, device=device)
    results = [vl.subm_conv(x, weight, dilation=d).features.ravel().tolist() for d in (1, 2, 1)]
    assert results == [[32, 321, 210], [302, 20, 201], [32, 321, 210]]
    pair = vl.SparseTensor(torch.ones(2, 1, device=device), torch.tensor([[0, 0, 0], [1, 0, 0]], device=device))
    sums = [vl.subm_conv(pair, torch.ones(*k, 1, 1, device=device)).features.sum() for k in ((3, 1, 3), (1, 3, 3))]
    assert sums == [4, 2]


def test_onto_keeps_its_order_and_gives_the_bias(device):
    onto, bias = line([5, 1, 0], [0, 0, 0], device), torch.tensor([10.0], device=device)
    y = vl.sparse_conv_transpose(line([0], [1], device), column(2, 3, device=device), bias, stride=2, onto=onto)
    assert y.sites is onto.sites and y.features.ravel().tolist() == [10, 13, 12]


def test_nan_reaches_only_what_its_row_feeds(device):
    x = line([0, 1, 2, 3], [float("nan"), 1, 1, 1], device)
    y = vl.subm_conv(x, column(1, 0, 1, device=device))
    assert y.features.isnan().ravel().tolist() == [True, True, False, False]
    down = vl.sparse_conv(x, column(0, 1, device=device), stride=2)
    assert down.features.isnan().ravel().tolist() == [True, False]
    up = vl.sparse_conv_transpose(down, column(0, 1, device=device), stride=2, onto=x)
    assert up.features.isnan().ravel().tolist() == [True, True, False, False]


@pytest.mark.gpu
def test_nine_million_rows_of_256_channels():
    rows, ends = 9_000_000, slice(-4, None)
    features = torch.zeros(rows, 256, dtype=torch.float16, device="cuda")
    features[ends] = torch.randint(1, 4, (4, 256))
    weight = torch.randint(-1, 2, (3, 256, 256), device="cuda").half().requires_grad_()
    x = vl.SparseTensor(features.requires_grad_(), torch.arange(rows, device="cuda")[:, None])
    tail = features.detach()[-8:].float().T.requires_grad_()  # small integers, so every sum is exact
    dense = (
        functional.conv1d(tail.cpu(), weight.float().cpu().permute(2, 1, 0), padding=1),
        functional.max_pool1d(tail, 2),
    )
    for y, expected in zip((vl.subm_conv(x, weight).features, vl.sparse_pool(x, 2).features), dense):
        ours = torch.autograd.grad(y[-2:].sum(), (features, weight), materialize_grads=True)
        theirs = torch.autograd.grad(expected[:, -2:].sum(), (tail, weight), materialize_grads=True)
        assert y[ends].float().cpu().equal(expected.T[ends].cpu())
        assert ours[0][-8:].float().equal(theirs[0].T) and ours[1].equal(theirs[1])
        del ours


def test_autocast(device):
    x, weight = line([0, 1], [1, 10], device), column(1, 2, 3, device=device).requires_grad_()
    half = x.with_features(x.features.half())
    with pytest.raises(TypeError, match=r"float16.*float32"):
        vl.subm_conv(half, weight)
    with torch.autocast(device, torch.float16):
        y = vl.subm_conv(half, weight, torch.ones(1, device=device)).features
    y.sum().backward()
    assert y.dtype == torch.float16 and y.ravel().tolist() == [33, 22]
    assert weight.grad.dtype == torch.float32 and weight.grad.ravel().tolist() == [1, 11, 10]


def test_numpy_views_read_like_copies():
    rng = np.random.default_rng(0)
    coords = np.argwhere(rng.random((9, 9)) < 0.5)[::-1].astype(">i2")
    features, weight = rng.normal(size=(7, len(coords))).T[:, ::2], rng.normal(size=(5, 4, 3, 3)).T[::-1]
    features.flags.writeable = weight.flags.writeable = False
    y = vl.subm_conv(vl.SparseTensor(features, coords), weight)
    x = vl.SparseTensor(torch.tensor(features.copy()), torch.tensor(coords.astype(int)), shape=9)
    np.testing.assert_allclose(
        y.features, pick(dense_conv(scatter(x), torch.tensor(weight.copy()), None, padding=1), x)
    )


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda x: vl.subm_conv(x, torch.ones(2, 1, 1)), ValueError, "even"),
        (lambda x: vl.sparse_conv(x, torch.ones(3, 1, 1)), ValueError, "does not fit"),
        (lambda x: vl.sparse_conv(x, torch.ones(1, 1, 1), stride=0), ValueError, "stride is 0"),
        (lambda x: vl.sparse_conv(x, torch.ones(1, 1, 1), stride=(1, 1)), ValueError, "1 axes"),
        (lambda x: vl.sparse_conv(x, torch.ones(1, 1, 1), onto=x.coords), TypeError, "onto"),
        (lambda x: vl.subm_conv(x, torch.ones(3, 2, 1)), ValueError, "1 channels"),
        (lambda x: vl.subm_conv(x, torch.ones(3, 3, 1, 1)), ValueError, "1 axes"),
        (lambda x: vl.subm_conv(x, torch.ones(3, 1, 2), torch.ones(3)), ValueError, "bias"),
        (lambda x: vl.subm_conv(x, np.ones((3, 1, 1))), TypeError, "PyTorch.*NumPy"),
        (lambda x: vl.subm_conv(x, torch.ones(3, 1, 1, device="meta")), ValueError, "cpu.*meta"),
        (lambda x: vl.subm_conv(x.features, torch.ones(3, 1, 1)), TypeError, "SparseTensor"),
    ],
)
def test_bad_arguments(call, error, match):
    with pytest.raises(error, match=match):
        call(line([0, 1], [1, 1], "cpu", shape=2))
