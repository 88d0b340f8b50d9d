"""Segment reductions and softmax, against loops over the segments."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import voxloom as vl

INF = float("inf")


def looped(features, index, count, reduce):
    merge = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}[reduce]
    parts = [features[index == segment] for segment in range(count)]
    return torch.stack([merge(part, 0) if len(part) else features.new_zeros(features.shape[1:]) for part in parts])


def looped_softmax(features, index):
    result = torch.zeros_like(features)
    for segment in index[index >= 0].unique():
        result[index == segment] = features[index == segment].softmax(0)
    return result


def assert_same_with_gradient(ours, theirs, features):
    weights = torch.randn_like(ours)
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert_close(*(torch.autograd.grad(y, features, weights)[0] for y in (ours, theirs)), atol=1e-4, rtol=1e-4)


def problem(device, shape):
    """Short segments, a long one, empty ones and skipped rows, in no order."""
    torch.manual_seed(0)
    index = torch.cat([torch.randint(-1, 12, (60,)), torch.full((140,), 13)])[torch.randperm(200)]
    return torch.randn(200, *shape, device=device, requires_grad=True), index.to(device)


@pytest.mark.parametrize(("reduce", "shape"), [("sum", ()), ("mean", (18,)), ("max", (2, 9)), ("min", (3,))])
def test_reductions(device, reduce, shape):
    features, index = problem(device, shape)
    ours = vl.segment_reduce(features, index, 16, reduce=reduce)
    assert_same_with_gradient(ours, looped(features, index, 16, reduce), features)
    assert torch.equal(vl.segment_reduce(features, index.int(), reduce=reduce), ours[:14])


def test_a_segment_too_long_to_walk(device):
    features, index = torch.arange(300.0, device=device), (torch.arange(300, device=device) % 100 == 0).long()
    assert vl.segment_reduce(features, index, 20)[:2].tolist() == [299 * 150 - 300, 300]


@pytest.mark.gpu
def test_the_same_bits_on_every_run():
    features, index = torch.randn(200_000, 18, device="cuda"), torch.randint(-1, 7000, (200_000,), device="cuda")
    sums = vl.segment_reduce(features, index)
    assert_close(sums.cpu(), vl.segment_reduce(features.cpu(), index.cpu()), atol=1e-4, rtol=1e-4)
    assert all(torch.equal(vl.segment_reduce(features, index, 7000), sums) for _ in range(20))


def test_softmax(device):
    features, index = problem(device, (18,))
    assert_same_with_gradient(vl.segment_softmax(features, index), looped_softmax(features, index), features)


def test_softmax_has_derivatives_of_any_order():
    index = torch.tensor([1, 0, -1, 1, 1])
    features = torch.randn(5, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: vl.segment_softmax(x, index), features, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda x: vl.segment_softmax(x, index), features)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_softmax_of_extreme_values(device, dtype):
    features = torch.tensor([1000, 999, -INF, 7, -INF, torch.nan], dtype=dtype, device=device, requires_grad=True)
    weights = vl.segment_softmax(features, torch.tensor([0, 0, 0, 1, 2, -1], device=device))
    assert_close(weights, features.new_tensor([0.731059, 0.268941, 0, 1, 0, 0]))
    weights.backward(features.new_tensor([1, 0, 0, 1, 1, INF]))
    assert_close(features.grad, features.new_tensor([0.196612, -0.196612, 0, 0, 0, 0]))


def test_a_tie_gives_its_gradient_to_the_lowest_row(device):
    features = torch.tensor([-4.0, -2, -3, -3], device=device, requires_grad=True)
    highest = vl.segment_reduce(features, torch.tensor([0, 1, 0, 0], device=device), reduce="max")
    highest.sum().backward()
    assert highest.tolist() == [-3, -2] and features.grad.tolist() == [0, 1, 1, 0]


def test_types():
    ones = torch.ones(4096, dtype=torch.bfloat16)
    assert_close(vl.segment_reduce(ones, torch.zeros(4096, dtype=torch.uint8)), ones.new_tensor([4096]))
    small, index = np.uint8([200, 101, 7]), np.uint64([0, 0, 1])
    for reduce, wanted in ("sum", np.int64([301, 7])), ("mean", np.float32([150.5, 7])), ("min", np.uint8([101, 7])):
        np.testing.assert_array_equal(vl.segment_reduce(small, index, reduce=reduce), wanted, strict=True)


def test_nothing_to_reduce(device):
    features, index = torch.ones(2, 3, device=device), torch.tensor([-1, -1], device=device)
    assert vl.segment_reduce(features, index, reduce="max").shape == (0, 3)
    assert vl.segment_reduce(features[:0], index[:0], 2, reduce="mean").tolist() == [[0] * 3] * 2
    assert vl.segment_softmax(features, index).tolist() == [[0] * 3] * 2
    assert vl.segment_softmax(features[:0, 0], index[:0]).shape == (0,)


@pytest.mark.parametrize(
    ("index", "count", "message"),
    [
        ([0, 4], 4, "reaches 4, but there are 4 segments"),
        ([0, 2**32], 4, "reaches 4,294,967,296"),
        ([0, 2**40], None, "the limit is"),
        ([0, -2], None, "holds -2"),
        ([0], None, "has 1 rows"),
        ([0, 0], -1, "count is -1"),
    ],
)
def test_a_bad_index_is_refused(device, index, count, message):
    for function in vl.segment_reduce, vl.segment_softmax:
        with pytest.raises(ValueError, match=message):
            function(torch.ones(2, 3, device=device), torch.tensor(index, device=device), count)


def test_editing_the_index_afterwards_does_not_reach_the_gradient():
    features, index = torch.ones(2, 1, requires_grad=True), torch.tensor([0, -1], dtype=torch.int32)
    total = vl.segment_reduce(features, index).sum()
    index.fill_(1000)
    assert torch.autograd.grad(total, features)[0].tolist() == [[1], [0]]


@pytest.mark.gpu
def test_replay_in_a_cuda_graph():
    features, index = (tensor.detach() for tensor in problem("cuda", (18,)))
    vl.segment_reduce(features, index, 16)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        sums = vl.segment_reduce(features, index, 16)
    index.copy_(index.flip(0))
    graph.replay()
    assert_close(sums, looped(features, index, 16, "sum"))
