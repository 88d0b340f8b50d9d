"""MinkUNet-18 twice: written on spconv's interface, and as `vl.nn.SparseUNet` with the same weights."""

from typing import Any

import numpy as np
import torch
from torch import nn

import voxloom as vl

DOWN, UP = (32, 32, 64, 128, 256), (256, 128, 96, 96)
INPUTS, CLASSES = 4, 19


def voxels(points: np.ndarray, size: float, clouds: int = 1) -> tuple[torch.Tensor, list[int]]:
    """Sorted int32 rows of (batch, x, y, z) for turned copies of a cloud, and a grid shape that halves four times."""
    rows = []
    for cloud in range(clouds):
        turn = np.array([[np.cos(cloud), -np.sin(cloud), 0], [np.sin(cloud), np.cos(cloud), 0], [0, 0, 1]])
        cells = np.floor(points @ turn / size).astype(np.int32)
        cells -= cells.min(0)
        first = np.unique(np.ravel_multi_index(cells.T, cells.max(0) + 1), return_index=True)[1]
        rows.append(np.insert(cells[first], 0, cloud, axis=1))
    indices = torch.from_numpy(np.concatenate(rows))
    return indices, (indices[:, 1:].amax(0) // 16 * 16 + 16).tolist()


class _Block(nn.Module):
    def __init__(self, spconv: Any, inputs: int, outputs: int, level: int) -> None:
        super().__init__()
        self.first = _unit(spconv, spconv.SubMConv3d(inputs, outputs, 3, bias=False, indice_key=f"near{level}"))
        self.second = _unit(
            spconv, spconv.SubMConv3d(outputs, outputs, 3, bias=False, indice_key=f"near{level}"), False
        )
        projection = [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs)] if inputs != outputs else []
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: Any) -> Any:
        y = self.second(self.first(x))
        return y.replace_feature((y.features + self.shortcut(x.features)).relu())


def _unit(spconv: Any, convolution: Any, relu: bool = True) -> nn.Module:
    return spconv.SparseSequential(convolution, nn.BatchNorm1d(convolution.out_channels), *[nn.ReLU()] * relu)


class SpconvUNet(nn.Module):
    """Takes `spconv.pytorch`, or any module with its interface. Returns the logits."""

    def __init__(self, spconv: Any) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int, level: int) -> nn.Module:
            return nn.Sequential(_Block(spconv, inputs, outputs, level), _Block(spconv, outputs, outputs, level))

        stem = [spconv.SubMConv3d(c, DOWN[0], 3, bias=False, indice_key="near0") for c in (INPUTS, DOWN[0])]
        self.stem = nn.Sequential(*(_unit(spconv, layer) for layer in stem))
        self.down, self.encoder, self.up, self.decoder = (nn.ModuleList() for _ in range(4))
        for level, width in enumerate(DOWN[:-1]):
            self.down.append(_unit(spconv, spconv.SparseConv3d(width, width, 2, 2, bias=False, indice_key=f"{level}")))
            self.encoder.append(stage(width, DOWN[level + 1], level + 1))
        for level, below, width in zip((3, 2, 1, 0), (DOWN[-1], *UP), UP):
            self.up.append(_unit(spconv, spconv.SparseInverseConv3d(below, width, 2, f"{level}", bias=False)))
            self.decoder.append(stage(width + DOWN[level], width, level))
        self.head = nn.Linear(UP[-1], CLASSES)

    def forward(self, x: Any) -> torch.Tensor:
        x, skips = self.stem(x), []
        for down, stage in zip(self.down, self.encoder):
            skips.append(x.features)
            x = stage(down(x))
        for up, stage in zip(self.up, self.decoder):
            x = up(x)
            x = stage(x.replace_feature(torch.cat([x.features, skips.pop()], 1)))
        return self.head(x.features)


def native_twin(network: SpconvUNet) -> nn.Module:
    """The same function in `vl.nn`, in float32 on the default device."""
    twin = vl.nn.SparseUNet(INPUTS, CLASSES, channels=DOWN, up_channels=UP, blocks=2)
    shapes, state = {name: value.shape for name, value in twin.state_dict().items()}, {}
    for name, value in network.state_dict().items():
        *path, leaf = name.split(".")
        if path != ["head"]:
            path[-1] = ("conv", "norm")[int(path[-1])]
        name = ".".join([*path, leaf])
        state[name] = value.movedim(0, -1).reshape(shapes[name]) if path[-1] == "conv" else value
    twin.load_state_dict(state)
    return twin
