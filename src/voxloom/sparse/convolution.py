"""Submanifold, strided and transposed convolution: one primitive under three planners."""

import math
from typing import Any

from voxloom.frameworks import Array, common_framework
from voxloom.frameworks.base import FLOAT_TYPES
from voxloom.frameworks.checks import as_integer, check_array
from voxloom.primitives import conv
from voxloom.sparse import plans
from voxloom.sparse.limits import MAX_WEIGHTS
from voxloom.sparse.sites import Sites
from voxloom.sparse.tensor import SparseTensor, check_tensor, trusted_tensor
from voxloom.sparse.window import Size, axes_advice, centered_window, make_window


def subm_conv(
    x: SparseTensor, weight: Array, bias: Array = None, *, dilation: Size = 1, groups: int = 1
) -> SparseTensor:
    """Convolve, and keep only the input's own sites, in their order.

    Args:
        x: Features of Cin channels.
        weight: (*kernel, Cin / groups, Cout), odd on every kernel axis. It is not flipped.
        bias: (Cout,).
        dilation: The spacing of the taps, for all axes or for each.
        groups: Each group of output channels reads only its own group of input channels.

    >>> import numpy as np, voxloom as vl
    >>> x = vl.SparseTensor(np.array([[1.0], [10.0], [100.0]]), np.array([[0], [1], [2]]))
    >>> vl.subm_conv(x, np.array([1.0, 2.0, 3.0]).reshape(3, 1, 1)).features.tolist()
    [[32.0], [321.0], [210.0]]
    """
    kernel = _kernel_size("subm_conv", x, weight)
    operands = prepare("subm_conv", x.features, weight, bias, groups)
    taps = plans.submanifold(x.sites, centered_window("subm_conv", len(kernel), kernel, dilation))
    return trusted_tensor(conv(*operands, taps, groups=int(groups), bias=bias), x.sites)


def sparse_conv(
    x: SparseTensor,
    weight: Array,
    bias: Array = None,
    *,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
    onto: Sites | SparseTensor | None = None,
) -> SparseTensor:
    """Convolve. Input c feeds output o through tap t when c = o·stride − padding + t·dilation.

    The output has every site that some input feeds, sorted. If `x` has a shape, the output's follows
    the dense formula and clips it.

    Args:
        x: Features of Cin channels.
        weight: (*kernel, Cin / groups, Cout).
        bias: (Cout,).
        stride: For all axes or for each.
        padding: Likewise.
        dilation: Likewise.
        groups: Each group of output channels reads only its own group of input channels.
        onto: Compute exactly these sites, in their order. Those that nothing feeds get the bias.

    >>> import numpy as np, voxloom as vl
    >>> x = vl.SparseTensor(np.array([[1.0], [2.0], [4.0], [8.0]]), np.array([[-3], [-2], [-1], [0]]))
    >>> y = vl.sparse_conv(x, np.ones((2, 1, 1)), stride=2)
    >>> y.coords.tolist(), y.features.tolist()
    ([[-2], [-1], [0]], [[1.0], [6.0], [8.0]])
    """
    kernel = _kernel_size("sparse_conv", x, weight)
    operands = prepare("sparse_conv", x.features, weight, bias, groups)
    window = make_window("sparse_conv", len(kernel), kernel, stride, padding, dilation)
    sites, taps = plans.strided("sparse_conv", x.sites, window, onto)
    return trusted_tensor(conv(*operands, taps, groups=int(groups), bias=bias), sites)


def sparse_conv_transpose(
    x: SparseTensor,
    weight: Array,
    bias: Array = None,
    *,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
    onto: Sites | SparseTensor | None = None,
) -> SparseTensor:
    """Convolve the other way: input o feeds output c through tap t when c = o·stride − padding + t·dilation.

    The arguments are those of `sparse_conv`; `output_padding` only enlarges the output's shape.
    To go back up a U-Net, pass the finer level as `onto`: the map of the way down is then reused.

    >>> import numpy as np, voxloom as vl
    >>> x = vl.SparseTensor(np.array([[1.0]]), np.array([[0]]))
    >>> y = vl.sparse_conv_transpose(x, np.array([2.0, 3.0]).reshape(2, 1, 1), stride=2)
    >>> y.coords.tolist(), y.features.tolist()
    ([[0], [1]], [[2.0], [3.0]])
    """
    caller = "sparse_conv_transpose"
    kernel = _kernel_size(caller, x, weight)
    operands = prepare(caller, x.features, weight, bias, groups)
    window = make_window(caller, len(kernel), kernel, stride, padding, dilation)
    sites, taps = plans.transposed(caller, x.sites, window, output_padding, onto)
    return trusted_tensor(conv(*operands, taps, groups=int(groups), bias=bias), sites)


def _kernel_size(caller: str, x: SparseTensor, weight: Array) -> tuple[Any, ...]:
    check_tensor(caller, x, planning=True)
    common_framework(caller, weight=weight)
    if len(weight.shape) != x.sites.ndim + 2:
        raise ValueError(
            f"{caller}: weight has shape {tuple(weight.shape)}, but x has {x.sites.ndim} axes. "
            + axes_advice(x.sites.ndim, len(weight.shape) - 2, "Pass (*kernel, Cin / groups, Cout), a size per axis.")
        )
    return tuple(weight.shape[:-2])


def prepare(caller: str, features: Array, weight: Array, bias: Array, groups: int) -> tuple[Array, Array]:
    """Check a convolution's operands. Returns the features and a (K, Cin / groups, Cout) weight, of one type."""
    framework = common_framework(caller, features=features, weight=weight, bias=bias)
    groups = as_integer(caller, "groups", groups, 1)
    *kernel, c_in, c_out = weight.shape
    if c_in * groups != features.shape[1] or c_out % groups or not c_in or not c_out:
        raise ValueError(
            f"{caller}: weight has shape {tuple(weight.shape)}, for features of {features.shape[1]} channels and "
            f"groups={groups}. Pass (*kernel, Cin / groups, Cout), where Cin and Cout are positive multiples of groups."
        )
    if math.prod(weight.shape) > MAX_WEIGHTS:
        raise ValueError(
            f"{caller}: weight has shape {tuple(weight.shape)}, and the limit is {MAX_WEIGHTS:,} values. "
            "Use fewer channels, or a smaller kernel."
        )
    if bias is not None:
        check_array(caller, "bias", framework, bias, (c_out,), FLOAT_TYPES)
    types, mixed = (framework.dtype(features), framework.dtype(weight)), framework.autocast_dtype(features)
    if mixed is not None and "float64" not in types and types[1] in FLOAT_TYPES:
        features, weight = framework.astype(features, mixed), framework.astype(weight, mixed)
    elif types[0] != types[1]:
        raise TypeError(
            f"{caller}: features has type {types[0]}, but weight has type {types[1]}. Convert one, or use autocast."
        )
    return features, framework.reshape(weight, (math.prod(kernel), c_in, c_out))
