"""The pooling layers."""

import torch

from voxloom.compat._distinct import Distinct
from voxloom.compat.spconv.core import ConvAlgo
from voxloom.compat.spconv.pytorch._maps import WindowLayer
from voxloom.compat.spconv.pytorch.core import SparseConvTensor, require_sparse
from voxloom.compat.spconv.pytorch.modules import SparseModule
from voxloom.frameworks import framework_of
from voxloom.frameworks.base import FLOAT_TYPES
from voxloom.frameworks.checks import check_array
from voxloom.primitives import Taps
from voxloom.primitives.reduction import pool
from voxloom.sparse import SparseTensor, global_pool
from voxloom.sparse.window import Size


class _Pool(WindowLayer):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        geometry = kernel_size, kernel_size if stride is None else stride, padding, dilation
        super().__init__(self._axes, geometry, False, indice_key, algo, record_voxel_count, name)

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        require_sparse(self, input)
        x, framework = input.features, framework_of(input.features)
        check_array(type(self).__name__, "features", framework, x, ("N", "C"), FLOAT_TYPES)
        data, output = self._plan(input)
        output._features = self._reduce(x, data._taps)
        return output

    def _reduce(self, x: torch.Tensor, taps: Taps) -> torch.Tensor:
        raise NotImplementedError


class SparseMaxPool(_Pool):
    """The largest value in each window, or 0 if that is larger. Every tied row gets the whole gradient."""

    def _reduce(self, x: torch.Tensor, taps: Taps) -> torch.Tensor:
        y = pool(x, taps, "max", every_tie=True)
        return y.masked_fill(y < 0, 0) if framework_of(x).tracks(x) else y.relu_()


class SparseAvgPool(_Pool):
    """The mean of each window's stored rows."""

    def _reduce(self, x: torch.Tensor, taps: Taps) -> torch.Tensor:
        return pool(x, taps, "mean")


class _GlobalPool(SparseModule):
    _reduction: str

    def forward(self, input: SparseConvTensor) -> torch.Tensor:
        """Returns (batch_size, C)."""
        require_sparse(self, input)
        batch = input.indices[:, 0]
        rows = torch.arange(batch.shape[0], device=batch.device)[:, None]  # as sites, so that repeated ones all count
        sites = Distinct.of(type(self).__name__, rows, batch, None, input.batch_size).sites
        return global_pool(SparseTensor(input.features, sites), reduce=self._reduction)


class SparseGlobalMaxPool(_GlobalPool):
    _reduction = "max"


class SparseGlobalAvgPool(_GlobalPool):
    _reduction = "mean"


SparseMaxPool1d, SparseMaxPool2d, SparseMaxPool3d, SparseMaxPool4d = SparseMaxPool._family("SparseMaxPool")
SparseAvgPool1d, SparseAvgPool2d, SparseAvgPool3d, SparseAvgPool4d = SparseAvgPool._family("SparseAvgPool")
