"""The same blocks with squeeze and excitation."""

from typing import Any

from torch import nn

from voxloom.compat.MinkowskiEngine.MinkowskiBroadcast import MinkowskiBroadcastMultiplication
from voxloom.compat.MinkowskiEngine.MinkowskiNonlinearity import MinkowskiReLU, MinkowskiSigmoid
from voxloom.compat.MinkowskiEngine.MinkowskiOps import MinkowskiLinear
from voxloom.compat.MinkowskiEngine.MinkowskiPooling import MinkowskiGlobalPooling
from voxloom.compat.MinkowskiEngine.MinkowskiSparseTensor import SparseTensor
from voxloom.compat.MinkowskiEngine.modules.resnet_block import BasicBlock, Bottleneck


class SELayer(nn.Module):
    def __init__(self, channel: int, reduction: int = 16, D: int = -1) -> None:
        super().__init__()
        squeeze, excite = MinkowskiLinear(channel, channel // reduction), MinkowskiLinear(channel // reduction, channel)
        self.fc = nn.Sequential(squeeze, MinkowskiReLU(inplace=True), excite, MinkowskiSigmoid())
        self.pooling, self.broadcast_mul = MinkowskiGlobalPooling(), MinkowskiBroadcastMultiplication()

    def forward(self, x: SparseTensor) -> SparseTensor:
        return self.broadcast_mul(x, self.fc(self.pooling(x)))


class SEBasicBlock(BasicBlock):
    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        reduction: int = 16,
        D: int = -1,
    ) -> None:
        super().__init__(inplanes, planes, stride, dilation, downsample, dimension=D)
        self.se = SELayer(planes, reduction)

    def _body(self) -> list[Any]:
        return [*super()._body(), self.se]


class SEBottleneck(Bottleneck):
    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        D: int = 3,
        reduction: int = 16,
    ) -> None:
        super().__init__(inplanes, planes, stride, dilation, downsample, dimension=D)
        self.se = SELayer(planes * self.expansion, reduction)

    def _body(self) -> list[Any]:
        return [*super()._body(), self.se]
