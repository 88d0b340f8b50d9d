"""Stands in for `paddle.sparse.nn.functional`. Tensors are COO, (N, D, H, W, C), and outputs are sorted."""

from typing import Any

import paddle

from voxloom.compat._distinct import Distinct
from voxloom.compat.paddle._forward import forwarder
from voxloom.compat.paddle.sparse.nn._options import as_padding, warn_ignored
from voxloom.frameworks import Array, common_framework
from voxloom.frameworks.base import FLOAT_TYPES
from voxloom.frameworks.checks import check_array, check_choice
from voxloom.primitives import Taps, conv
from voxloom.primitives.reduction import pool
from voxloom.sparse import Sites, plans
from voxloom.sparse.convolution import prepare
from voxloom.sparse.kernel_map import KernelMap
from voxloom.sparse.window import Size, make_window


def conv3d(
    x: Array,
    weight: Array,
    bias: Array = None,
    stride: Size = 1,
    padding: Any = 0,
    dilation: Size = 1,
    groups: int = 1,
    data_format: str = "NDHWC",
    name: str | None = None,
) -> Array:
    """Convolve with a (kD, kH, kW, Cin / groups, Cout) weight, onto every site that an input reaches."""
    distinct, values, flat = _operands("conv3d", x, weight, bias, groups, data_format)
    window = make_window("conv3d", 3, weight.shape[:3], stride, as_padding("conv3d", padding), dilation)
    sites, taps = plans.strided("conv3d", distinct.sites, window)
    return _coo(conv(values, flat, taps, groups=groups, bias=bias), sites, x)


def subm_conv3d(
    x: Array,
    weight: Array,
    bias: Array = None,
    stride: Size = 1,
    padding: Any = 0,
    dilation: Size = 1,
    groups: int = 1,
    data_format: str = "NDHWC",
    key: str | None = None,
    name: str | None = None,
) -> Array:
    """Convolve onto the input's own sites, with the kernel centred. `stride`, `padding` and `key` have no effect."""
    distinct, values, flat = _operands("subm_conv3d", x, weight, bias, groups, data_format)
    window = make_window("subm_conv3d", 3, weight.shape[:3], 1, 0, dilation)
    window = window._replace(padding=tuple(k // 2 * d for k, d in zip(window.kernel, window.dilation)))
    sites, taps = plans.strided("subm_conv3d", distinct.sites, window, distinct.sites.downsample(1))
    return _coo(conv(values, flat, taps, groups=groups, bias=bias), sites, x)


subm_conv3d_igemm = subm_conv3d


def max_pool3d(
    x: Array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    data_format: str = "NDHWC",
    name: str | None = None,
) -> Array:
    """The largest stored value in each window. Every tied input gets the whole gradient."""
    padding = as_padding("max_pool3d", padding, ceil_mode)
    if ceil_mode:
        warn_ignored("max_pool3d", "ceil_mode is ignored")
    return _pool("max_pool3d", x, (kernel_size, stride, padding, 1), data_format)[0]


def max_pool3d_with_rulebook(
    x: Array, kernel_sizes: Size, paddings: Size = 0, dilations: Size = 1, strides: Size | None = None
) -> tuple[Array, Array, Array]:
    """`max_pool3d` in the form of Paddle's kernel, which also takes a dilation and tells what it paired.

    Returns:
        The pooled tensor; the rulebook, (3, L) in the type of the indices, whose columns are (tap, input row,
        output row), sorted by tap and then input row; and the number of those for each tap, in int32.
    """
    y, distinct, sites, taps = _pool(
        "max_pool3d_with_rulebook", x, (kernel_sizes, strides, paddings, dilations), "NDHWC"
    )
    if distinct.lowest is not None:  # each repeat feeds what its site does
        taps = Taps.from_table(taps.reversed().table.index_select(distinct.lowest, axis=1), sites.batch).reversed()
    book = KernelMap(sites, taps).rulebook()
    return (
        y,
        paddle.stack([book.taps, book.inputs, book.outputs]).astype(x.indices().dtype),
        book.counts.astype("int32"),
    )


def _pool(caller: str, x: Array, geometry: tuple[Any, ...], data_format: str) -> tuple[Array, Distinct, Sites, Taps]:
    distinct, values = _unpack(caller, x, data_format)
    kernel, stride, padding, dilation = geometry
    window = make_window(caller, 3, kernel, kernel if stride is None else stride, padding, dilation)
    sites, taps = plans.strided(caller, distinct.sites, window)
    return _coo(pool(distinct.max(values), taps, "max", every_tie=True), sites, x), distinct, sites, taps


def _operands(
    caller: str, x: Array, weight: Array, bias: Array, groups: int, data_format: str
) -> tuple[Distinct, Array, Array]:
    """The sites, the sum of the values on each, and the weight as (K, Cin / groups, Cout)."""
    distinct, values = _unpack(caller, x, data_format)
    framework = common_framework(caller, weight=weight, x=values)
    check_array(caller, "weight", framework, weight, ("kD", "kH", "kW", "Cin", "Cout"), FLOAT_TYPES)
    values, weight = prepare(caller, values, weight, bias, groups)
    return distinct, distinct.sum(values), weight


def _unpack(caller: str, x: Array, data_format: str) -> tuple[Distinct, Array]:
    if not paddle.in_dynamic_mode():
        raise NotImplementedError(
            f"{caller}: Paddle is in static mode, but voxloom's kernels run in dynamic mode only. "
            "Call paddle.disable_static(), and keep this layer out of paddle.jit.to_static and paddle.jit.save."
        )
    check_choice(caller, "data_format", data_format, ("NDHWC",))
    if not paddle.is_tensor(x) or not x.is_sparse_coo() or (len(x.shape), x.indices().shape[0]) != (5, 4):
        raise TypeError(
            f"{caller}: x is not a sparse COO tensor of shape (N, D, H, W, C) with only C dense. "
            "Make one with dense.to_sparse_coo(4)."
        )
    indices, values = x.indices(), x.values()
    check_array(caller, "x.values()", common_framework(caller, x=values), values, (indices.shape[1], "C"), FLOAT_TYPES)
    return Distinct.of(caller, indices[1:].T, indices[0], tuple(x.shape[1:4]), x.shape[0]), values


def _coo(values: Array, sites: Sites, like: Array) -> Array:
    indices = paddle.concat([sites.batch.unsqueeze(0), sites.coords.T]).astype(like.indices().dtype)
    shape = [like.shape[0], *(sites.shape or ()), values.shape[1]]
    return paddle._C_ops.sparse_sparse_coo_tensor(values, indices, shape)  # the public function fails on no entries


__getattr__ = forwarder(__name__)
