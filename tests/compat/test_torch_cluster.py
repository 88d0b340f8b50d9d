"""The torch_cluster drop-in, against tables of all distances."""

import pytest
import torch

from voxloom.compat import torch_cluster as tc


def clouds(width):
    """Three clouds, of which the second has no points to find, with their queries and distances."""
    torch.manual_seed(0)
    x, y = torch.rand(300, width).double(), torch.rand(12, width).double()
    batch_x, batch_y = (torch.arange(300) >= 3) * 2, torch.arange(12) // 4
    return x, y, batch_x, batch_y, torch.cdist(y, x).masked_fill(batch_y[:, None] != batch_x, torch.inf)


@pytest.mark.parametrize("width", [2, 3, 16])
def test_knn(width):
    x, y, batch_x, batch_y, table = clouds(width)
    wanted = [[q, p] for q, row in enumerate(table) for p in row.argsort()[:5].tolist() if row[p].isfinite()]
    assert tc.knn(x, y, 5, batch_x, batch_y).T.tolist() == wanted
    assert tc.nearest(y, x).tolist() == torch.cdist(y, x).argmin(1).tolist()
    with pytest.raises(ValueError, match="4 rows of x"):
        tc.nearest(y, x, batch_y, batch_x)


@pytest.mark.parametrize(("width", "reach", "most"), [(3, 0.3, 8), (3, 0.05, 8), (2, 0.9, 270), (16, 1.5, 8)])
def test_radius_keeps_the_first_rows(width, reach, most):
    x, y, batch_x, batch_y, table = clouds(width)
    wanted = [[q, p] for q, row in enumerate(table) for p in (row < reach).nonzero()[:most, 0].tolist()]
    assert tc.radius(x, y, reach, batch_x, batch_y, most).T.tolist() == wanted


def test_graphs():
    line = torch.tensor([0.0, 1, 3, 3.5])
    assert tc.knn_graph(line, 1).tolist() == [[1, 0, 3, 2], [0, 1, 2, 3]]
    assert tc.radius_graph(line, 2).tolist() == [[1, 0, 3, 2], [0, 1, 2, 3]]
    assert tc.radius_graph(line, 9, max_num_neighbors=1, flow="target_to_source")[1].tolist() == [1, 0, 0, 0]


def test_fps():
    line, batch = torch.tensor([0.0, 1, 9, 4, 5, 0, 7, 2]), torch.tensor([0, 0, 0, 0, 0, 2, 2, 2])
    assert tc.fps(line, batch, 0.5, random_start=False).tolist() == [0, 2, 3, 5, 6]
    assert tc.fps(line, ratio=torch.tensor([0.2, 1]), random_start=False, ptr=[0, 5, 8]).tolist() == [0, 5, 6, 7]
    torch.manual_seed(0)
    starts = torch.stack([tc.fps(line, batch, 0.1) for _ in range(40)])
    assert [column.unique().tolist() for column in starts.T] == [[0, 1, 2, 3, 4], [5, 6, 7]]


def test_grid_cluster():
    points, size = torch.tensor([[1.0, 1], [4, 1], [1, 3.5], [6, 6]]), torch.tensor([2.0, 2])
    assert tc.grid_cluster(points, size).tolist() == [0, 1, 3, 8]
    assert tc.grid_cluster(points, size, torch.zeros(2), torch.full((2,), 9)).tolist() == [0, 2, 5, 18]
