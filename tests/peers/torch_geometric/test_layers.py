"""PyTorch Geometric on the drop-ins, against its own plain PyTorch paths where it has them."""

import pytest
import torch
from torch.testing import assert_close

from voxloom import compat

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module")
def pyg():
    compat.install("torch_scatter,torch_cluster")
    import torch_geometric

    assert torch_geometric.typing.torch_scatter.__name__ == "voxloom.compat.torch_scatter"
    return torch_geometric


@pytest.fixture
def cloud():
    torch.manual_seed(0)
    return torch.rand(400, 3, device=DEVICE), (torch.arange(400, device=DEVICE) >= 150).long()


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_aggregations(pyg, cloud, monkeypatch, reduce):
    x, batch = cloud[0].requires_grad_(), cloud[1]

    def results():
        by_ptr = pyg.utils.segment(x, torch.tensor([0, 150, 150, 400], device=DEVICE), reduce)
        by_index = pyg.utils.scatter(x, batch, reduce=reduce)
        places = pyg.utils._scatter.scatter_argmax(x[:, 0].detach(), batch)
        return by_ptr, by_index, places, torch.autograd.grad(by_ptr.square().sum() + by_index.sum(), x)

    ours = results()
    monkeypatch.setattr(pyg.typing, "WITH_TORCH_SCATTER", False)
    assert_close(ours, results(), atol=1e-3, rtol=1e-5)


def test_searches(pyg, cloud):
    points, batch = cloud
    table = (points[:, None] - points).norm(dim=2).masked_fill(batch[:, None] != batch, torch.inf)
    assert_close(pyg.nn.knn_graph(points, 4, batch)[0].view(-1, 4), table.argsort(1)[:, 1:5])
    assert_close(pyg.nn.radius_graph(points, 0.1, batch, loop=True).flip(0), (table < 0.1).nonzero().T)
    assert_close(pyg.nn.nearest(points, points[::50], batch, batch[::50].clone()), table[:, ::50].argmin(1))
    cells = torch.cat([batch[:, None], (points.flip(1) * 4).long()], 1).unique(dim=0, return_inverse=True)[1]
    assert_close(pyg.nn.voxel_grid(points, 0.25, batch, start=0).unique(return_inverse=True)[1], cells)


def test_pointnet2_and_dgcnn_layers_learn(pyg, cloud):
    points, batch = cloud
    abstraction = pyg.nn.PointNetConv(pyg.nn.MLP([3, 16, 16]), add_self_loops=False).to(DEVICE)
    dynamic = pyg.nn.DynamicEdgeConv(pyg.nn.MLP([32, 16, 1]), k=4).to(DEVICE)
    optimiser, losses = torch.optim.Adam([*abstraction.parameters(), *dynamic.parameters()], 0.02), []
    for _ in range(30):
        centres = pyg.nn.fps(points, batch, ratio=0.25)
        edges = pyg.nn.radius(points, points[centres], 0.4, batch, batch[centres], max_num_neighbors=64)
        coarse = dynamic(abstraction((None, None), (points, points[centres]), edges.flip(0)), batch[centres])
        heights = pyg.nn.knn_interpolate(coarse, points[centres], points, batch[centres], batch)
        losses.append((heights[:, 0] - points[:, 2]).square().mean())
        optimiser.zero_grad()
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < 0.5 * points[:, 2].var() < losses[0]
