"""The convolutions. A kernel is (offsets, Cin, Cout), or (Cin, Cout) for one offset without a stride."""

from typing import Any

import torch
from torch import nn

from voxloom.compat.MinkowskiEngine.MinkowskiCommon import MinkowskiModuleBase
from voxloom.compat.MinkowskiEngine.MinkowskiKernelGenerator import KernelGenerator
from voxloom.compat.MinkowskiEngine.MinkowskiSparseTensor import SparseTensor
from voxloom.nn._fusion import NO_EPILOGUE, Chain, Fusible
from voxloom.sparse.convolution import prepare


def check_input(layer: Any, input: Any) -> None:
    name = type(layer).__name__
    if not isinstance(input, SparseTensor):
        raise TypeError(f"{name}: the input is a {type(input).__name__}. Pass a SparseTensor, as from field.sparse().")
    if layer.dimension != input._manager.D:
        raise ValueError(f"{name}: the input has {input.D} axes, but the layer {layer.dimension}. Make them equal.")


class _Convolution(Fusible, MinkowskiModuleBase):
    _fuses = SparseTensor
    is_transpose = use_mm = False

    def __init__(self, c_in: int, c_out: int, generator: KernelGenerator, shape: tuple[int, ...], bias: bool) -> None:
        super().__init__()
        self.in_channels, self.out_channels = c_in, c_out
        self.kernel_generator, self.dimension = generator, generator.dimension
        self.kernel = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(1, c_out)) if bias else None
        self.reset_parameters(self.is_transpose)

    def reset_parameters(self, is_transpose: bool = False) -> None:
        fan = (self.out_channels if is_transpose else self.in_channels) * self.kernel_generator.kernel_volume
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -(fan**-0.5), fan**-0.5)

    def _weight(self) -> tuple[torch.Tensor, int]:
        """In the native layout, with the number of groups."""
        return self.kernel, 1

    def forward(self, input: SparseTensor, coordinates: Any = None) -> SparseTensor:
        """`coordinates`, as a key, a sparse tensor or a tensor, are where to compute the outputs."""
        return self._fuse(input, None, coordinates)

    def _fuse(self, input: SparseTensor, chain: Chain | None, coordinates: Any = None) -> SparseTensor:
        check_input(self, input)
        name, generator = type(self).__name__, self.kernel_generator
        bias = None if self.bias is None else self.bias.flatten()
        if self.use_mm:
            return input._with(nn.functional.linear(input._F, self.kernel.T, bias))
        (weight, groups), manager, in_key = self._weight(), input._manager, input.coordinate_map_key
        if weight.ndim != 3 or len(weight) != generator.kernel_volume:
            raise ValueError(
                f"{name}: kernel has been given the shape {tuple(self.kernel.shape)}. Keep its "
                f"{generator.kernel_volume} offsets on the first axis."
            )
        features, weight = prepare(name, input._native().features, weight, bias, groups)
        out_key = manager.output_key(in_key, generator, self.is_transpose, coordinates)
        taps = manager.taps(in_key, out_key, generator.region(), self.is_transpose)
        sites = manager.get_map(out_key).sites
        epilogue = NO_EPILOGUE if chain is None else chain.epilogue(sites, weight.size(2), features.dtype)
        return input._on(epilogue.convolve(features, weight, taps, bias, sites._batch, groups), out_key)

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, out={self.out_channels}, {self.kernel_generator}"


class MinkowskiConvolutionBase(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: Any = None,
        dimension: int | None = None,
    ) -> None:
        generator = kernel_generator or KernelGenerator(kernel_size, stride, dilation, dimension=dimension)
        generator.expand_coordinates = expand_coordinates
        use_mm = generator.kernel_volume == 1 and generator.requires_strided_coordinates
        shape = (generator.kernel_volume, in_channels, out_channels)[use_mm:]
        super().__init__(in_channels, out_channels, generator, shape, bias)
        self.use_mm = use_mm


class MinkowskiConvolution(MinkowskiConvolutionBase):
    """Keeps its input's coordinates or, with a stride, takes the occupied cells of the coarser lattice."""


class MinkowskiConvolutionTranspose(MinkowskiConvolutionBase):
    """Goes up to the coordinates that the manager has at the finer stride. If it has none, it generates them."""

    is_transpose = True


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    """Goes up to every coordinate that the kernel reaches."""

    is_transpose = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: Any = None,
        dimension: int | None = None,
    ) -> None:
        geometry = kernel_size, stride, dilation
        super().__init__(in_channels, out_channels, *geometry, bias, kernel_generator, True, None, dimension)


class MinkowskiChannelwiseConvolution(_Convolution):
    """A depthwise convolution, whose kernel is (offsets, C)."""

    def __init__(
        self,
        in_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int = -1,
    ) -> None:
        generator = kernel_generator or KernelGenerator(kernel_size, stride, dilation, dimension=dimension)
        super().__init__(in_channels, in_channels, generator, (generator.kernel_volume, in_channels), bias)

    def _weight(self) -> tuple[torch.Tensor, int]:
        return self.kernel[:, None], self.in_channels
