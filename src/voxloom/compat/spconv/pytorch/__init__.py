"""Stands in for `spconv.pytorch`."""

# ruff: noqa: F401

try:
    import torch as _torch
except ImportError as error:
    raise ImportError('The spconv layers need PyTorch. Install it with: pip install "voxloom[torch]"') from error

from voxloom.compat.spconv.pytorch import functional, ops
from voxloom.compat.spconv.pytorch.conv import (
    SparseConv1d,
    SparseConv2d,
    SparseConv3d,
    SparseConv4d,
    SparseConvTranspose1d,
    SparseConvTranspose2d,
    SparseConvTranspose3d,
    SparseConvTranspose4d,
    SparseInverseConv1d,
    SparseInverseConv2d,
    SparseInverseConv3d,
    SparseInverseConv4d,
    SubMConv1d,
    SubMConv2d,
    SubMConv3d,
    SubMConv4d,
)
from voxloom.compat.spconv.pytorch.core import ConvAlgo, SparseConvTensor
from voxloom.compat.spconv.pytorch.identity import Identity
from voxloom.compat.spconv.pytorch.modules import (
    RemoveGrid,
    SparseBatchNorm,
    SparseIdentity,
    SparseModule,
    SparseReLU,
    SparseSequential,
    ToDense,
    assign_name_for_sparse_modules,
)
from voxloom.compat.spconv.pytorch.pool import (
    SparseAvgPool1d,
    SparseAvgPool2d,
    SparseAvgPool3d,
    SparseAvgPool4d,
    SparseGlobalAvgPool,
    SparseGlobalMaxPool,
    SparseMaxPool1d,
    SparseMaxPool2d,
    SparseMaxPool3d,
    SparseMaxPool4d,
)
from voxloom.compat.spconv.pytorch.tables import AddTable, ConcatTable, JoinTable
