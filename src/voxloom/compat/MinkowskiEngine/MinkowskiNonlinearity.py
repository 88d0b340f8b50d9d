"""PyTorch's activations and dropouts, on the features of a sparse tensor or a field."""

from typing import Any, ClassVar

import torch
from torch import nn

from voxloom.compat.MinkowskiEngine.MinkowskiCommon import MinkowskiModuleBase
from voxloom.compat.MinkowskiEngine.MinkowskiTensor import Tensor


class MinkowskiNonlinearityBase(MinkowskiModuleBase):
    """Builds a `MODULE` from its arguments, and keeps it as `module`."""

    MODULE: ClassVar[type[nn.Module]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = self.MODULE(*args, **kwargs)

    def forward(self, input: Tensor) -> Tensor:
        return input._with(self.module(input._F))


class MinkowskiSinusoidal(MinkowskiModuleBase):
    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        self.in_channel, self.out_channel = in_channel, out_channel
        self.kernel, self.bias, self.coef = (nn.Parameter(torch.rand(rows, out_channel)) for rows in (in_channel, 1, 1))

    def forward(self, input: Tensor) -> Tensor:
        return input._with(self.coef * torch.addmm(self.bias, input._F, self.kernel).sin())


def _wrapping(module: type[nn.Module]) -> Any:
    return type(f"Minkowski{module.__name__}", (MinkowskiNonlinearityBase,), {"MODULE": module, "__module__": __name__})


MinkowskiAdaptiveLogSoftmaxWithLoss = _wrapping(nn.AdaptiveLogSoftmaxWithLoss)
MinkowskiAlphaDropout = _wrapping(nn.AlphaDropout)
MinkowskiCELU = _wrapping(nn.CELU)
MinkowskiDropout = _wrapping(nn.Dropout)
MinkowskiELU = _wrapping(nn.ELU)
MinkowskiGELU = _wrapping(nn.GELU)
MinkowskiHardshrink = _wrapping(nn.Hardshrink)
MinkowskiHardsigmoid = _wrapping(nn.Hardsigmoid)
MinkowskiHardswish = _wrapping(nn.Hardswish)
MinkowskiHardtanh = _wrapping(nn.Hardtanh)
MinkowskiLeakyReLU = _wrapping(nn.LeakyReLU)
MinkowskiLogSigmoid = _wrapping(nn.LogSigmoid)
MinkowskiLogSoftmax = _wrapping(nn.LogSoftmax)
MinkowskiPReLU = _wrapping(nn.PReLU)
MinkowskiReLU = _wrapping(nn.ReLU)
MinkowskiReLU6 = _wrapping(nn.ReLU6)
MinkowskiRReLU = _wrapping(nn.RReLU)
MinkowskiSELU = _wrapping(nn.SELU)
MinkowskiSigmoid = _wrapping(nn.Sigmoid)
MinkowskiSiLU = _wrapping(nn.SiLU)
MinkowskiSoftmax = _wrapping(nn.Softmax)
MinkowskiSoftmin = _wrapping(nn.Softmin)
MinkowskiSoftplus = _wrapping(nn.Softplus)
MinkowskiSoftshrink = _wrapping(nn.Softshrink)
MinkowskiSoftsign = _wrapping(nn.Softsign)
MinkowskiTanh = _wrapping(nn.Tanh)
MinkowskiTanhshrink = _wrapping(nn.Tanhshrink)
MinkowskiThreshold = _wrapping(nn.Threshold)
