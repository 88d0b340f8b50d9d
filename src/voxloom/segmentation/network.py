"""The network of a model. As with the features, stored models depend on its structure and on its weights' names."""

import torch

from voxloom.nn import SparseUNet
from voxloom.segmentation.features import SHAPE_FEATURES
from voxloom.segmentation.inputs import WIDTHS
from voxloom.segmentation.model_file import Settings
from voxloom.sparse import SparseTensor
from voxloom.voxel import Pooled, voxel_pool


class Network(torch.nn.Module):
    """Pools points into voxels of size 1, and gives each voxel a logit for each class."""

    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        width = SHAPE_FEATURES + sum(WIDTHS[name] for name in settings.inputs)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))
        self.unet = SparseUNet(width + 4, len(settings.classes), channels=settings.channels, blocks=1)
        self.float()

    def calibrate(self, features: torch.Tensor) -> None:
        """Take the shape features' typical values from a sample. The other inputs are around 0 already."""
        spread, mean = torch.std_mean(features[:, :SHAPE_FEATURES], 0, correction=0)
        self.mean[:SHAPE_FEATURES], self.scale[:SHAPE_FEATURES] = mean, 1 / spread.clamp(min=0.2)

    def standardized(self, features: torch.Tensor) -> torch.Tensor:
        return (features - self.mean).mul_(self.scale)

    def forward(
        self, points: torch.Tensor, standardized: torch.Tensor, batch: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, Pooled]:
        voxels = voxel_pool(points, standardized, 1.0, batch=batch)
        return self.logits(voxels, voxels.features), voxels

    def logits(self, voxels: Pooled, standardized: torch.Tensor) -> torch.Tensor:
        """The same for points that are pooled already, given each voxel's mean features."""
        offsets = 3 * (voxels.points - voxels.coords - 0.5)
        values = torch.cat([standardized, offsets, torch.ones_like(offsets[:, :1])], 1)
        return self.unet(SparseTensor(values, voxels.coords, batch=voxels.batch)).features
