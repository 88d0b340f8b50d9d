"""The convolution layers."""

import math
from typing import Any

import torch
from torch import nn

from voxloom.compat.cumm.tensorview.gemm import Activation
from voxloom.compat.spconv import constants
from voxloom.compat.spconv.core import ConvAlgo
from voxloom.compat.spconv.pytorch._maps import IndiceData, WindowLayer
from voxloom.compat.spconv.pytorch.core import SparseConvTensor, expand_nd, require_sparse
from voxloom.frameworks.checks import as_integer, check_choice
from voxloom.nn._convolution import fast_path_dtype
from voxloom.nn._fusion import NO_EPILOGUE, Chain, Epilogue, Fusible
from voxloom.primitives import conv
from voxloom.runtime.torch_internals import parameter
from voxloom.sparse.convolution import prepare
from voxloom.sparse.window import Size

_NO_ACTIVATION, _RELU = Activation.None_, Epilogue(relu=True)


class SparseConvolution(Fusible, WindowLayer):
    """Any of the convolutions. `weight` is (out_channels, *kernel_size, in_channels).

    `algo`, `fp32_accum` and `large_kernel_fast_algo` choose among spconv's kernels, and have no effect.
    """

    bias: nn.Parameter | None
    _fuses = SparseConvTensor

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Size = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        act_type: Activation = Activation.None_,
        act_alpha: float = 0,
        act_beta: float = 0,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        geometry, caller = (kernel_size, stride, padding, dilation), type(self).__name__
        super().__init__(ndim, geometry, subm, indice_key, algo, record_voxel_count and not inverse, name)
        self.in_channels = as_integer(caller, "in_channels", in_channels, 1)
        self.out_channels = as_integer(caller, "out_channels", out_channels, 1)
        self.groups, self.transposed, self.inverse = groups, transposed, inverse
        self.output_padding, self.fp32_accum = expand_nd(ndim, output_padding), fp32_accum
        self.act_type, self.act_alpha, self.act_beta = act_type, act_alpha, act_beta
        self.conv1x1 = math.prod(self.kernel_size) == 1 and (subm or math.prod(self.stride) == 1)
        if groups != 1:
            raise ValueError(f"{caller}: groups is {groups}, but spconv has no groups. Use the layers of voxloom.nn.")
        if constants.FILTER_HWIO or not constants.ALL_WEIGHT_IS_KRSC:
            raise NotImplementedError(
                f"{caller}: spconv.constants asks for another layout of the weights, which are always KRSC here. "
                "Leave FILTER_HWIO and ALL_WEIGHT_IS_KRSC alone, and set SAVED_WEIGHT_LAYOUT to load others."
            )
        if self.conv1x1 and not subm and any(self.padding):
            raise ValueError(f"{caller}: padding is {self.padding}, with a kernel and stride of 1. Pass padding=0.")
        self.weight_shape = [self.out_channels, *self.kernel_size, self.in_channels]
        self.weight = nn.Parameter(torch.empty(self.weight_shape, device=device, dtype=dtype))
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(out_channels)) if bias else None)
        self.reset_parameters()
        self.register_load_state_dict_pre_hook(_reorder_saved_weight)

    def reset_parameters(self) -> None:
        bound = (math.prod(self.kernel_size) * self.in_channels) ** -0.5
        for tensor in self.parameters():
            nn.init.uniform_(tensor, -bound, bound)

    def is_inverseable(self) -> bool:
        return self.indice_key is not None and not self.subm

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}, bias={self.bias is not None}"

    def forward(self, input: SparseConvTensor, add_input: SparseConvTensor | None = None) -> SparseConvTensor:
        """Convolve, add the features of `add_input`, and apply the activation that `act_type` names."""
        if self.act_type is _NO_ACTIVATION and add_input is None:
            return self._convolve(input, NO_EPILOGUE)
        activation = self.act_type.name  # by name, as it may be the real cumm's
        y = self._convolve(input, _RELU if activation == "ReLU" and add_input is None else NO_EPILOGUE)
        if add_input is not None:
            y = y + add_input
            y = y.replace_feature(y.features.relu()) if activation == "ReLU" else y
        if activation == "Sigmoid":
            return y.replace_feature(y.features.sigmoid())
        if activation == "LeakyReLU":
            return y.replace_feature(nn.functional.leaky_relu(y.features, self.act_alpha))
        return y

    def _fuse(self, input: SparseConvTensor, chain: Chain) -> SparseConvTensor:
        if self.act_type is not _NO_ACTIVATION:
            return self.forward(input)
        return self._convolve(input, chain.epilogue(None, self.out_channels, input._features.dtype))

    def _convolve(self, input: SparseConvTensor, epilogue: Epilogue) -> SparseConvTensor:
        x, weight, bias = self._operands(input)
        if self.conv1x1:
            output, y = input.shadow_copy(), x @ weight[0]
        else:
            data, output = self._plan(input)
            if data._distinct.lowest is None or not (self.subm or self.inverse):
                taps = data._taps.reversed() if self.inverse else data._taps
                output._features = epilogue.convolve(x, weight, taps, bias, None)
                return output
            y = _convolve_repeated(x, weight.to(x.dtype), data)
        output._features = epilogue.apply(y if bias is None else y + bias.to(y.dtype), None)
        return output

    def _operands(self, input: SparseConvTensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """The checked features, in the type to convolve in; the weight as (K, in_channels, out_channels); the bias."""
        require_sparse(self, input)
        x, weight, bias = input._features, parameter(self, "weight"), parameter(self, "bias")
        inputs, outputs = self.in_channels, self.out_channels
        shape = outputs, *self.kernel_size, inputs
        dtype = None if self.conv1x1 else fast_path_dtype(x, input._rows._column, weight, bias, shape, inputs, outputs)
        if dtype is not None:
            return x if x.dtype is dtype else x.to(dtype), _by_tap(weight), bias
        if weight.shape != shape or x.ndim != 2 or x.shape[1] != inputs:
            raise ValueError(
                f"{type(self).__name__}: features has shape {tuple(x.shape)} and weight {tuple(weight.shape)}. "
                f"The layer was built for {inputs} channels, and a weight of {shape}."
            )
        if self.conv1x1:  # spconv reshapes this weight where it should transpose it, and checkpoints depend on that
            return *prepare(type(self).__name__, x, weight.reshape(inputs, outputs), bias, 1), bias
        return *prepare(type(self).__name__, x, weight.movedim(0, -1), bias, 1), bias


def _convolve_repeated(x: torch.Tensor, weight: torch.Tensor, data: IndiceData) -> torch.Tensor:
    """Convolve onto rows that repeat sites: each site once, but a submanifold row reads itself at the centre."""
    if not data.is_subm:
        return data._distinct.spread(conv(x, weight, data._taps.reversed()))
    return torch.addmm(data._distinct.spread(conv(x, weight, data._without_center())), x, weight[len(weight) // 2])


def _by_tap(weight: torch.Tensor) -> torch.Tensor:
    """A (K, in_channels, out_channels) view. Inference waits for Python, so it takes one step where it can."""
    if torch.is_grad_enabled() or not weight.is_contiguous():
        return weight.flatten(1, -2).permute(1, 2, 0)
    outputs, *kernel, inputs = weight.shape
    taps = math.prod(kernel)
    return weight.as_strided((taps, inputs, outputs), (inputs, 1, taps * inputs))


def _reorder_saved_weight(layer: SparseConvolution, state: dict[str, Any], prefix: str, *_: Any) -> None:
    layout, key = constants.SAVED_WEIGHT_LAYOUT or "KRSC", prefix + "weight"
    check_choice("spconv", "SPCONV_SAVED_WEIGHT_LAYOUT", layout, ("KRSC", "RSKC", "RSCK"))
    if layout != "KRSC" and key in state:
        state[key] = state[key].movedim(layout.index("K") - 4, 0)


class _Windowed(SparseConvolution):
    _kind: tuple[str, ...] = ()

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        **options: Any,
    ) -> None:
        options |= dict.fromkeys(self._kind, True) | {"indice_key": indice_key, "algo": algo, "fp32_accum": fp32_accum}
        geometry = kernel_size, stride, padding, dilation
        super().__init__(self._axes, in_channels, out_channels, *geometry, groups, bias, **options)


class _Inverse(SparseConvolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        indice_key: str,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        **options: Any,
    ) -> None:
        options |= {"bias": bias, "indice_key": indice_key, "algo": algo, "fp32_accum": fp32_accum}
        super().__init__(self._axes, in_channels, out_channels, kernel_size, inverse=True, **options)


SparseConv1d, SparseConv2d, SparseConv3d, SparseConv4d = _Windowed._family("SparseConv")
SubMConv1d, SubMConv2d, SubMConv3d, SubMConv4d = _Windowed._family("SubMConv", _kind=("subm",))
SparseConvTranspose1d, SparseConvTranspose2d, SparseConvTranspose3d, SparseConvTranspose4d = _Windowed._family(
    "SparseConvTranspose", _kind=("transposed",)
)
SparseInverseConv1d, SparseInverseConv2d, SparseInverseConv3d, SparseInverseConv4d = _Inverse._family(
    "SparseInverseConv"
)
