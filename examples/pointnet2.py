"""A small PointNet++ that learns which shape each point lies on: `python examples/pointnet2.py [--device cuda]`.

A scene is a sphere, a ring, a disc and a rod, placed and turned at random. The network sees only offsets between
neighbours, so it has to read the geometry.
"""

import argparse
from typing import NamedTuple

import torch
from torch import Tensor, nn

import voxloom as vl

SHAPES = ("sphere", "ring", "disc", "rod")


class Level(NamedTuple):
    """A batch of clouds at one density, laid end to end."""

    points: Tensor
    batch: Tensor
    features: Tensor


def make_scenes(count: int, device: str, points_per_shape: int = 64) -> tuple[Level, Tensor]:
    """Return scenes, and the shape of each of their points."""
    sphere = nn.functional.normalize(torch.randn(count, points_per_shape, 3), dim=2)
    ring = nn.functional.normalize(sphere * torch.tensor([1, 1, 0]), dim=2)
    disc, rod = ring * torch.rand(count, points_per_shape, 1).sqrt(), sphere * torch.tensor([1, 0, 0])
    shapes = torch.stack([sphere, ring, disc, rod], 1)
    turns = torch.linalg.qr(torch.randn(count, len(SHAPES), 3, 3)).Q
    corners = 3.0 * torch.tensor([[0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0]])
    places = corners[torch.rand(count, len(SHAPES)).argsort(1), None]
    points = (shapes @ turns + places + 0.02 * torch.randn_like(shapes)).reshape(-1, 3).to(device)
    shape = torch.arange(len(points), device=device) // points_per_shape
    return Level(points, shape // len(SHAPES), points[:, :0]), shape % len(SHAPES)


def mlp(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())


class SetAbstraction(nn.Module):
    """Samples centres, groups the nearest points of each within a radius, and pools what an MLP makes of them."""

    def __init__(self, centres: int, radius: float, inputs: int, width: int, group: int = 16) -> None:
        super().__init__()
        self.centres, self.radius, self.group = centres, radius, group
        self.mlp = mlp(4 + inputs, width)

    def forward(self, level: Level) -> Level:
        chosen = vl.farthest_points(level.points, self.centres, batch=level.batch).flatten()
        centres, batch = level.points[chosen], level.batch[chosen]
        index = vl.PointIndex(level.points, batch=level.batch)
        rows = index.knn(centres, self.group, batch=batch, max_distance=self.radius).indices
        rows = torch.where(rows < 0, chosen[:, None], rows)  # a short group repeats its centre
        offsets = (level.points[rows] - centres[:, None]) / self.radius
        grouped = torch.cat([offsets, offsets.norm(dim=2, keepdim=True), level.features[rows]], 2)
        return Level(centres, batch, self.mlp(grouped.flatten(0, 1)).unflatten(0, rows.shape).amax(1))


class Propagation(nn.Module):
    """Interpolates a coarse level's features from three points each, and merges them into a finer level."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.mlp = mlp(inputs, width)

    def forward(self, coarse: Level, fine: Level) -> Level:
        spread = vl.interpolate(coarse.points, coarse.features, fine.points, batch=coarse.batch, query_batch=fine.batch)
        return fine._replace(features=self.mlp(torch.cat([spread, fine.features], 1)))


class PointNet2(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.down1, self.down2 = SetAbstraction(64, 1.0, 0, 32), SetAbstraction(16, 1.6, 32, 48)
        self.up2, self.up1 = Propagation(48 + 32, 48), Propagation(48, 32)
        self.head = nn.Linear(32, classes)

    def forward(self, scenes: Level) -> Tensor:
        middle = self.down1(scenes)
        return self.head(self.up1(self.up2(self.down2(middle), middle), scenes).features)


def train(steps: int, device: str = "cpu") -> float:
    """Train on fresh scenes, and return the accuracy on others."""
    torch.manual_seed(0)
    model = PointNet2(len(SHAPES)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for step in range(steps):
        scenes, labels = make_scenes(8, device)
        loss = nn.functional.cross_entropy(model(scenes), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"step {step:3}: loss {loss.item():.3f}")
    scenes, labels = make_scenes(32, device)
    with torch.no_grad():
        return (model.eval()(scenes).argmax(1) == labels).float().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--device", default="cpu")
    print(f"accuracy on unseen scenes: {train(**vars(parser.parse_args())):.1%}")
