"""Small scans and a small network, for the tests of PyTorch's features."""

import pytest
import torch
from torch import distributed

import voxloom as vl

PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
RANK_SIZES = [(150, 90), (150, 0), (40, 200)]  # per step and rank; one cloud is empty


def scan(seed, draws=150, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    coords = torch.randint(-6, 6, (draws, 3), generator=generator).unique(dim=0)
    features = torch.randn(len(coords), 3, generator=generator, dtype=dtype)
    return vl.SparseTensor(features.to(device), coords.to(device))


def network(device="cpu", channels=(4, 5)):
    torch.manual_seed(0)
    return vl.nn.SparseUNet(3, 2, channels=channels).to(device)


def gradients(model, x, forward=None):
    """The output's features, then the gradient of their sum of squares in each parameter."""
    y = (model if forward is None else forward)(x).features
    return y.detach(), *torch.autograd.grad(y.float().square().sum(), list(model.parameters()))


class Clouds(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, item):
        points = torch.randn(30_000, 3, generator=torch.Generator().manual_seed(item))
        pooled = vl.voxel_pool(points, points, 0.5)
        return vl.SparseTensor(pooled.features, pooled.coords)


def train_rank(rank, folder):
    """Train as one of two ranks, with and without the search for unused parameters."""
    distributed.init_process_group("gloo", (folder / "store").as_uri(), world_size=2, rank=rank)
    results = []
    for search in (False, True):
        model = torch.nn.parallel.DistributedDataParallel(network(), find_unused_parameters=search)
        for step, sizes in enumerate(RANK_SIZES):
            model.zero_grad()
            model(scan(2 * step + rank, sizes[rank])).features.square().sum().backward()
            for parameter in model.parameters():
                parameter.data -= 1e-3 * parameter.grad
        results.append(list(model.parameters()))
    torch.save(results, folder / f"{rank}.pt")
    distributed.destroy_process_group()
