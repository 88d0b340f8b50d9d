"""PyTorch layers on sparse tensors."""

try:
    import torch as _torch  # noqa: F401
except ImportError as error:
    raise ImportError('voxloom.nn needs PyTorch. Install it with: pip install "voxloom[torch]"') from error

from voxloom.nn._capture import capture
from voxloom.nn._collate import collate
from voxloom.nn._containers import Residual, Sequential
from voxloom.nn._convolution import SparseConv, SparseConvTranspose, SubMConv
from voxloom.nn._pointwise import BatchNorm, Linear, ReLU
from voxloom.nn._pooling import SparseAvgPool, SparseMaxPool
from voxloom.nn._unet import SparseUNet

__all__ = [
    "BatchNorm",
    "Linear",
    "ReLU",
    "Residual",
    "Sequential",
    "SparseAvgPool",
    "SparseConv",
    "SparseConvTranspose",
    "SparseMaxPool",
    "SparseUNet",
    "SubMConv",
    "capture",
    "collate",
]
