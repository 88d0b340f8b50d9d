"""The drop-in for `pointops._C`, against its formulas in plain PyTorch."""

import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from voxloom.compat.extensions import pointops as ops

LINE = torch.tensor([0.0, 1, 2, 3, 4, 9, 0, 5])[:, None] * torch.tensor([1.0, 0, 0])
CLOUDS = LINE, LINE[[0, 6]], torch.tensor([6, 8]).int(), torch.tensor([1, 2]).int()


def searched(function, *arguments, clouds=CLOUDS):
    idx, dist2 = torch.zeros(2, 3, dtype=torch.int32), torch.zeros(2, 3)
    function(2, 3, *arguments, *clouds, idx, dist2)
    return idx.tolist(), dist2.tolist()


def test_searches():
    assert searched(ops.knn_query_cuda) == ([[0, 1, 2], [6, 7, -1]], [[0, 1, 4], [0, 25, 1e10]])
    assert searched(ops.ball_query_cuda, 0, 10) == ([[0, 2, 4], [6, 7, -1]], [[0, 4, 16], [0, 25, 1e10]])
    assert searched(ops.ball_query_cuda, 3, 4)[0] == [[0, 3, -1], [6, -1, -1]]
    order = torch.tensor([5, 3, 0, 4, 1, 2, 7, 6]).int()
    assert searched(ops.random_ball_query_cuda, 0, 6, order)[0] == [[3, 0, 4], [7, 6, -1]]
    with pytest.raises(ValueError, match=r"offset.* sizes are \[6, 3\], for 8 rows"):
        searched(ops.knn_query_cuda, clouds=(*CLOUDS[:2], torch.tensor([6, 9]), CLOUDS[3]))


def test_sampling_repeats_a_point_when_a_cloud_runs_out():
    idx = torch.zeros(6, dtype=torch.int32)
    ops.farthest_point_sampling_cuda(2, 6, LINE, CLOUDS[2], torch.tensor([3, 6]).int(), None, idx)
    assert idx.tolist() == [0, 5, 4, 6, 7, 6]


def check(result, inputs, forward, backward):
    """`forward(out)` must write the result, and `backward(seed, *grads)` its gradients."""
    seed, out = torch.randn_like(result), torch.zeros_like(result)
    grads = [torch.zeros_like(tensor) for tensor in inputs]
    with torch.no_grad():
        forward(out)
        backward(seed, *grads)
    assert_close([out, *grads], [result, *torch.autograd.grad(result, inputs, seed)])


def variables(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def test_operators_on_neighbours():
    x, y, position, weight = variables((5, 4), (5, 4), (5, 3, 4), (5, 3, 2))
    idx, factors, sizes = torch.randint(5, (5, 3)).int(), torch.rand(5, 3), (5, 3, 4)
    check(
        x[idx],
        [x],
        lambda out: ops.grouping_forward_cuda(*sizes, x, idx, out),
        lambda seed, dx: ops.grouping_backward_cuda(*sizes, seed, idx, dx),
    )
    check(
        torch.einsum("nkc,nk->nc", x[idx], factors),
        [x],
        lambda out: ops.interpolation_forward_cuda(5, 4, 3, x, idx, factors, out),
        lambda seed, dx: ops.interpolation_backward_cuda(5, 4, 3, seed, idx, factors, dx),
    )
    check(
        x[:, None] - y[idx],
        [x, y],
        lambda out: ops.subtraction_forward_cuda(*sizes, x, y, idx, out),
        lambda *tensors: ops.subtraction_backward_cuda(*sizes, idx, *tensors),
    )
    check(
        ((x[idx] + position) * weight.repeat(1, 1, 2)).sum(1),
        [x, position, weight],
        lambda out: ops.aggregation_forward_cuda(*sizes, 2, x, position, weight, idx, out),
        lambda *tensors: ops.aggregation_backward_cuda(*sizes, 2, x, position, weight, idx, *tensors),
    )


def test_attention():
    q, k, scale, weight = variables((5, 2, 3), (5, 2, 3), (3,), (9, 2))
    (targets, sources), sizes = torch.randint(5, (2, 9)).int(), (9, 2, 3)
    check(
        torch.einsum("mgc,mgc,c->mg", q[targets], k[sources], scale),
        [q, k, scale],
        lambda out: ops.attention_relation_step_forward_cuda(*sizes, q, k, scale, targets, sources, out),
        lambda seed, dq, dk, ds: ops.attention_relation_step_backward_cuda(
            *sizes, q, dq, k, dk, scale, ds, targets, sources, seed
        ),
    )
    check(
        torch.zeros_like(k).index_add(0, targets, weight[..., None] * k[sources]),
        [weight, k],
        lambda out: ops.attention_fusion_step_forward_cuda(*sizes, weight, k, targets, sources, out),
        lambda seed, dw, dk: ops.attention_fusion_step_backward_cuda(*sizes, weight, dw, k, dk, targets, sources, seed),
    )


def test_the_python_package_is_found_in_a_checkout_that_was_never_built(tmp_path):
    (folder := tmp_path / "libs/pointops/functions").mkdir(parents=True)
    (folder / "__init__.py").write_text("from .query import _C")
    (folder / "query.py").write_text("from pointops import _C")
    command = [sys.executable, "-m", "voxloom.compat", "pointops", "-c", "import pointops; print(pointops._C.__name__)"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == f"{ops.__name__}\n", done.stderr


@pytest.mark.parametrize("row", [-2, 8])
def test_a_gather_refuses_rows_that_are_not_there(row):
    with pytest.raises(ValueError, match=f"{row}.* for 8 rows"):
        ops.grouping_forward_cuda(1, 2, 3, LINE, torch.tensor([[0, row]]).int(), torch.empty(1, 2, 3))
