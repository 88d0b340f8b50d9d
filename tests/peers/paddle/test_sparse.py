"""The Paddle drop-in against Paddle itself."""

import numpy as np
import paddle
import pytest

import voxloom.compat.paddle.sparse.nn as ours

theirs = paddle.sparse.nn


def coo(indices, values, shape, index_type="int64"):
    """Returns the tensor, and its values, which receive the gradient."""
    values = paddle.to_tensor(values, stop_gradient=False)
    indices = paddle.to_tensor(np.array(indices, index_type).reshape(-1, 4).T.copy())
    return paddle._C_ops.sparse_sparse_coo_tensor(values, indices, [*shape, values.shape[1]]), values


def line(sites, values, size):
    """A tensor of one channel along the last axis."""
    return coo([[0, 0, 0, site] for site in sites], np.array(values, "float32").reshape(-1, 1), (1, 1, 1, size))


def random_input(seed, repeats=0, ordered=False):
    """The arguments of `coo`, in every pairing of types, and with tied values."""
    rng = np.random.default_rng(seed)
    shape = (2, *rng.integers(5, 9, 3).tolist())
    cells = rng.permutation(np.prod(shape))[:60]
    cells = np.sort(cells) if ordered else cells
    indices = np.stack(np.unravel_index(np.r_[cells, cells[:repeats]], shape), 1)
    values = rng.integers(-4, 4, (len(indices), 3)).astype(("float32", "float64")[seed % 2])
    return indices, values, shape, ("int32", "int64")[seed // 2 % 2]


def outcome(function, arguments, *parameters):
    x, values = coo(*arguments)
    if len(np.unique(arguments[0], axis=0)) < len(arguments[0]):  # building x passes no gradient to repeated entries
        x = x.detach()
        x.stop_gradient = False
    parameters = [paddle.to_tensor(parameter, stop_gradient=False) for parameter in parameters]
    y = function(x, *parameters)
    y.values().sin().sum().backward()
    gradients = [x.grad.values() if values.grad is None else values.grad, *(p.grad for p in parameters)]
    return np.array(y.shape), *(array.numpy() for array in (y.indices(), y.values(), *gradients))


def assert_same(name, arguments, *parameters, **options):
    def run(nn):
        return outcome(lambda *arrays: getattr(nn.functional, name)(*arrays, **options), arguments, *parameters)

    for mine, expected in zip(run(ours), run(theirs), strict=True):
        np.testing.assert_allclose(mine, expected, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("seed", range(8))
def test_max_pool3d(seed):
    rng = np.random.default_rng(seed)
    kernel, stride, padding = (rng.integers(low, high, 3).tolist() for low, high in ((2, 4), (1, 4), (0, 2)))
    options = {"kernel_size": kernel, "stride": stride if seed else None, "padding": padding}
    assert_same("max_pool3d", random_input(seed, repeats=5 * (seed > 5)), **options)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", ["conv3d", "subm_conv3d"])
def test_convolutions(name, seed):
    rng, subm = np.random.default_rng(seed), name == "subm_conv3d"
    arguments = random_input(seed, ordered=True) if subm else random_input(seed, repeats=5 * (seed > 5))
    kernel = rng.choice([1, 3, 5], 3) if subm else rng.integers(1, 4, 3)
    weight, bias = (rng.normal(0, 0.2, shape).astype(arguments[1].dtype) for shape in ((*kernel, 3, 5), 5))
    options = {"stride": rng.integers(1, 3, 3).tolist(), "padding": rng.integers(0, 2, 3).tolist()}
    if not subm:
        options["dilation"] = rng.integers(1, 3, 3).tolist()
    assert_same(name, arguments, weight, bias, **options)


def test_submanifold_gradients_do_not_depend_on_the_order_of_rows():
    """Paddle's are right only for sorted rows: its backward pass pairs row i with row i at the centre tap."""
    (indices, values, *rest), rng = random_input(1, ordered=True), np.random.default_rng(0)
    weight, order = rng.normal(size=(3, 3, 3, 3, 2)), rng.permutation(len(values))
    *same, dx, dw = outcome(theirs.functional.subm_conv3d, (indices, values, *rest), weight)
    shuffled = outcome(ours.functional.subm_conv3d, (indices[order], values[order], *rest), weight)
    for mine, expected in zip(shuffled, (*same, dx[order], dw), strict=True):
        np.testing.assert_allclose(mine, expected, atol=1e-9)


@pytest.mark.parametrize("padding", [1, [1, 1, 0, 0, 1, 1], [[0, 0], [1, 1], [0, 0], [1, 1], [0, 0]], "valid"])
def test_ways_to_write_padding(padding):
    assert_same("max_pool3d", random_input(0), kernel_size=3, stride=2, padding=padding)


@pytest.mark.parametrize("options", [{"ceil_mode": True}, {"padding": "SAME"}, {"padding": [0, 1, 0, 1, 0, 1]}])
def test_options_that_paddle_ignores_are_ignored_with_a_warning(options):
    with pytest.warns(UserWarning, match="as in Paddle's own"):
        assert_same("max_pool3d", random_input(0), kernel_size=3, stride=2, **options)


def test_return_mask_is_ignored_with_a_warning():
    with pytest.warns(UserWarning, match="return_mask"):
        assert ours.MaxPool3D((1, 1, 2), return_mask=True)(line([0], [1], 2)[0]).is_sparse_coo()


def test_a_network_loads_paddles_checkpoint_and_trains_alike():
    def network(nn):
        layers = nn.SubmConv3D(3, 4, 3), nn.BatchNorm(4), nn.ReLU(), nn.Conv3D(4, 2, 2, 2, 1, bias_attr=False)
        return paddle.nn.Sequential(*layers, nn.MaxPool3D(2))

    paddle.seed(0)
    real, mine, results = network(theirs), network(ours), []
    mine.set_state_dict(real.state_dict())
    for model in (real, mine):
        y = model(coo(*random_input(0, ordered=True))[0]).to_dense()
        y.square().sum().backward()
        results.append([y, *(p.grad for p in model.parameters() if p.grad is not None)])
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("sites", "dilation", "pooled", "rulebook", "counter"),
    [
        ([2, 1, 0], 1, [3, 2], [[0, 0, 1, 1], [1, 2, 0, 1], [1, 0, 1, 0]], [2, 2]),
        ([2, 1, 0], 2, [3], [[0, 1], [2, 0], [0, 0]], [1, 1]),
        ([2, 0, 2], 2, [3], [[0, 1, 1], [1, 0, 2], [0, 0, 0]], [1, 2]),
    ],
)
def test_the_kernels_own_form(sites, dilation, pooled, rulebook, counter):
    x, geometry = line(sites, [1, 2, 3], 3)[0], ([1, 1, 2], [0, 0, 0], [1, 1, dilation], [1, 1, 1])
    y, book, counts = ours.functional.max_pool3d_with_rulebook(x, *geometry)
    assert (y.values().flatten().tolist(), book.tolist(), counts.tolist()) == (pooled, rulebook, counter)
    assert (book.dtype, counts.dtype) == (paddle.int64, paddle.int32)
    assert y.to_dense().tolist() == paddle._C_ops.sparse_maxpool(x, *geometry).to_dense().tolist()


def test_negative_maxima_stay_negative():
    assert ours.functional.max_pool3d(line([0, 1], [-3, -1], 2)[0], (1, 1, 2)).values().item() == -1


def test_a_large_grid_with_int32_indices_does_not_overflow():
    x, _ = coo([[0, 1999, 1999, 1999]], np.ones((1, 1), "float32"), (1, 2000, 2000, 2000), "int32")
    assert ours.functional.max_pool3d(x, 1).indices().flatten().tolist() == [0, 1999, 1999, 1999]


@pytest.mark.parametrize(("taps", "dilation", "expected"), [([1, 2, 3], 2, [302, 20, 201]), ([1, 2], 1, [2, 21, 210])])
def test_dilated_and_even_submanifold_kernels_keep_every_site(taps, dilation, expected):
    x, weight = line([0, 1, 2], [1, 10, 100], 3)[0], paddle.to_tensor(taps, "float32").reshape([1, 1, -1, 1, 1])
    y = ours.functional.subm_conv3d(x, weight, dilation=dilation)
    assert y.to_dense().flatten().tolist() == expected


def test_a_shared_key_is_safe_on_unsorted_input_and_new_widths():
    x, _ = coo(*random_input(0))
    weights = [paddle.randn([3, 3, 3, *channels]) for channels in ((3, 2), (2, 4))]
    keyed = ours.functional.subm_conv3d(ours.functional.subm_conv3d(x, weights[0], key="a"), weights[1], key="a")
    expected = theirs.functional.subm_conv3d(theirs.functional.subm_conv3d(x, weights[0]), weights[1])
    np.testing.assert_allclose(keyed.values().numpy(), expected.values().numpy(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("sites", [[], [4]])
def test_no_outputs(sites):
    x, layer = line(sites, [1] * len(sites), 5)[0], ours.Conv3D(1, 3, (1, 1, 2), 2)
    assert list(ours.functional.max_pool3d(x, (1, 1, 2)).values().shape) == [0, 1]
    assert list(layer(x).values().shape) == [0, 3] and list(layer(x).shape) == [1, 1, 1, 2, 3]


def test_bad_input_is_refused():
    x, pool = line([0], [1], 5)[0], ours.functional.max_pool3d
    for arguments, message in (
        ((x, (1, 1, 7)), "does not fit"),
        ((x, 1, 1, "VALID", True), "ceil_mode"),
        ((x, 1, 1, 0, False, "NCDHW"), "NDHWC"),
        ((x, 1, 1, [[1, 1]] * 5), "pads the batch"),
        ((x, 1, 0), "stride"),
        ((line([5], [1], 5)[0], 1), "outside shape"),
    ):
        with pytest.raises(ValueError, match=message):
            pool(*arguments)
    with pytest.raises(TypeError, match="to_sparse_coo"):
        pool(x.to_dense(), 1)
    with pytest.raises(ValueError, match="weight has shape"):
        ours.functional.conv3d(x, paddle.ones([1, 1, 1, 2, 2]))


def test_static_mode_is_refused_by_name():
    paddle.enable_static()
    try:
        x = paddle.static.data("x", [1, 1, 1, 2, 1])
        for layer in (ours.MaxPool3D(1), ours.SubmConv3D(1, 1, 3)):
            with pytest.raises(NotImplementedError, match="static mode"):
                layer(x)
    finally:
        paddle.disable_static()
