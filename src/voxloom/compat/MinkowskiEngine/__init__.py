"""A drop-in for MinkowskiEngine 0.5. Its modules have the original's names, since programs import from them."""

# ruff: noqa: F401, F403
from typing import Any

import torch

from voxloom.compat._unsupported import unsupported
from voxloom.compat.MinkowskiEngine import MinkowskiFunctional, MinkowskiOps, modules, utils
from voxloom.compat.MinkowskiEngine._modes import (
    BroadcastMode,
    ConvolutionMode,
    CoordinateMapType,
    GPUMemoryAllocatorType,
    MinkowskiAlgorithm,
    PoolingMode,
    RegionType,
    SparseTensorOperationMode,
    SparseTensorQuantizationMode,
)
from voxloom.compat.MinkowskiEngine.MinkowskiBroadcast import (
    MinkowskiBroadcast,
    MinkowskiBroadcastAddition,
    MinkowskiBroadcastConcatenation,
    MinkowskiBroadcastMultiplication,
)
from voxloom.compat.MinkowskiEngine.MinkowskiCommon import MinkowskiModuleBase, MinkowskiNetwork, convert_to_int_tensor
from voxloom.compat.MinkowskiEngine.MinkowskiConvolution import (
    MinkowskiChannelwiseConvolution,
    MinkowskiConvolution,
    MinkowskiConvolutionTranspose,
    MinkowskiGenerativeConvolutionTranspose,
)
from voxloom.compat.MinkowskiEngine.MinkowskiCoordinateManager import CoordinateManager, CoordinateMapKey
from voxloom.compat.MinkowskiEngine.MinkowskiKernelGenerator import KernelGenerator, get_kernel_volume
from voxloom.compat.MinkowskiEngine.MinkowskiNonlinearity import *
from voxloom.compat.MinkowskiEngine.MinkowskiNormalization import (
    MinkowskiBatchNorm,
    MinkowskiInstanceNorm,
    MinkowskiStableInstanceNorm,
    MinkowskiSyncBatchNorm,
)
from voxloom.compat.MinkowskiEngine.MinkowskiOps import (
    MinkowskiInterpolation,
    MinkowskiLinear,
    MinkowskiPruning,
    MinkowskiStackCat,
    MinkowskiStackMean,
    MinkowskiStackSum,
    MinkowskiStackVar,
    MinkowskiToDenseTensor,
    MinkowskiToFeature,
    MinkowskiToSparseTensor,
    MinkowskiUnion,
    cat,
    dense_coordinates,
    mean,
    to_sparse,
    to_sparse_all,
    var,
)
from voxloom.compat.MinkowskiEngine.MinkowskiOps import _sum as sum
from voxloom.compat.MinkowskiEngine.MinkowskiPooling import (
    MinkowskiAvgPooling,
    MinkowskiGlobalAvgPooling,
    MinkowskiGlobalMaxPooling,
    MinkowskiGlobalPooling,
    MinkowskiGlobalSumPooling,
    MinkowskiMaxPooling,
    MinkowskiPoolingTranspose,
    MinkowskiSumPooling,
)
from voxloom.compat.MinkowskiEngine.MinkowskiSparseTensor import SparseTensor
from voxloom.compat.MinkowskiEngine.MinkowskiTensor import (
    clear_global_coordinate_manager,
    global_coordinate_manager,
    set_global_coordinate_manager,
    set_sparse_tensor_operation_mode,
    sparse_tensor_operation_mode,
)
from voxloom.compat.MinkowskiEngine.MinkowskiTensorField import TensorField

__version__ = "0.5.4"

is_cuda_available = torch.cuda.is_available


def set_gpu_allocator(backend: Any) -> None:
    """Memory always comes from PyTorch."""


set_memory_manager_backend = set_gpu_allocator

_UNSUPPORTED = """CoordsManager KernelRegion MinkowskiBroadcastFunction MinkowskiConvolutionFunction
MinkowskiConvolutionTransposeFunction MinkowskiDirectMaxPoolingFunction MinkowskiGlobalPoolingFunction
MinkowskiInstanceNormFunction MinkowskiInterpolationFunction MinkowskiLocalPoolingFunction
MinkowskiLocalPoolingTransposeFunction MinkowskiPruningFunction MinkowskiSPMMAverageFunction MinkowskiSPMMFunction
MinkowskiUnionFunction convert_region_type cuda_version cudart_version get_gpu_memory_info print_diagnostics
spmm""".split()  # noqa: SIM905
globals().update({name: unsupported(f"MinkowskiEngine.{name}", "Use the layers instead.") for name in _UNSUPPORTED})
