"""The kernels beneath PointNet++'s operators, against indexing."""

import numpy as np
import pytest
import torch

from voxloom.frameworks import framework_of
from voxloom.neighbors.items import weighted_gather
from voxloom.neighbors.search import ball_query
from voxloom.neighbors.tree import L2, LINF


@pytest.mark.parametrize(("channels", "count", "k"), [(3, 300, 1), (70, 68, 3), (0, 5, 1), (4, 0, 2)])
def test_gathers_that_span_several_tiles(device, channels, count, k):
    torch.manual_seed(0)
    features, weights = (
        torch.randn(2, channels, 9, device=device, requires_grad=True),
        torch.rand(2, count, k).to(device),
    )
    indices, g = torch.randint(9, (2, count, k), device=device), torch.randn(2, channels, count, device=device)
    ours = weighted_gather("test", features, indices, weights)
    theirs = torch.stack([(item[:, rows] * w).sum(2) for item, rows, w in zip(features, indices, weights)])
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, features, g) for y in (ours, theirs)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("index", "dtype"), [(-1, torch.int32), (9, torch.uint8), (2**32, torch.int64)])
def test_an_index_outside_its_item_is_refused(device, index, dtype):
    indices = torch.zeros(2, 600, 1, dtype=dtype, device=device)
    indices[1, -1] = index
    with pytest.raises(ValueError, match=f"{index}.*from 0 to 8"):
        weighted_gather("test", torch.ones(2, 1, 9, device=device), indices)


def test_a_gather_has_second_derivatives():
    torch.manual_seed(0)
    features, indices = torch.randn(2, 3, 4, dtype=torch.float64, requires_grad=True), torch.randint(4, (2, 5, 3))
    weights = torch.rand(2, 5, 3, dtype=torch.float64)

    def squares(x):
        return weighted_gather("test", x, indices, weights) ** 2

    assert torch.autograd.gradcheck(squares, features, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(squares, features, fast_mode=True)


@pytest.mark.parametrize("metric", [L2, LINF])
def test_one_nan_keeps_a_point_out_of_every_ball(device, metric):
    points = torch.tensor(np.where(np.eye(4, 3), np.nan, 0)[None], dtype=torch.float32, device=device)
    buffer = framework_of(points).to_buffer(points)
    (found,) = ball_query(buffer, buffer, None, count=2, low=0.0, high=1.0, absent=-1, metric=metric)
    assert found.tolist() == [[[-1, 0]] * 3 + [[3, 3]]]
