"""The shape of a kernel, and the order of its offsets, on which stored weights depend."""

import itertools
import math
from typing import Any, NamedTuple

from voxloom.compat.MinkowskiEngine._modes import RegionType
from voxloom.compat.MinkowskiEngine.MinkowskiCommon import per_axis
from voxloom.frameworks.checks import as_integer
from voxloom.sparse.window import Axes


class Region(NamedTuple):
    """The offsets around an output's coordinate, in steps of the finer tensor's stride.

    An odd kernel is centred, and an even one starts at the coordinate. So does any that is not `centred`.
    """

    kernel: Axes
    dilation: Axes
    cross: bool = False
    centred: bool = True

    @property
    def centre(self) -> Axes:
        return tuple([size // 2 if size % 2 and self.centred else 0 for size in self.kernel])

    def places(self) -> list[Axes]:
        """Where in the cube each offset lies. The first axis runs fastest, and a cross goes out from its centre."""
        if not self.cross:
            return [place[::-1] for place in itertools.product(*map(range, self.kernel[::-1]))]
        centre = self.centre
        arms = [(axis, place) for axis, c in enumerate(centre) for place in (*range(c + 1, 2 * c + 1), *range(c))]
        return [centre, *((*centre[:axis], place, *centre[axis + 1 :]) for axis, place in arms)]


class KernelGenerator:
    """A cube or a cross of offsets, with the layer's stride."""

    def __init__(
        self,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        is_transpose: bool = False,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offsets: Any = None,
        expand_coordinates: bool = False,
        axis_types: Any = None,
        dimension: Any = -1,
    ) -> None:
        self.dimension = as_integer("MinkowskiEngine", "dimension", dimension, 1, 4)
        self.kernel_size = list(per_axis("kernel_size", kernel_size, dimension))
        self.kernel_stride = list(per_axis("stride", stride, dimension))
        self.kernel_dilation = list(per_axis("dilation", dilation, dimension))
        self.region_type, self.region_offsets, self.axis_types = RegionType(region_type), region_offsets, axis_types
        self.expand_coordinates = expand_coordinates
        self.requires_strided_coordinates = max(self.kernel_stride) == 1
        self.kernel_volume = get_kernel_volume(region_type, self.kernel_size, region_offsets, axis_types, dimension)

    def region(self, *, pooling: bool = False) -> Region:
        """A pool whose kernel is its stride takes whole cells of the coarser lattice, whatever its shape."""
        if pooling and self.kernel_size == self.kernel_stride:
            return Region(tuple(self.kernel_size), (1,) * self.dimension, centred=False)
        return Region(tuple(self.kernel_size), tuple(self.kernel_dilation), self.region_type == RegionType.HYPER_CROSS)

    def __repr__(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.kernel_stride}, dilation={self.kernel_dilation}"


def get_kernel_volume(region_type: Any, kernel_size: Any, region_offset: Any, axis_types: Any, dimension: int) -> int:
    if region_type == RegionType.HYPER_CUBE:
        return math.prod(kernel_size)
    if region_type != RegionType.HYPER_CROSS:
        raise NotImplementedError("KernelGenerator: custom regions are not implemented. Use a cube or a cross.")
    if math.prod(kernel_size) % 2 == 0:
        raise ValueError(f"KernelGenerator: kernel_size is {kernel_size}, and a cross needs a centre. Use odd sizes.")
    return sum(kernel_size) - len(kernel_size) + 1
