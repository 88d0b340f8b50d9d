"""The spconv drop-in against spconv itself."""

import numpy as np
import pytest
import spconv.pytorch as theirs
import torch

import voxloom as vl
import voxloom.compat.spconv.pytorch as ours
from benchmarks.networks import SpconvUNet
from tests.compat.backbone import second_backbone, settle_norms

pytestmark = pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")


@pytest.fixture(autouse=True)
def trustworthy_spconv(monkeypatch):
    """On the CPU, spconv races on several threads, and its backward pass asks for a CUDA stream."""
    monkeypatch.setattr(theirs.ops, "get_current_stream", lambda: 0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def random_input(shape, rows, channels):
    cells = torch.randperm(2 * int(np.prod(shape)))[:rows]
    indices = torch.stack(torch.unravel_index(cells, (2, *shape)), 1).int()
    return torch.randn(len(cells), channels), indices, shape, 2


def outcome(module, network, features, *grid):
    """The shape, the sorted sites and their features, and every gradient."""
    features = features.clone().requires_grad_()
    y = network(module.SparseConvTensor(features, *grid))
    order = np.lexsort(y.indices.numpy().T)
    gradients = torch.autograd.grad(y.features.sin().sum(), [features, *network.parameters()])
    return y.spatial_shape, y.indices[order], y.features[order], gradients


def twins(build):
    real, mine = build(theirs), build(ours)
    mine.load_state_dict(real.state_dict())
    return real, mine


def assert_same(build, arguments):
    real, mine = twins(build)
    torch.testing.assert_close(outcome(ours, mine, *arguments), outcome(theirs, real, *arguments), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(
    "kind", ["SubMConv", "SparseConv", "SparseConvTranspose", "SparseMaxPool", "SparseInverseConv"]
)
def test_layers(kind, seed):
    rng, ndim = np.random.default_rng(seed), 1 + seed % 4
    kernel, stride, padding, dilation = (
        rng.integers(*ends, ndim).tolist() for ends in ((2, 4), (1, 4), (0, 2), (1, 3))
    )
    if seed < 8:
        dilation = 1
    inputs, outputs = rng.choice([1, 3, 18], 2).tolist()

    def build(module):
        layer = getattr(module, f"{kind}{ndim}d")
        if kind == "SparseMaxPool":
            return layer(kernel, stride, padding, dilation)
        if kind == "SparseInverseConv":
            down = getattr(module, f"SparseConv{ndim}d")(inputs, 4, kernel, stride, padding, dilation, indice_key="k")
            return module.SparseSequential(down, layer(4, outputs, kernel, "k"))
        sizes = [2 * size - 1 for size in kernel] if kind == "SubMConv" else kernel
        return layer(inputs, outputs, sizes, stride, padding, dilation)

    features, *grid = random_input(rng.integers(6, 9, ndim).tolist(), 4**ndim * 2, inputs)
    assert_same(build, (features.round() if kind == "SparseMaxPool" else features, *grid))  # ties, zeros and negatives


@pytest.mark.parametrize(("kind", "stride"), [("SubMConv3d", 1), ("SparseConv3d", 1), ("SparseConv3d", 2)])
def test_kernels_of_one(kind, stride):
    assert_same(lambda module: getattr(module, kind)(3, 5, 1, stride), random_input([4, 4, 4], 60, 3))


def test_an_inverse_of_a_pool_restores_the_order_of_rows():
    def build(module):
        return module.SparseSequential(
            module.SparseMaxPool2d(2, indice_key="k"), module.SparseInverseConv2d(3, 2, 2, "k")
        )

    arguments = random_input([5, 7], 40, 3)  # the last row and column feed nothing
    assert_same(build, arguments)
    assert torch.equal(build(ours)(ours.SparseConvTensor(*arguments)).indices, arguments[1])


def test_a_seed_draws_the_same_parameters():
    drawn = []
    for module in (theirs, ours):
        torch.manual_seed(1)
        drawn.append(module.SparseConv3d(3, 5, (2, 3, 1), record_voxel_count=True).state_dict())
    torch.testing.assert_close(*drawn)


def test_strided_indices_and_eval_mode_with_a_bias_work():
    """spconv misreads the first, and on the CPU refuses the second."""
    features, indices, *grid = random_input([5, 5, 5], 90, 3)
    real, mine = twins(lambda module: module.SubMConv3d(3, 4, 3))
    with torch.no_grad():
        actual = mine.eval()(ours.SparseConvTensor(features, indices.T.contiguous().T, *grid))
        torch.testing.assert_close(actual.features, real(theirs.SparseConvTensor(features, indices, *grid)).features)


def test_several_threads_give_what_spconv_gives_on_one():
    arguments, threads = random_input([40, 40, 10], 20_000, 16), vl.get_num_threads()
    vl.set_num_threads(4)
    try:
        real, mine = twins(lambda module: module.SubMConv3d(16, 16, 3))
        actual = mine(ours.SparseConvTensor(*arguments)).features
    finally:
        vl.set_num_threads(threads)
    torch.testing.assert_close(actual, real(theirs.SparseConvTensor(*arguments)).features)


@pytest.mark.parametrize(("build", "shape"), [(SpconvUNet, [32, 32, 16]), (second_backbone, [41, 24, 24])])
def test_a_checkpoint_gives_the_same_logits(build, shape):
    arguments, real, mine = random_input(shape, 1500, 4), build(theirs), build(ours)
    mine.load_state_dict(settle_norms(real, theirs.SparseConvTensor(*arguments)).state_dict())
    with torch.no_grad():
        actual, expected = mine.eval()(ours.SparseConvTensor(*arguments)), real(theirs.SparseConvTensor(*arguments))
    assert expected.std() > 0.1
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_the_two_are_never_mixed():
    with pytest.raises(RuntimeError, match="imported already"):
        vl.compat.install("spconv")
    x = theirs.SparseConvTensor(*random_input([4], 3, 1))
    with pytest.raises(TypeError, match="same package"):
        ours.SparseSequential(ours.SubMConv1d(1, 1, 3))(x)


@pytest.mark.parametrize(("subm", "transpose"), [(True, False), (False, False), (False, True)])
def test_pairs(subm, transpose):
    _, indices, shape, batch_size = random_input([6, 7, 5], 60, 1)
    geometry = [3, 3, 1], [2, 1, 2], [1, 0, 0], [1, 1, 1], [0, 0, 0]

    def links(module):
        arguments = indices, batch_size, shape, module.ConvAlgo.Native, *geometry, subm, transpose
        outputs, pairs, _ = module.ops.get_indice_pairs(*arguments)
        used = pairs[0] >= 0
        rows = torch.cat([used.nonzero()[:, :1], indices[pairs[0][used]], outputs[pairs[1][used]]], 1)
        return pairs.shape, sorted(rows.tolist())

    assert links(ours) == links(theirs)
