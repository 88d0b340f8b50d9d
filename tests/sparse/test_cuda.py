"""The Triton planners, a hash table and a sort, against the Numba ones, which share no code with them."""

import os
import pickle
import subprocess
import sys

import pytest
import torch

import voxloom as vl
from voxloom.sparse import planners
from voxloom.sparse.window import Window

pytestmark = pytest.mark.parametrize("device", ["triton"], indirect=True)

CUBE = Window((3, 3, 3), (1, 1, 1), (1, 1, 1), (1, 1, 1))._asdict()
HALVING = Window((2, 2, 2), (2, 2, 2), (0, 0, 0), (1, 1, 1))._asdict()
SKEWED = Window((3, 4, 2), (2, 6, 3), (1, 2, 0), (1, 4, 2))._asdict()


def random_sites(rows, spread=1):
    """Shuffled sites of three clouds, with some padding. A `spread` sets the clouds that far apart."""
    torch.manual_seed(0)
    side = round(rows ** (1 / 3)) + 1
    cells = torch.randperm(3 * side**3)[:rows]
    batch, *axes = torch.unravel_index(cells, (3, side, side, side))
    coords = torch.stack(axes, 1) - side // 2 + spread * batch[:, None]
    return coords, batch.masked_fill(torch.rand(rows) < 0.05, -1)


def plans(coords, batch):
    """Everything but the indexes, which each back end lays out in its own way."""
    sites = planners.index_sites(coords, batch, shape=None, batch_size=None, keep_index=True)
    results = [*sites[:2], *planners.plan_submanifold(*sites, **CUBE)]
    for window, transposed, shape in (HALVING, False, None), (HALVING, True, None), (SKEWED, False, (9, 2, 2**20)):
        *made, table = planners.plan_generated(*sites, **window, transposed=transposed, shape=shape, capacity=None)
        results += [*made[:2], table, *planners.plan_onto(*made, *sites, **CUBE)]
    return results


@pytest.mark.parametrize("spread", [1, 100_000], ids=["32-bit keys", "64-bit keys"])
def test_plans_equal_those_of_the_cpu(device, interpreted, spread):
    coords, batch = random_sites(100 if interpreted else 300_000, spread)
    expected = plans(coords.numpy(), batch.numpy())
    for _ in range(1 if interpreted else 3):
        for ours, theirs in zip(plans(coords.to(device), batch.to(device)), expected, strict=True):
            assert ours.cpu().equal(torch.from_numpy(theirs))


def test_pickled_sites_plan_alike(device):
    coords, batch = (tensor.to(device) for tensor in random_sites(50))
    sites = vl.Sites(coords, batch=batch)
    assert pickle.loads(pickle.dumps(sites)).downsample(2).coords.equal(sites.downsample(2).coords)


def test_one_repeat_among_many_is_found(device, interpreted):
    coords, batch = random_sites(600 if interpreted else 1_000_000)
    coords[[0, -1]], batch[[0, -1]] = torch.tensor([900, -7, 3]), 2
    with pytest.raises(ValueError, match=r"\(900, -7, 3\) more than once in cloud 2"):
        vl.Sites(coords.to(device), batch=batch.to(device))


def test_neighbours_do_not_wrap_around_int32(device):
    x = vl.SparseTensor(torch.tensor([[1.0], [10]]).to(device), torch.tensor([[2**31 - 1], [-(2**31)]]).to(device))
    assert vl.subm_conv(x, torch.ones(3, 1, 1, device=device)).features.tolist() == [[1], [10]]


@pytest.mark.gpu
def test_kernels_compile_without_a_writable_home(device):
    program = "import torch, voxloom as vl; print(len(vl.Sites(torch.arange(3).cuda()[:, None])))"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment | {"HOME": os.devnull})
    assert int(output) == 3


@pytest.mark.gpu
def test_sites_that_are_not_checked_yet_can_be_compiled(device):
    weight = torch.ones(3, 1, 1, device=device)
    layer = torch.compile(lambda x: vl.subm_conv(x, weight).features, fullgraph=True, backend="aot_eager")
    good, bad = (
        vl.SparseTensor(weight[0].repeat(2, 1), torch.tensor(sites, dtype=torch.int32, device=device))
        for sites in ([[0], [1]], [[1], [1]])
    )
    assert layer(good).tolist() == [[2], [2]]
    with pytest.raises(ValueError, match="more than once"):
        layer(bad)


@pytest.mark.gpu
def test_capturing_a_graph_leaves_no_unfilled_plan_behind(device):
    coords = random_sites(5000)[0].unique(dim=0).to(device)
    x = vl.SparseTensor(torch.randn(len(coords), 8, device=device), coords)
    weight, graph = torch.randn(3, 3, 3, 8, 8, device=device), torch.cuda.CUDAGraph()
    expected = vl.subm_conv(x, weight).features
    with torch.cuda.graph(graph):
        captured = vl.subm_conv(x, weight).features
    assert vl.subm_conv(x, weight).features.equal(expected)
    graph.replay()
    assert captured.equal(expected)


@pytest.mark.gpu
def test_the_largest_kernel(device):
    x = torch.tensor([[1.0], [10]], device=device).repeat(1, 2).requires_grad_()
    weight = torch.ones(31, 31, 31, 2, 2, device=device, requires_grad=True)
    y = vl.subm_conv(vl.SparseTensor(x, torch.tensor([[0, 0, 0], [15, -15, 15]], device=device)), weight).features
    dx, dw = torch.autograd.grad(y.sum(), (x, weight))
    assert y.tolist() == [[22, 22]] * 2 and dx.tolist() == [[4, 4]] * 2
    assert dw[[0, 15, 30], [30, 15, 0], [0, 15, 30], 0, 0].tolist() == [1, 11, 10] and dw.sum() == 88


@pytest.mark.gpu
def test_a_new_scan_compiles_nothing(device, monkeypatch):
    network = vl.nn.SparseUNet(4, 3, channels=(16, 16)).to(device)

    def step(rows):
        coords = random_sites(rows)[0].unique(dim=0).to(device)
        logits = network(vl.SparseTensor(torch.randn(len(coords), 4, device=device), coords)).features
        return torch.autograd.grad(logits.sum(), list(network.parameters()))

    step(64)
    monkeypatch.setattr("voxloom.runtime.launch.cuda_kernel.launch_through_triton", lambda *_: pytest.fail("compiled"))
    assert all(gradient.isfinite().all() for gradient in step(400_001))
