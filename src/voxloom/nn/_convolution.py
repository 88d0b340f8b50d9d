"""Convolution layers."""

import math

import numpy as np
import torch
from torch import nn

from voxloom.frameworks.checks import as_integer, as_integers
from voxloom.primitives import conv
from voxloom.primitives.taps import Taps
from voxloom.sparse import Sites, SparseTensor
from voxloom.sparse.convolution import prepare
from voxloom.sparse.limits import MAX_WEIGHTS
from voxloom.sparse.tensor import check_tensor, trusted_tensor
from voxloom.sparse.window import MAX_STEP, Size, Window, centered_window, make_window


class _Convolution(nn.Module):
    """Holds `weight`, (*kernel_size, in_channels / groups, out_channels), and `bias`. The geometry is read-only."""

    kernel_size = property(lambda self: self._window.kernel)
    stride = property(lambda self: self._window.stride)
    padding = property(lambda self: self._window.padding)
    dilation = property(lambda self: self._window.dilation)

    def __init__(self, in_channels: int, out_channels: int, window: Window, groups: int, bias: bool) -> None:
        super().__init__()
        name = type(self).__name__
        self.in_channels = as_integer(name, "in_channels", in_channels, 1)
        self.out_channels = as_integer(name, "out_channels", out_channels, 1)
        self.groups = as_integer(name, "groups", groups, 1)
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(
                f"{name}: groups={groups} does not divide both {in_channels} and {out_channels} channels. "
                "Choose a common divisor."
            )
        shape = *window.kernel, self.in_channels // self.groups, self.out_channels
        if math.prod(shape) > MAX_WEIGHTS:
            raise ValueError(
                f"{name}: a weight of shape {shape} has over {MAX_WEIGHTS:,} entries. Use fewer channels or taps."
            )
        self._window = window
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(self.out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the parameters as PyTorch's dense convolutions do: uniform within ±1 / √fan-in."""
        bound = 1 / math.sqrt(self.weight.numel() / self.out_channels)
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        geometry = ", ".join(f"{name}={value}" for name, value in self._window._asdict().items())
        return (
            f"{self.in_channels}, {self.out_channels}, {geometry}, groups={self.groups}, bias={self.bias is not None}"
        )

    def _sites_of(self, x: SparseTensor) -> Sites:
        name = type(self).__name__
        check_tensor(name, x, planning=True)
        sites = x.sites
        check_axes(name, sites, len(self._window.kernel))
        return sites

    def _convolve(self, x: SparseTensor, sites: Sites, taps: Taps) -> SparseTensor:
        name, weight, bias = type(self).__name__, self.weight, self.bias
        if weight.shape[:-2] != self._window.kernel:
            raise ValueError(
                f"{name}: weight has been given the shape {tuple(weight.shape)}, but kernel_size is "
                f"{self._window.kernel}. Keep the layout (*kernel_size, in_channels / groups, out_channels)."
            )
        operands = prepare(name, x.features, weight, bias, self.groups)
        return trusted_tensor(conv(*operands, taps, groups=self.groups, bias=bias), sites)


def check_axes(caller: str, sites: Sites, ndim: int) -> None:
    if sites.ndim != ndim:
        raise ValueError(
            f"{caller}: the input has {sites.ndim} axes, but the layer has {ndim}. Build it with that ndim."
        )


def axis_count(caller: str, kernel_size: Size, ndim: int | None) -> int:
    """`ndim` if given, else the length of `kernel_size`, else 3."""
    if ndim is None:
        ndim = np.size(kernel_size) if np.ndim(kernel_size) else 3
    return as_integer(caller, "ndim", ndim, 1, 4)


class SubMConv(_Convolution):
    """`subm_conv` with its parameters. A single `kernel_size` is for `ndim` axes, 3 by default.

    >>> import torch, voxloom as vl
    >>> x = vl.SparseTensor(torch.ones(2, 4), torch.tensor([[0, 0, 0], [0, 0, 1]]))
    >>> vl.nn.SubMConv(4, 16, 3)(x).features.shape
    torch.Size([2, 16])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        *,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        ndim: int | None = None,
    ) -> None:
        window = centered_window("SubMConv", axis_count("SubMConv", kernel_size, ndim), kernel_size, dilation)
        super().__init__(in_channels, out_channels, window, groups, bias)

    def forward(self, x: SparseTensor) -> SparseTensor:
        sites = self._sites_of(x)
        return self._convolve(x, sites, sites._plan_submanifold(self._window))


class SparseConv(_Convolution):
    """`sparse_conv` with its parameters. A single `kernel_size` is for `ndim` axes, 3 by default."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        *,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        ndim: int | None = None,
    ) -> None:
        ndim = axis_count("SparseConv", kernel_size, ndim)
        window = make_window("SparseConv", ndim, kernel_size, stride, padding, dilation)
        super().__init__(in_channels, out_channels, window, groups, bias)

    def forward(self, x: SparseTensor, onto: Sites | SparseTensor | None = None) -> SparseTensor:
        return self._convolve(x, *self._sites_of(x)._plan("SparseConv", self._window, onto))


class SparseConvTranspose(_Convolution):
    """`sparse_conv_transpose` with its parameters. Call it as `layer(x, onto=skip)` to go back up a U-Net."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        *,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        ndim: int | None = None,
    ) -> None:
        name = "SparseConvTranspose"
        ndim = axis_count(name, kernel_size, ndim)
        window = make_window(name, ndim, kernel_size, stride, padding, dilation)
        super().__init__(in_channels, out_channels, window, groups, bias)
        self.output_padding = as_integers(name, "output_padding", output_padding, ndim, 0, MAX_STEP)

    def forward(self, x: SparseTensor, onto: Sites | SparseTensor | None = None) -> SparseTensor:
        plan = self._sites_of(x)._plan_transposed("SparseConvTranspose", self._window, self.output_padding, onto)
        return self._convolve(x, *plan)
