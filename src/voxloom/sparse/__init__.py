"""Sparse tensors, and convolution and pooling on them."""

from voxloom.sparse.convolution import sparse_conv, sparse_conv_transpose, subm_conv
from voxloom.sparse.csr import csr_conv
from voxloom.sparse.devoxelization import devoxelize
from voxloom.sparse.pooling import global_pool, sparse_pool
from voxloom.sparse.sites import Sites
from voxloom.sparse.tensor import SparseTensor, cat

__all__ = [
    "Sites",
    "SparseTensor",
    "cat",
    "csr_conv",
    "devoxelize",
    "global_pool",
    "sparse_conv",
    "sparse_conv_transpose",
    "sparse_pool",
    "subm_conv",
]
