"""What custom layers call: output sizes, and kernel maps as pairs of rows."""

from collections.abc import Sequence
from typing import Any

import torch

from voxloom.compat._pairs import taps_of_pairs
from voxloom.compat._unsupported import others_unsupported
from voxloom.compat.cumm.tensorview.gemm import Activation
from voxloom.compat.spconv.core import ConvAlgo
from voxloom.compat.spconv.pytorch._maps import IndiceData, WindowLayer
from voxloom.compat.spconv.pytorch.core import SparseConvTensor, expand_nd
from voxloom.primitives import conv
from voxloom.sparse.convolution import prepare

Sizes = Sequence[int]


def get_conv_output_size(
    input_size: Sizes, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[int]:
    """A kernel of -1 spans its axis."""
    axes = zip(input_size, kernel_size, stride, padding, dilation)
    return [1 if k == -1 else (n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]


def get_deconv_output_size(
    input_size: Sizes, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, output_padding: Sizes
) -> list[int]:
    """As in spconv, the dilation is ignored."""
    if -1 in kernel_size:
        raise ValueError(f"get_deconv_output_size: kernel_size is {kernel_size}. Pass a positive size for each axis.")
    axes = zip(input_size, kernel_size, stride, padding, output_padding)
    return [(n - 1) * s - 2 * p + k + extra for n, k, s, p, extra in axes]


def get_indice_pairs(
    indices: torch.Tensor,
    batch_size: int,
    spatial_shape: Sizes,
    algo: ConvAlgo,
    ksize: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    out_padding: Sizes,
    subm: bool = False,
    transpose: bool = False,
    num_out_act_bound: int = -1,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The outputs' indices, and the `indice_pairs` and `indice_pair_num` of such a layer's stored map."""
    layer = WindowLayer(len(spatial_shape), (ksize, stride, padding, dilation), subm, None, algo, False, None)
    layer.transposed, layer.output_padding = transpose, expand_nd(layer.ndim, out_padding)
    data = IndiceData(layer, SparseConvTensor(indices, indices, spatial_shape, batch_size))
    return data.out_indices, data.indice_pairs, data.indice_pair_num


def indice_conv(
    features: torch.Tensor,
    filters: torch.Tensor,
    indice_pairs: torch.Tensor,
    indice_pair_num: torch.Tensor,
    num_activate_out: int,
    inverse: bool = False,
    subm: bool = False,
    algo: ConvAlgo = ConvAlgo.Native,
    timer: Any = None,
    bias: torch.Tensor | None = None,
    act_alpha: float = 0,
    act_beta: float = 0,
    act_type: Activation = Activation.None_,
) -> torch.Tensor:
    """Convolve along given pairs, with (out_channels, *kernel_size, in_channels) filters. It has gradients."""
    if act_type.name != "None_":
        raise NotImplementedError(f"indice_conv: act_type is {act_type}. Apply the activation to the result instead.")
    features, weight = prepare("indice_conv", features, filters.movedim(0, -1), bias, 1)
    if indice_pairs.shape[:2] != (2, len(weight)):
        raise ValueError(
            f"indice_conv: indice_pairs has shape {tuple(indice_pairs.shape)}, for a kernel of {len(weight)} taps. "
            "Pass (2, taps, N)."
        )
    pairs = indice_pairs.int().unbind()[:: -1 if inverse else 1]
    return conv(features, weight, taps_of_pairs("indice_conv", pairs, features, num_activate_out), bias=bias)


__getattr__ = others_unsupported("spconv.pytorch.ops")
