"""A detector's backbone in the style of SECOND, for any module with the interface of `spconv.pytorch`."""

import torch
from torch import nn


def second_backbone(spconv, inputs=4, widths=(16, 32, 64, 64)):
    """Maps a grid 41 voxels high to a dense bird's-eye view, 8 times coarser and 2 high."""

    def unit(layer):
        norm = nn.BatchNorm1d(layer.out_channels, eps=1e-3, momentum=0.01)
        return spconv.SparseSequential(layer, norm, nn.ReLU())

    class Residual(spconv.SparseModule):
        def __init__(self, width, key):
            super().__init__()
            self.first, self.second = (
                spconv.SubMConv3d(width, width, 3, 1, 1, bias=False, indice_key=key) for _ in "12"
            )
            self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in "12")

        def forward(self, x):
            y = self.first(x)
            y = self.second(y.replace_feature(self.norms[0](y.features).relu()))
            return y.replace_feature((self.norms[1](y.features) + x.features).relu())

    layers = [unit(spconv.SubMConv3d(inputs, widths[0], 3, padding=1, bias=False, indice_key="subm0"))]
    for level, padding in zip((1, 2, 3), (1, 1, (0, 1, 1))):
        before, width = widths[level - 1 : level + 1]
        down = spconv.SparseConv3d(before, width, 3, stride=2, padding=padding, bias=False, indice_key=f"down{level}")
        layers += [unit(down), Residual(width, f"subm{level}")]
    flatten = spconv.SparseConv3d(widths[-1], 2 * widths[-1], (3, 1, 1), stride=(2, 1, 1), bias=False)
    mixer = spconv.SubMConv3d(2 * widths[-1], widths[-1], 1)
    return spconv.SparseSequential(*layers, unit(flatten), mixer, spconv.ToDense())


def settle_norms(network, x):
    """Give every batch norm random parameters and the statistics of `x`, so that signals survive in eval mode."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.momentum = 1.0
            nn.init.uniform_(module.weight, 0.5, 1.5)
            nn.init.normal_(module.bias, 0, 0.2)
    with torch.no_grad():
        network.train()(x)
    return network.eval()
