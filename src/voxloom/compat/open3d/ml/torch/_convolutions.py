"""The convolution layers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from voxloom.compat.open3d.ml._conv_layers import convolve_positions, default_offset, kernel_side
from voxloom.compat.open3d.ml.torch.classes import RaggedTensor
from voxloom.frameworks.checks import as_integer

Rows = torch.Tensor | RaggedTensor
_SMALL_UNIFORM = partial(nn.init.uniform_, a=-0.05, b=0.05)


class _Convolution(nn.Module):
    """Holds `kernel`, (K, K, K, in_channels, filters) indexed by z, y, x; `bias`; and `offset`, in voxels."""

    def __init__(
        self,
        in_channels: int,
        filters: int,
        kernel_size: Sequence[int],
        activation: Callable[[torch.Tensor], torch.Tensor] | None = None,
        use_bias: bool = True,
        kernel_initializer: Callable[[torch.Tensor], Any] = _SMALL_UNIFORM,
        bias_initializer: Callable[[torch.Tensor], Any] = nn.init.zeros_,
        normalize: bool = False,
        offset: torch.Tensor | None = None,
        allow_tf32: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        side = kernel_side(name, kernel_size)
        self.in_channels = as_integer(name, "in_channels", in_channels, 1)
        self.filters = as_integer(name, "filters", filters, 1)
        self.kernel_size, self.activation, self.use_bias = kernel_size, activation, use_bias
        self.kernel_initializer, self.bias_initializer = kernel_initializer, bias_initializer
        self.normalize, self.allow_tf32 = normalize, allow_tf32
        self.register_buffer("offset", torch.as_tensor(default_offset(side) if offset is None else offset).float())
        self.kernel = nn.Parameter(torch.empty(side, side, side, in_channels, filters))
        kernel_initializer(self.kernel)
        if use_bias:
            self.bias = nn.Parameter(torch.empty(filters))
            bias_initializer(self.bias)

    def _convolve(self, rows: tuple[Any, ...], voxel_size: Any, importance: Any, *, transposed: bool) -> Rows:
        ragged, batches = [isinstance(array, RaggedTensor) for array in rows], {}
        if any(ragged) and not all(ragged):
            raise TypeError(
                f"{type(self).__name__}: only some of the features and positions are RaggedTensors. Pass all or none."
            )
        out_positions = rows[2]
        if all(ragged):
            splits = [array.row_splits.to(self.kernel.device) for array in rows[1:]]
            batches, rows = dict(zip(("inp_row_splits", "out_row_splits"), splits)), tuple(x.values for x in rows)
        importance = importance.values if isinstance(importance, RaggedTensor) else importance
        voxel_size = voxel_size.to(self.kernel.device) if torch.is_tensor(voxel_size) else voxel_size
        arguments = self.kernel, *rows, voxel_size, self.offset, importance
        y, neighbors = convolve_positions(*arguments, **batches, normalize=self.normalize, transposed=transposed)
        setattr(self, "nns_inp" if transposed else "nns", neighbors)
        if self.use_bias:
            y = y + self.bias.to(y.dtype)
        if self.activation is not None:
            y = self.activation(y)
        return RaggedTensor(y, out_positions.row_splits) if batches else y


class SparseConv(_Convolution):
    """Convolves features at raw positions. Each input goes to the tap nearest its place relative to the output.

    After a call, `nns` lists the inputs of each output.

    >>> import torch, voxloom.compat.open3d.ml.torch as ml3d
    >>> positions = torch.tensor([[0.5, 0.5, 0.5], [1.5, 0.5, 0.5]])
    >>> ml3d.layers.SparseConv(4, 16, [3, 3, 3])(torch.ones(2, 4), positions, positions, 1.0).shape
    torch.Size([2, 16])
    """

    def forward(
        self,
        inp_features: Rows,
        inp_positions: Rows,
        out_positions: Rows,
        voxel_size: float | torch.Tensor,
        inp_importance: torch.Tensor | None = None,
        fixed_radius_search_hash_table: Any = None,
    ) -> Rows:
        return self._convolve(
            (inp_features, inp_positions, out_positions), voxel_size, inp_importance, transposed=False
        )


class SparseConvTranspose(_Convolution):
    """The same with the kernel centred on each input, which it spreads over the outputs that `nns_inp` lists."""

    def forward(
        self,
        inp_features: Rows,
        inp_positions: Rows,
        out_positions: Rows,
        voxel_size: float | torch.Tensor,
        out_importance: torch.Tensor | None = None,
        fixed_radius_search_hash_table: Any = None,
    ) -> Rows:
        return self._convolve((inp_features, inp_positions, out_positions), voxel_size, out_importance, transposed=True)
