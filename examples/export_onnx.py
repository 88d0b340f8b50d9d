"""Train a small labeller on generated LiDAR sweeps, and export it from raw points to labels.

    python examples/export_onnx.py FOLDER

That writes labeller.onnx, and scan.bin, a sweep of another street, for `export_label.py`.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import voxloom as vl
from voxloom.synthetic.street import NAMES, drive, make_street, sweep

VOXEL_SIZE = 0.25


class Labeller(nn.Module):
    def __init__(self):
        super().__init__()
        self.unet = vl.nn.SparseUNet(2, max(NAMES) + 1, channels=(16, 32))

    def forward(self, points):
        """A label for each of (N, 3) points, and the scores behind it."""
        voxels = vl.voxel_pool(points, torch.stack([points[:, 2], points.norm(dim=1) / 20], 1), VOXEL_SIZE)
        scores = vl.devoxelize(self.unet(vl.SparseTensor(voxels.features, voxels.coords)), points, VOXEL_SIZE)
        return scores.argmax(1), scores


def make_scan(seed):
    return tuple(map(torch.from_numpy, sweep(make_street(seed), drive(1, 0)[0], beams=32, columns=256)))


def main(folder, steps=60):
    torch.manual_seed(0)
    model, scans = Labeller(), [make_scan(seed) for seed in range(3)]
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(steps):
        points, labels = scans[step % len(scans)]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(points)[1], labels.long()).backward()
        optimizer.step()

    folder.mkdir(parents=True, exist_ok=True)
    vl.export.to_onnx(model.eval(), scans[0][0], folder / "labeller.onnx")

    points, labels = make_scan(100)
    np.pad(points.numpy(), ((0, 0), (0, 1))).tofile(folder / "scan.bin")
    print(f"accuracy on scan.bin, in PyTorch: {(model(points)[0] == labels).float().mean():.3f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
