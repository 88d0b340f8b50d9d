"""Handing each cloud's pooled features back to its rows."""

import operator

import torch

from voxloom.compat.MinkowskiEngine.MinkowskiCommon import MinkowskiModuleBase
from voxloom.compat.MinkowskiEngine.MinkowskiTensor import Tensor
from voxloom.frameworks.checks import check_same_rows


class MinkowskiBroadcast(MinkowskiModuleBase):
    def forward(self, input: Tensor, input_glob: Tensor) -> Tensor:
        clouds = input._clouds()
        check_same_rows(type(self).__name__, "input_glob", input_glob._F, "the list of clouds", clouds.splits[1:])
        return input._with(self._combine(input._F, clouds.spread(input_glob._F)))

    @staticmethod
    def _combine(own: torch.Tensor, pooled: torch.Tensor, /) -> torch.Tensor:
        return pooled


class MinkowskiBroadcastAddition(MinkowskiBroadcast):
    _combine = staticmethod(operator.add)


class MinkowskiBroadcastMultiplication(MinkowskiBroadcast):
    _combine = staticmethod(operator.mul)


class MinkowskiBroadcastConcatenation(MinkowskiBroadcast):
    @staticmethod
    def _combine(own: torch.Tensor, pooled: torch.Tensor, /) -> torch.Tensor:
        return torch.cat([own, pooled], 1)
