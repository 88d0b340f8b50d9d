"""ResNet's blocks, whose convolutions share kernels with the norm, residual and ReLU after them."""

from typing import Any

from torch import nn

from voxloom.compat.MinkowskiEngine.MinkowskiConvolution import MinkowskiConvolution
from voxloom.compat.MinkowskiEngine.MinkowskiNonlinearity import MinkowskiReLU
from voxloom.compat.MinkowskiEngine.MinkowskiNormalization import MinkowskiBatchNorm
from voxloom.compat.MinkowskiEngine.MinkowskiSparseTensor import SparseTensor
from voxloom.nn._fusion import Add, Chain, fuses_as
from voxloom.runtime.torch_internals import unobserved

_WRAPPERS = {MinkowskiBatchNorm: ("bn", nn.BatchNorm1d), MinkowskiReLU: ("module", nn.ReLU)}


def _unwrapped(layer: Any) -> Any:
    """The layer of PyTorch's inside one of these, if a kernel may stand in for both."""
    if type(layer) in _WRAPPERS and unobserved(layer):
        name, kind = _WRAPPERS[type(layer)]
        if fuses_as(getattr(layer, name), kind):
            return getattr(layer, name)
    return layer


class _Block(nn.Module):
    """relu(body(x) + downsample(x)), where the body's layers are called conv1, norm1, conv2, and so on."""

    def __init__(self, convolutions: list[MinkowskiConvolution], downsample: Any, bn_momentum: float) -> None:
        super().__init__()
        for number, convolution in enumerate(convolutions, 1):
            self.add_module(f"conv{number}", convolution)
            self.add_module(f"norm{number}", MinkowskiBatchNorm(convolution.out_channels, momentum=bn_momentum))
        self.relu, self.downsample = MinkowskiReLU(inplace=True), downsample

    def _body(self) -> list[Any]:
        return [self.conv1, self.norm1, self.relu, self.conv2, self.norm2]

    def forward(self, x: SparseTensor) -> SparseTensor:
        layers = [*self._body(), Add(x if self.downsample is None else self.downsample(x)), self.relu]
        return Chain(SparseTensor, lambda layer: False).run([*map(_unwrapped, layers)], x)


class BasicBlock(_Block):
    expansion = 1

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        convolutions = [
            MinkowskiConvolution(inplanes, planes, 3, stride, dilation, dimension=dimension),
            MinkowskiConvolution(planes, planes, 3, 1, dilation, dimension=dimension),
        ]
        super().__init__(convolutions, downsample, bn_momentum)


class Bottleneck(_Block):
    expansion = 4

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        convolutions = [
            MinkowskiConvolution(inplanes, planes, 1, dimension=dimension),
            MinkowskiConvolution(planes, planes, 3, stride, dilation, dimension=dimension),
            MinkowskiConvolution(planes, planes * self.expansion, 1, dimension=dimension),
        ]
        super().__init__(convolutions, downsample, bn_momentum)

    def _body(self) -> list[Any]:
        return [*super()._body(), self.relu, self.conv3, self.norm3]
