"""MinkUNet-18 on spconv's interface, as `SparseUNet` and by hand in `vl.nn`; and a detector's backbone."""

from typing import Any

import numpy as np
import torch
from torch import nn

import voxloom as vl

DOWN, UP = (32, 32, 64, 128, 256), (256, 128, 96, 96)
INPUTS, CLASSES = 4, 19


def turned(points: np.ndarray, angle: float) -> np.ndarray:
    return points @ np.array([[np.cos(angle), -np.sin(angle), 0], [np.sin(angle), np.cos(angle), 0], [0, 0, 1]])


def _distinct(cells: np.ndarray) -> np.ndarray:
    return cells[np.unique(np.ravel_multi_index(cells.T, cells.max(0) + 1), return_index=True)[1]]


def voxels(points: np.ndarray, size: float, clouds: int = 1) -> tuple[torch.Tensor, list[int]]:
    """Sorted int32 rows of (batch, x, y, z) for turned copies of a cloud, and a grid shape that halves four times."""
    rows = []
    for cloud in range(clouds):
        cells = np.floor(turned(points, cloud) / size).astype(np.int32)
        rows.append(np.insert(_distinct(cells - cells.min(0)), 0, cloud, axis=1))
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


class HandBuiltUNet(nn.Module):
    """A `SparseUNet` as a user would write it, from public layers alone. It takes the original's weights."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()

        def unit(layer: Any, *activation: nn.Module) -> nn.Module:
            return vl.nn.Sequential(layer, vl.nn.BatchNorm(layer.weight.shape[-1]), *activation)

        def near(inputs: int, outputs: int) -> nn.Module:
            return vl.nn.SubMConv(inputs, outputs, bias=False)

        def block(inputs: int, outputs: int) -> nn.Module:
            body = vl.nn.Sequential(unit(near(inputs, outputs), vl.nn.ReLU()), unit(near(outputs, outputs)))
            projection = vl.nn.Sequential(vl.nn.Linear(inputs, outputs, bias=False), vl.nn.BatchNorm(outputs))
            return vl.nn.Sequential(vl.nn.Residual(body, projection if inputs != outputs else None), vl.nn.ReLU())

        def stage(inputs: int, outputs: int) -> nn.Module:
            return vl.nn.Sequential(block(inputs, outputs), block(outputs, outputs))

        def resample(layer: Any, inputs: int, outputs: int) -> nn.Module:
            return unit(layer(inputs, outputs, 2, stride=2, bias=False), vl.nn.ReLU())

        self.stem = vl.nn.Sequential(*(unit(near(width, DOWN[0]), vl.nn.ReLU()) for width in (INPUTS, DOWN[0])))
        self.down = nn.ModuleList(resample(vl.nn.SparseConv, width, width) for width in DOWN[:-1])
        self.encoder = nn.ModuleList(map(stage, DOWN, DOWN[1:]))
        self.up = nn.ModuleList(resample(vl.nn.SparseConvTranspose, *widths) for widths in zip((DOWN[-1], *UP), UP))
        self.decoder = nn.ModuleList(stage(width + skip, width) for width, skip in zip(UP, DOWN[-2::-1]))
        self.head = vl.nn.Linear(UP[-1], CLASSES)
        for mine, theirs in zip(self.state_dict().values(), original.state_dict().values(), strict=True):
            mine.copy_(theirs if mine.shape == theirs.shape else theirs[0, 0, 0].T)

    def forward(self, x: vl.SparseTensor) -> vl.SparseTensor:
        x, skips = self.stem(x), []
        for down, stage in zip(self.down, self.encoder):
            skips.append(x)
            x = stage(down(x))
        for up, stage in zip(self.up, self.decoder):
            skip = skips.pop()
            x = stage(vl.cat([up(x, onto=skip), skip]))
        return self.head(x)


DETECTOR_GRID = [41, 1440, 1440]


def detector_voxels(points: np.ndarray, clouds: int = 1) -> torch.Tensor:
    """Int32 rows of (batch, z, y, x) on CenterPoint's grid, for turned copies of a cloud."""
    rows = []
    for cloud in range(clouds):
        cells = np.floor((turned(points, cloud) - (-54, -54, -5)) / (0.075, 0.075, 0.2)).astype(np.int32)[:, ::-1]
        rows.append(np.insert(_distinct(cells[((cells >= 0) & (cells < (40, 1440, 1440))).all(1)]), 0, cloud, axis=1))
    return torch.from_numpy(np.concatenate(rows))


def detector_backbone(spconv: Any) -> nn.Module:
    """CenterPoint's residual backbone, as detectors write it: 16 to 128 channels, then a bird's-eye view."""

    class Block(spconv.SparseModule):
        def __init__(self, width: int) -> None:
            super().__init__()
            self.first, self.second = (spconv.SubMConv3d(width, width, 3, indice_key=f"near{width}") for _ in range(2))
            self.first_norm, self.second_norm, self.relu = nn.BatchNorm1d(width), nn.BatchNorm1d(width), nn.ReLU()

        def forward(self, x: Any) -> Any:
            y = self.first(x)
            y = self.second(y.replace_feature(self.relu(self.first_norm(y.features))))
            return y.replace_feature(self.relu(self.second_norm(y.features) + x.features))

    layers = [_unit(spconv, spconv.SubMConv3d(INPUTS, 16, 3, bias=False, indice_key="near16")), Block(16), Block(16)]
    for width, padding in (32, 1), (64, 1), (128, (0, 1, 1)):
        down = spconv.SparseConv3d(width // 2, width, 3, 2, padding, bias=False)
        layers += _unit(spconv, down), Block(width), Block(width)
    flatten = spconv.SparseConv3d(128, 128, (3, 1, 1), (2, 1, 1), bias=False)
    return spconv.SparseSequential(*layers, _unit(spconv, flatten), spconv.ToDense())
