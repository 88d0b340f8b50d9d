"""The torch_scatter drop-in, against PyTorch's own scatter and against loops."""

import pytest
import torch
from torch.testing import assert_close

from voxloom.compat import torch_scatter as ts

# The index's shape for a (3, 8, 2) tensor reduced along its axis 1, and that shape with all three axes.
SHAPES = [((8,), (1, 8, 1)), ((1, 8), (1, 8, 1)), ((3, 8), (3, 8, 1)), ((1, 8, 2), (1, 8, 2)), ((3, 8, 2), (3, 8, 2))]
NAMES = {"sum": "sum", "mean": "mean", "max": "amax", "min": "amin", "mul": "prod"}


def scattered(src, index, reduce, size=5):
    return src.new_zeros(3, size, 2).scatter_reduce(1, index.expand_as(src), src, NAMES[reduce], include_self=False)


def assert_same_with_gradient(ours, theirs, src):
    assert_close(ours, theirs)
    weights = torch.randn_like(ours)
    assert_close(*(torch.autograd.grad(y, src, weights)[0] for y in (ours, theirs)))


@pytest.fixture
def src():
    torch.manual_seed(0)
    return torch.randn(3, 8, 2, requires_grad=True)


@pytest.mark.parametrize(("shape", "full"), SHAPES)
@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_every_way_to_broadcast(src, reduce, shape, full):
    index = torch.randint(4, shape)
    ours = ts.scatter(src, index, -2, dim_size=5, reduce=reduce)
    assert ours.is_contiguous()
    assert_same_with_gradient(ours, scattered(src, index.view(full), reduce), src)
    assert ts.scatter(src, index, 1, reduce=reduce).size(1) == index.max() + 1


@pytest.mark.parametrize(("shape", "full"), SHAPES)
def test_places_of_the_extremes(src, shape, full):
    index = torch.randint(4, shape)
    values, places = ts.scatter_max(src, index, 1, dim_size=5)
    assert_same_with_gradient(values, scattered(src, index.view(full), "max"), src)
    assert_close(torch.cat([src, torch.zeros(3, 1, 2)], 1).gather(1, places), values)
    assert (places[:, 4] == 8).all()


@pytest.mark.parametrize("pointers", [[[1, 3, 3, 7]], [[0, 2, 2, 8], [1, 1, 5, 6], [0, 0, 0, 8]]])
@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_ranges(device, src, pointers, reduce):
    src, indptr = src.to(device), torch.tensor(pointers, device=device)
    index = ((torch.arange(8, device=device)[:, None] >= indptr[:, None]).sum(2) - 1) % 4  # 3 is outside every range
    ours = ts.segment_csr(src, indptr, reduce=reduce)
    assert_same_with_gradient(ours, scattered(src, index[..., None], reduce, 4)[:, :3], src)
    spread = torch.cat([ours, -torch.ones_like(ours)], 1).gather(1, index[..., None].expand_as(src))
    assert_close(ts.gather_csr(ours, indptr, out=-torch.ones_like(src)), spread)


def test_sorted_indices(src):
    index = torch.randint(5, (3, 8)).sort().values
    means = ts.segment_coo(src, index, dim_size=5, reduce="mean")
    assert_close(means, scattered(src, index[..., None], "mean"))
    assert_close(ts.gather_coo(means, index), means[torch.arange(3)[:, None], index])


def test_what_out_holds_takes_part():
    src, index = torch.tensor([1.0, 5, -2]), torch.tensor([0, 0, 1])
    for reduce, wanted in {"sum": [8, 0, 2], "mean": [4, 0, 2], "mul": [10, -4, 2], "min": [1, -2, 2]}.items():
        out = torch.full((3,), 2.0)
        assert ts.scatter(src, index, out=out, reduce=reduce) is out and out.tolist() == wanted
    assert [part.tolist() for part in ts.scatter_max(src, index, out=torch.full((3,), 2.0))] == [[5, 2, 2], [1, 3, 3]]


def test_integers_keep_their_type():
    src, index = torch.tensor([-1, -2, 7], dtype=torch.int16), torch.tensor([0, 0, 1])
    assert_close(ts.scatter_mean(src, index), src.new_tensor([-2, 7]))
    assert_close(ts.segment_mean_coo(src, index), src.new_tensor([-1, 7]))
    assert_close(ts.scatter_min(src, index)[0], src.new_tensor([-2, 7]))
    assert ts.scatter_add(src > 0, index).tolist() == [False, True]


def test_composites(src):
    index = torch.tensor([0, 2, 0, 2, 2, 0, 0, 2])
    first, last = src[:, index == 0], src[:, index == 2]
    for ours, theirs in (ts.scatter_softmax, torch.softmax), (ts.scatter_log_softmax, torch.log_softmax):
        assert_same_with_gradient(ours(src, index, 1)[:, index == 2], theirs(src[:, index == 2], 1), src)
    for ours, theirs in (ts.scatter_logsumexp, torch.logsumexp), (ts.scatter_std, torch.std):
        assert_close(ours(src, index, 1), torch.stack([theirs(first, 1), torch.zeros(3, 2), theirs(last, 1)], 1))


def test_empty_tensors():
    nothing = torch.zeros(0, dtype=torch.int64)
    assert ts.scatter_mean(torch.zeros(0, 4), nothing, 0, dim_size=2).tolist() == [[0] * 4] * 2
    assert ts.segment_csr(torch.zeros(0, 4), torch.tensor([0, 0]), reduce="max").tolist() == [[0] * 4]
    assert ts.scatter_max(torch.zeros(2, 0), torch.tensor([0, 2]), 0)[1].shape == (3, 0)


def test_bad_indices_are_refused(src):
    for index in torch.full((8,), -1), torch.full((3, 8), -1), torch.full((8,), 5), torch.full((3, 8), 5):
        with pytest.raises(ValueError, match=r"scatter_sum: index (holds|reaches)"):
            ts.scatter_sum(src, index, 1, dim_size=5)
    for pointers in [0, 2, 1], [0, 4], [-1, 2]:
        with pytest.raises(ValueError, match="Pass pointers that never fall"):
            ts.segment_csr(src, torch.tensor(pointers))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_can_call_it():
    @torch.jit.script
    def pool(src: torch.Tensor, index: torch.Tensor):
        return ts.scatter_max(src, index, dim=0)[0]

    assert pool(torch.tensor([1.0, 3, 2]), torch.tensor([0, 0, 1])).tolist() == [3, 2]
