"""Batch and instance norm."""

from typing import Any

import torch
from torch import nn

from voxloom.compat.MinkowskiEngine.MinkowskiCommon import MinkowskiModuleBase
from voxloom.compat.MinkowskiEngine.MinkowskiTensor import Tensor
from voxloom.frameworks.checks import check_same_rows
from voxloom.nn._fusion import fuses_as
from voxloom.nn._normalization import normalize


class MinkowskiBatchNorm(nn.Module):
    """`torch.nn.BatchNorm1d`, with its arguments, kept as `bn`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.bn: nn.Module = nn.BatchNorm1d(*args, **kwargs)

    def forward(self, input: Tensor) -> Tensor:
        plain = fuses_as(self.bn, nn.BatchNorm1d)
        return input._with(normalize(input._F, self.bn, input._row_batch, None, False) if plain else self.bn(input._F))


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        nn.Module.__init__(self)
        self.bn = nn.SyncBatchNorm(*args, **kwargs)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        if isinstance(module, MinkowskiBatchNorm):
            synced = cls(1).train(module.training)
            synced.bn = nn.SyncBatchNorm.convert_sync_batchnorm(module.bn, process_group)
            return synced
        for name, child in module.named_children():
            module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return module


class MinkowskiInstanceNorm(MinkowskiModuleBase):
    """Normalises each channel within each cloud."""

    eps = 1e-8

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features
        self.weight, self.bias = nn.Parameter(torch.ones(1, num_features)), nn.Parameter(torch.zeros(1, num_features))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        clouds, x = input._clouds(), input._F.to(torch.promote_types(input.dtype, torch.float32))
        check_same_rows(type(self).__name__, "features", x, "coordinates", clouds.owners)
        centred = x - clouds.spread(clouds.reduce(x, "mean"))
        scales = (clouds.reduce(centred.square(), "mean") + self.eps).rsqrt() * self.weight
        return input._with(torch.addcmul(self.bias, centred, clouds.spread(scales)).to(input.dtype))

    def extra_repr(self) -> str:
        return f"nchannels={self.num_features}"


class MinkowskiStableInstanceNorm(MinkowskiInstanceNorm):
    eps = 1e-6
