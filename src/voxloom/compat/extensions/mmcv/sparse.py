"""mmcv's own sparse convolution, a copy of spconv 1.

A map reaches callers as `pairs`, (K, 2, N): for each tap, its input rows and their output rows, padded with -1.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.functional import vjp
from torch.utils.weak import WeakTensorKeyDictionary

from voxloom.compat._distinct import Distinct
from voxloom.compat._pairs import pairs_of_table, taps_of_pairs
from voxloom.primitives import Taps, conv, conv_weight
from voxloom.primitives.reduction import pool
from voxloom.sparse.convolution import prepare

__all__ = [
    "fused_indice_conv_forward",
    "get_indice_pairs_2d_backward",
    "get_indice_pairs_2d_forward",
    "get_indice_pairs_3d_backward",
    "get_indice_pairs_3d_forward",
    "get_indice_pairs_4d_forward",
    "indice_conv_backward",
    "indice_conv_forward",
    "indice_maxpool_backward",
    "indice_maxpool_forward",
]


class _Map(NamedTuple):
    """The taps behind some pairs, and on each side that has repeated sites, which rows those are."""

    taps: Taps
    inputs: Distinct | None = None
    outputs: Distinct | None = None

    def reversed(self) -> "_Map":
        return _Map(self.taps.reversed(), self.outputs, self.inputs)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = conv(_summed(x, self.inputs), weight, self.taps, bias=bias)
        return y if self.outputs is None else self.outputs.spread(y)


def _summed(x: Tensor, rows: Distinct | None) -> Tensor:
    return x if rows is None else rows.sum(x)


_MAPS = WeakTensorKeyDictionary()  # from pairs to their map, which thus lives as long as they do


def get_indice_pairs_3d_forward(
    indices: Tensor,
    batch_size: int,
    out_shape: Sequence[int],
    shape: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    out_padding: Sequence[int],
    subm: int,
    transpose: int,
) -> list[Tensor]:
    """Returns the output's indices, the pairs, and the number of them for each tap."""
    rows = Distinct.of("get_indice_pairs", indices[:, 1:], indices[:, 0], [int(n) for n in shape], int(batch_size))
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    if subm:
        found = rows.sites.subm_map(kernel, dilation=dilation)
    elif transpose:
        found = rows.sites.transpose_map(kernel, output_padding=out_padding, **window)
    else:
        found = rows.sites.conv_map(kernel, **window)
    fed, repeats = found._taps.reversed().table, None if rows.lowest is None else rows
    pairs, counts = pairs_of_table(fed if repeats is None else fed[:, rows.lowest], axis=1)
    _MAPS[pairs] = _Map(found._taps, repeats, repeats if subm else None)
    return [indices if subm else torch.column_stack([found.sites.batch, found.sites.coords]), pairs, counts]


def get_indice_pairs_3d_backward(indices: Tensor, grid: Tensor, *rest: Any) -> list[Tensor]:
    """Despite its name, the same with a dense grid to work in, which is not needed."""
    return get_indice_pairs_3d_forward(indices, *rest)


get_indice_pairs_2d_forward = get_indice_pairs_4d_forward = get_indice_pairs_3d_forward
get_indice_pairs_2d_backward = get_indice_pairs_3d_backward


def _map_of(caller: str, pairs: Tensor, x: Tensor, outputs: int, inverse: int) -> _Map:
    """The map from the rows of `x` to so many outputs."""
    if (found := _MAPS.get(pairs)) is None:
        # A copy, such as checkpointing makes.
        return _Map(taps_of_pairs(caller, pairs.unbind(1)[:: -1 if inverse else 1], x, outputs))
    found = found.reversed() if inverse else found
    sizes = found.taps.reversed().table.shape[1], found.taps.table.shape[1]
    if sizes != (len(x), outputs):
        raise ValueError(
            f"{caller}: the pairs take {sizes[0]} rows to {sizes[1]}, but are asked to take {len(x)} to {outputs}. "
            "Other indices need another indice_key."
        )
    return found


def _flat(caller: str, x: Tensor, filters: Tensor, bias: Tensor | None, pairs: Tensor) -> tuple[Tensor, Tensor]:
    """The features and a weight for each tap of the pairs. Cylinder3D's checkpoints have larger kernels than that."""
    x, weight = prepare(caller, x, filters.to(x.dtype), bias, 1)
    if len(weight) < len(pairs):
        raise ValueError(
            f"{caller}: the kernel has {len(weight)} taps, but the pairs have {len(pairs)}. "
            "Another kernel size needs another indice_key."
        )
    return x, weight[: len(pairs)]


def fused_indice_conv_forward(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    pairs: Tensor,
    counts: Tensor,
    outputs: int,
    inverse: int,
    subm: int,
) -> Tensor:
    x, weight = _flat("indice_conv", x, filters, bias, pairs)
    return _map_of("indice_conv", pairs, x, outputs, inverse).convolve(x, weight, bias)


def indice_conv_forward(
    x: Tensor, filters: Tensor, pairs: Tensor, counts: Tensor, outputs: int, inverse: int, subm: int
) -> Tensor:
    return fused_indice_conv_forward(x, filters, None, pairs, counts, outputs, inverse, subm)


def indice_conv_backward(
    x: Tensor, filters: Tensor, grad_out: Tensor, pairs: Tensor, counts: Tensor, inverse: int, subm: int
) -> list[Tensor]:
    """Returns the gradients of the features and of the filters."""
    caller = "indice_conv_backward"
    x, weight = _flat(caller, x.to(grad_out.dtype), filters, None, pairs)
    found, grad_out = _map_of(caller, pairs, x, len(grad_out), inverse), grad_out.to(x.dtype)
    grad_filters = filters.new_zeros(filters.shape)
    grad_filters.flatten(0, -3)[: len(pairs)] = conv_weight(
        _summed(x, found.inputs), _summed(grad_out, found.outputs), found.taps
    )
    return [found.reversed().convolve(grad_out, weight.mT), grad_filters]


def indice_maxpool_forward(x: Tensor, pairs: Tensor, counts: Tensor, outputs: int) -> Tensor:
    """The largest value in each window, or 0 if that is larger. Every tied row gets the whole gradient."""
    found = _map_of("indice_maxpool", pairs, x, outputs, False)
    y = pool(x if found.inputs is None else found.inputs.max(x), found.taps, "max", every_tie=True).clamp(min=0)
    return y if found.outputs is None else found.outputs.spread(y)


def indice_maxpool_backward(x: Tensor, out: Tensor, grad_out: Tensor, pairs: Tensor, counts: Tensor) -> Tensor:
    return vjp(lambda x: indice_maxpool_forward(x, pairs, counts, len(out)), x, grad_out)[1]
