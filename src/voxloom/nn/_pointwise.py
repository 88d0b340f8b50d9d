"""PyTorch's layers that work site by site, for sparse tensors. Each also takes a plain tensor."""

from typing import Any

import torch
from torch import nn

from voxloom.nn._fusion import NO_EPILOGUE, Chain, Fusible, same_as
from voxloom.nn._normalization import normalize
from voxloom.sparse import SparseTensor, plans
from voxloom.sparse.convolution import prepare
from voxloom.sparse.tensor import check_tensor, trusted_tensor
from voxloom.sparse.window import centered_window

_ONE_TAP = {ndim: centered_window("Linear", ndim, 1, 1) for ndim in range(1, 5)}


@same_as(nn.BatchNorm1d)
class BatchNorm(nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` over all the sites of a batch.

    Padding rows do not count. With fewer than two sites, the running statistics stay as they are.
    """

    def forward(self, x: Any) -> Any:
        if not isinstance(x, SparseTensor):
            return super().forward(x)
        _check_channels("BatchNorm", x, self.num_features)
        return trusted_tensor(normalize(x.features, self, x._row_batch, None, False), x.sites)


@same_as(nn.ReLU)
class ReLU(nn.ReLU):
    """`torch.nn.ReLU` on the features."""

    def forward(self, x: Any) -> Any:
        return x._with(super().forward(x.features)) if isinstance(x, SparseTensor) else super().forward(x)


class Linear(Fusible, nn.Linear):
    """`torch.nn.Linear` on each site's features."""

    _fuses = SparseTensor

    def forward(self, x: Any) -> Any:
        if not isinstance(x, SparseTensor):
            return super().forward(x)
        _check_channels("Linear", x, self.in_features)
        return trusted_tensor(super().forward(x.features), x.sites)

    def _fuse(self, x: SparseTensor, chain: Chain) -> SparseTensor:
        """Without gradients, this and the steps after it are a convolution with one tap."""
        if torch.is_grad_enabled():
            return self.forward(x)
        _check_channels("Linear", x, self.in_features)
        sites, (features, weight) = x.sites, prepare("Linear", x.features, self.weight.T[None], self.bias, 1)
        epilogue = chain.epilogue(sites, self.out_features, features.dtype)
        if epilogue is NO_EPILOGUE:
            return self.forward(x)
        taps = plans.submanifold(sites, _ONE_TAP[sites.ndim])
        return trusted_tensor(epilogue.convolve(features, weight, taps, self.bias, x._row_batch), sites)


def _check_channels(caller: str, x: SparseTensor, channels: int) -> None:
    check_tensor(caller, x, planning=True)
    if x.features.shape[1] != channels:
        raise ValueError(
            f"{caller}: the input has {x.features.shape[1]} channels, but the layer was built for {channels}. "
            "Make them equal."
        )
