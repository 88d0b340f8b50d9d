"""Convolution layers. Their kernel maps are `Taps`: a tap is one offset of the kernel."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn

from voxloom.frameworks.checks import as_integer, as_integers
from voxloom.frameworks.torch import FLOATS
from voxloom.nn._fusion import NO_EPILOGUE, Chain, Fusible
from voxloom.primitives import Taps
from voxloom.runtime.torch_internals import any_autocast, is_dynamo_compiling, own_tensors
from voxloom.sparse import Sites, SparseTensor, plans
from voxloom.sparse.convolution import prepare
from voxloom.sparse.limits import MAX_WEIGHTS
from voxloom.sparse.tensor import check_tensor, trusted_tensor
from voxloom.sparse.window import MAX_STEP, Size, Window, axes_advice, centered_window, make_window


class _Convolution(Fusible, nn.Module):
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
        self._window, self._shape = window, shape
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(self.out_channels)) if bias else None
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._shape = *self._window.kernel, self.in_channels // self.groups, self.out_channels  # 0.1.0 saved none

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

    def _plan(self, sites: Sites, onto: Any) -> tuple[Sites, Taps]:
        raise NotImplementedError

    def _fuse(self, x: SparseTensor, chain: Chain | None, onto: Any = None) -> SparseTensor:
        weight: Any = own_tensors(self)[0].get("weight")  # None if it is pruned or parametrised
        bias, dtype = self.bias, None
        if type(x) is SparseTensor and self.groups == 1:
            features, coords, shape = x._features, x._sites._coords, self._shape
            if type(coords) is torch.Tensor and coords.shape[1] == len(shape) - 2:
                dtype = fast_path_dtype(features, coords, weight, bias, shape, self.in_channels, self.out_channels)
        if dtype is None:
            features, weight = self._checked(x)
        else:
            features, weight = features if features.dtype is dtype else features.to(dtype), weight.flatten(0, -3)
        sites, taps = self._plan(x._sites, onto)
        epilogue = NO_EPILOGUE
        if chain is not None:
            epilogue = chain.epilogue(sites, weight.shape[2], features.dtype)
            if taps.symmetric:  # within a network, more layers will use this map
                taps.schedule()
        return trusted_tensor(epilogue.convolve(features, weight, taps, bias, sites._batch, self.groups), sites)

    def _checked(self, x: SparseTensor) -> tuple[torch.Tensor, torch.Tensor]:
        name, weight, kernel = type(self).__name__, self.weight, self._window.kernel
        check_tensor(name, x, planning=True)
        check_axes(name, x._sites, len(kernel))
        if weight.shape[:-2] != kernel:
            raise ValueError(
                f"{name}: weight has been given the shape {tuple(weight.shape)}, but kernel_size is {kernel}. "
                "Keep the layout (*kernel_size, in_channels / groups, out_channels)."
            )
        return prepare(name, x._features, weight, self.bias, self.groups)


def fast_path_dtype(
    x: Any, sites: torch.Tensor, weight: Any, bias: Any, shape: tuple[int, ...], c_in: int, c_out: int
) -> torch.dtype | None:
    """The type in which to convolve operands that plainly fit; None for any others, which need `prepare`.

    This is a short cut, as a GPU waits for the checks of every layer. `sites` is any tensor with a row for each.
    """
    if is_dynamo_compiling() or type(x) is not torch.Tensor or weight is None or weight.shape != shape:
        return None
    device, dtype = x.device, x.dtype
    if x.shape != (sites.shape[0], c_in) or weight.device != device or sites.device != device or dtype not in FLOATS:
        return None
    if bias is not None and (bias.shape != (c_out,) or bias.device != device or bias.dtype is not weight.dtype):
        return None
    if any_autocast():
        mixed = x.is_cuda and torch.is_autocast_enabled("cuda") and weight.dtype is torch.float32 and dtype.itemsize < 8
        return torch.get_autocast_dtype("cuda") if mixed else None
    return dtype if dtype is weight.dtype else None


def check_axes(caller: str, sites: Sites, ndim: int) -> None:
    if sites.ndim != ndim:
        advice = axes_advice(sites.ndim, ndim, "Build it with that ndim.")
        raise ValueError(f"{caller}: the input has {sites.ndim} axes, but the layer has {ndim}. {advice}")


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

    _fuses = SparseTensor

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
        return self._fuse(x, None)

    def _plan(self, sites: Sites, onto: Any) -> tuple[Sites, Taps]:
        if onto is not None:
            raise TypeError("SubMConv: onto was given, but this layer keeps its input's sites. Use SparseConv.")
        return sites, plans.submanifold(sites, self._window)


class SparseConv(_Convolution):
    """`sparse_conv` with its parameters. A single `kernel_size` is for `ndim` axes, 3 by default."""

    _fuses = SparseTensor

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
        return self._fuse(x, None, onto)

    def _plan(self, sites: Sites, onto: Any) -> tuple[Sites, Taps]:
        return plans.strided("SparseConv", sites, self._window, onto)


class SparseConvTranspose(_Convolution):
    """`sparse_conv_transpose` with its parameters. Call it as `layer(x, onto=skip)` to go back up a U-Net."""

    _fuses = SparseTensor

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
        return self._fuse(x, None, onto)

    def _plan(self, sites: Sites, onto: Any) -> tuple[Sites, Taps]:
        return plans.transposed("SparseConvTranspose", sites, self._window, self.output_padding, onto)
