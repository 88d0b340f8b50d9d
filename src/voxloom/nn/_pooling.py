"""Pooling layers."""

import numpy as np
from torch import nn

from voxloom.sparse import Sites, SparseTensor, sparse_pool
from voxloom.sparse.window import Size, make_window


class _Pool(nn.Module):
    _reduce: str

    def __init__(self, kernel_size: Size, *, stride: Size | None = None, padding: Size = 0, dilation: Size = 1) -> None:
        super().__init__()
        options = kernel_size, kernel_size if stride is None else stride, padding, dilation
        axes = max(np.size(option) for option in options)
        make_window(type(self).__name__, axes, *options)  # refuses now what the first call would
        self.kernel_size, self.stride, self.padding, self.dilation = kernel_size, stride, padding, dilation

    def forward(self, x: SparseTensor, onto: Sites | SparseTensor | None = None) -> SparseTensor:
        return sparse_pool(
            x,
            self.kernel_size,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            reduce=self._reduce,
            onto=onto,
        )

    def extra_repr(self) -> str:
        return f"{self.kernel_size}, stride={self.stride}, padding={self.padding}, dilation={self.dilation}"


class SparseMaxPool(_Pool):
    """`sparse_pool` with `reduce="max"`, on any number of axes."""

    _reduce = "max"


class SparseAvgPool(_Pool):
    """`sparse_pool` with `reduce="mean"`: the mean of a window's stored sites."""

    _reduce = "mean"
