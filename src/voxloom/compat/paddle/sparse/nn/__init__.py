"""Stands in for `paddle.sparse.nn`. The layers are Paddle's, with their parameters, running voxloom's kernels."""

import paddle

from voxloom.compat.paddle._forward import forwarder
from voxloom.compat.paddle.sparse.nn import functional as functional
from voxloom.compat.paddle.sparse.nn._options import warn_ignored
from voxloom.frameworks import Array


class Conv3D(paddle.sparse.nn.Conv3D):
    def forward(self, x: Array) -> Array:
        return functional.conv3d(x, self.weight, self.bias, self._stride, self._padding, self._dilation)


class SubmConv3D(paddle.sparse.nn.SubmConv3D):
    def forward(self, x: Array) -> Array:
        return functional.subm_conv3d(x, self.weight, self.bias, dilation=self._dilation)


class MaxPool3D(paddle.sparse.nn.MaxPool3D):
    def forward(self, x: Array) -> Array:
        if self.return_mask:
            warn_ignored("MaxPool3D", "return_mask is ignored")
        return functional.max_pool3d(x, self.ksize, self.stride, self.padding, self.ceil_mode, self.data_format)


__getattr__ = forwarder(__name__)
