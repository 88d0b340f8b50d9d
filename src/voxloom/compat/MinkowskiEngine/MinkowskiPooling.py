"""Pooling over windows, and over whole clouds. Empty voxels take no part."""

from typing import Any

from voxloom.compat.MinkowskiEngine._modes import PoolingMode
from voxloom.compat.MinkowskiEngine.MinkowskiCommon import MinkowskiModuleBase
from voxloom.compat.MinkowskiEngine.MinkowskiConvolution import check_input
from voxloom.compat.MinkowskiEngine.MinkowskiKernelGenerator import KernelGenerator
from voxloom.compat.MinkowskiEngine.MinkowskiSparseTensor import SparseTensor
from voxloom.compat.MinkowskiEngine.MinkowskiTensor import Tensor
from voxloom.frameworks.checks import check_same_rows
from voxloom.primitives.reduction import pool


def _reduction(mode: PoolingMode) -> str:
    return {"SUM": "sum", "AVG": "mean", "MAX": "max"}[mode.name.split("_")[1]]


class MinkowskiPoolingBase(MinkowskiModuleBase):
    pooling_mode: PoolingMode
    is_transpose = False

    def __init__(
        self,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
    ) -> None:
        super().__init__()
        self.kernel_generator = kernel_generator or KernelGenerator(kernel_size, stride, dilation, dimension=dimension)
        self.dimension = self.kernel_generator.dimension

    def forward(self, input: SparseTensor, coordinates: Any = None) -> SparseTensor:
        check_input(self, input)
        manager, in_key, generator = input._manager, input.coordinate_map_key, self.kernel_generator
        out_key = manager.output_key(in_key, generator, self.is_transpose, coordinates)
        taps = manager.taps(in_key, out_key, generator.region(pooling=True), self.is_transpose)
        return input._on(pool(input._native().features, taps, _reduction(self.pooling_mode)), out_key)

    def extra_repr(self) -> str:
        return str(self.kernel_generator)


class MinkowskiSumPooling(MinkowskiPoolingBase):
    pooling_mode = PoolingMode.LOCAL_SUM_POOLING


class MinkowskiAvgPooling(MinkowskiPoolingBase):
    pooling_mode = PoolingMode.LOCAL_AVG_POOLING


class MinkowskiMaxPooling(MinkowskiPoolingBase):
    pooling_mode = PoolingMode.LOCAL_MAX_POOLING


class MinkowskiPoolingTranspose(MinkowskiPoolingBase):
    """Each finer coordinate gets the sum of the coarser ones whose windows hold it."""

    pooling_mode, is_transpose = PoolingMode.LOCAL_SUM_POOLING, True

    def __init__(
        self,
        kernel_size: Any,
        stride: Any,
        dilation: Any = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, dimension)
        self.kernel_generator.expand_coordinates |= expand_coordinates


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    """A row for each cloud, in ascending order of batch index. It takes a field too."""

    pooling_mode = PoolingMode.GLOBAL_AVG_POOLING_PYTORCH_INDEX

    def __init__(self, mode: PoolingMode | None = None) -> None:
        super().__init__()
        self.pooling_mode = self.pooling_mode if mode is None else PoolingMode(mode)

    def forward(self, input: Tensor, coordinates: Any = None) -> SparseTensor:
        clouds, manager = input._clouds(), input._manager
        check_same_rows(type(self).__name__, "features", input._F, "coordinates", clouds.owners)
        features = clouds.reduce(input._F, _reduction(self.pooling_mode))
        return SparseTensor(features, coordinate_map_key=manager.origin(), coordinate_manager=manager)


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    pass


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    pooling_mode = PoolingMode.GLOBAL_SUM_POOLING_PYTORCH_INDEX


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    pooling_mode = PoolingMode.GLOBAL_MAX_POOLING_PYTORCH_INDEX
