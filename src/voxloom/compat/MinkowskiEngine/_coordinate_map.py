"""MinkowskiEngine's coordinates as native sites, and the kernel maps between them.

Its coordinates stay in the input's units at every level, and are multiples of the tensor's stride. Sites count in steps
of that stride.
"""

import functools
import math
import operator
from collections.abc import Iterable

import torch
from torch import Tensor

from voxloom.compat.MinkowskiEngine.MinkowskiKernelGenerator import Region
from voxloom.frameworks import framework_of
from voxloom.frameworks.torch import is_exporting
from voxloom.primitives import Taps
from voxloom.runtime.torch_internals import require_true
from voxloom.sparse import Sites, plans
from voxloom.sparse.window import Axes, Window, make_window
from voxloom.voxel.grid import Grid
from voxloom.voxel.grouping import group_points

_MOST_TAPS = 81  # of a window that is planned only to find the coarser sites; a wider one costs more than a sort


def unique_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Where each distinct row of integers first appears, in ascending order; and which of those each row is."""
    batch, cells = (rows[:, 0], rows[:, 1:]) if rows.size(1) > 4 else (None, rows)
    if not 1 <= cells.size(1) <= 4:
        raise ValueError(f"MinkowskiEngine: coordinates has shape {tuple(rows.shape)}. Pass 1 to 4 axes.")
    grid = Grid((1.0,) * cells.size(1), (0.0,) * cells.size(1))
    groups = group_points("MinkowskiEngine", framework_of(rows), cells.double(), batch, grid)
    firsts, order = groups.members.columns.index_select(0, groups.members.splits[:-1]).long().sort()
    places = torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=rows.device))
    return firsts, places[groups.inverse]


def floored(coordinates: Tensor, stride: Axes) -> Tensor:
    """Rows of (batch, *position), each moved down to a multiple of the stride, in int32. A batch index is rounded."""
    steps = coordinates.new_tensor([max(step, 1) for step in stride])
    if not coordinates.is_floating_point():
        return as_int32(torch.cat([coordinates[:, :1], coordinates[:, 1:] // steps * steps], 1))
    return as_int32(torch.cat([coordinates[:, :1].round(), (coordinates[:, 1:] / steps).floor() * steps], 1))


def as_int32(coordinates: Tensor) -> Tensor:
    """Whole numbers of any type, which must fit."""
    narrow = coordinates.int()
    if narrow is not coordinates and is_exporting():
        require_true((narrow.double() == coordinates).all(), "MinkowskiEngine: int32 cannot hold the coordinates.")
    elif narrow is not coordinates and not bool((narrow.double() == coordinates).all()):
        raise ValueError(
            f"MinkowskiEngine: the coordinates run from {coordinates.min()} to {coordinates.max()}, which int32 cannot "
            "hold. Drop the stray points, or use larger voxels."
        )
    return narrow


class CoordinateMap:
    """A set of distinct coordinates, with a tensor stride.

    Attributes:
        unit: What one step of `sites` stands for on each axis: the stride, unless the coordinates lie off its lattice.
        generator: The coarser coordinates and the region, if a transposed kernel map from those generated these.
    """

    def __init__(
        self, sites: Sites, unit: Axes, stride: Axes, generator: tuple["CoordinateMap", Region] | None = None
    ) -> None:
        self.sites, self.unit, self.stride, self.generator = sites, unit, stride, generator
        self._rescaled = {unit: sites}

    @classmethod
    def of(cls, coordinates: Tensor, stride: Axes) -> "CoordinateMap":
        """From int32 rows of (batch, *coordinate). Raises `DuplicateSiteError` if one repeats."""
        unit, positions = tuple([max(step, 1) for step in stride]), coordinates[:, 1:]
        if max(unit) > 1:
            steps = positions.new_tensor(unit)
            off_lattice = is_exporting() or (positions % steps).any()
            positions, unit = (positions, (1,) * len(unit)) if off_lattice else (positions // steps, unit)
        sites = Sites(positions, batch=coordinates[:, 0])
        if not is_exporting() and len(sites) and int(sites._batch.min()) < 0:
            raise ValueError("MinkowskiEngine: a coordinate has a negative batch index. Number the clouds from 0.")
        plans.verify(sites)
        return cls(sites, unit, stride)

    @classmethod
    def covering(cls, coordinates: Tensor, stride: Axes) -> "CoordinateMap":
        """From rows that may repeat."""
        return cls.of(coordinates[unique_rows(coordinates)[0]], stride)

    def coordinates(self) -> Tensor:
        return torch.stack([self.sites._batch, *self._columns(self.unit)], 1)

    def _columns(self, factors: Iterable[int]) -> list[Tensor]:
        return [column if factor == 1 else column * factor for column, factor in zip(self.sites._coords.T, factors)]

    def in_steps(self, unit: Axes) -> Sites:
        """The sites, counted in a unit that divides their own."""
        if unit not in self._rescaled:
            columns = self._columns(map(operator.floordiv, self.unit, unit))
            self._rescaled[unit] = Sites(torch.stack(columns, 1), batch=self.sites._batch)
        return self._rescaled[unit]

    def find(self, coordinates: Tensor) -> Tensor:
        """The row of each of some integer coordinates, or -1."""
        positions, steps = coordinates[:, 1:], coordinates.new_tensor(self.unit)
        rows = self.sites.find(positions // steps, batch=coordinates[:, 0])
        return rows if max(self.unit) == 1 else rows.masked_fill_((positions % steps).any(1), -1)

    def coarsened(self, stride: Axes) -> "CoordinateMap":
        """The occupied cells of a coarser lattice."""
        ratio = tuple([step // unit for step, unit in zip(stride, self.unit)])
        if not 0 < math.prod(ratio) <= _MOST_TAPS:
            return CoordinateMap.covering(floored(self.coordinates(), stride), stride)
        return CoordinateMap(self.sites.downsample(ratio), stride, stride)

    def expanded(self, region: Region, stride: Axes, transposed: bool) -> "CoordinateMap":
        """Every coordinate of this stride that lies at one of the region's offsets from one of these."""
        if transposed and not region.cross:
            unit, window = _geometry(stride, self.unit, stride, region)
            return CoordinateMap(
                plans.transposed("MinkowskiEngine", self.sites, window, 0).sites, unit, stride, (self, region)
            )
        coordinates = self.coordinates()
        offsets = torch.tensor(region.places()) - torch.tensor(region.centre)
        offsets *= torch.tensor(region.dilation) * torch.tensor(stride if transposed else self.stride)
        reached = (coordinates[:, None] + torch.nn.functional.pad(offsets, (1, 0)).to(coordinates)).flatten(0, 1)
        return CoordinateMap.covering(
            reached if transposed else reached[(floored(reached, stride) == reached).all(1)], stride
        )


@functools.lru_cache(1024)
def _geometry(fine_unit: Axes, coarse_unit: Axes, fine_stride: Axes, region: Region) -> tuple[Axes, Window]:
    """The unit in which to count the finer sites, and the window from them to the coarser ones."""
    steps = [d * s if k > 1 else u for k, d, s, u in zip(region.kernel, region.dilation, fine_stride, fine_unit)]
    unit = tuple(map(math.gcd, fine_unit, coarse_unit, steps))
    stride, dilation = ([length // step for length, step in zip(lengths, unit)] for lengths in (coarse_unit, steps))
    padding = [centre * step for centre, step in zip(region.centre, dilation)]
    return unit, make_window("MinkowskiEngine", len(unit), region.kernel, stride, padding, dilation)


def kernel_map(source: CoordinateMap, target: CoordinateMap, region: Region, transposed: bool) -> Taps:
    """The map whose tap k is the region's offset k."""
    fine, coarse = (target, source) if transposed else (source, target)
    unit, window = _geometry(fine.unit, coarse.unit, fine.stride, region)
    if source is target and not transposed and unit == fine.unit and region.centred and math.prod(region.kernel) % 2:
        taps = plans.submanifold(fine.sites, window)
    elif transposed and fine.generator == (coarse, region):
        taps = plans.transposed("MinkowskiEngine", coarse.sites, window, 0).taps
    else:
        taps = plans.between(fine.in_steps(unit), coarse.sites, window)
        taps = taps.reversed() if transposed else taps
    # Native taps have the last axis fastest. Reordering a map once is cheaper than reordering each layer's weights.
    cube = taps.table.unflatten(0, region.kernel)
    if region.cross:
        return Taps.from_table(torch.stack([cube[place] for place in region.places()]), source.sites._batch)
    axes = range(len(unit))[::-1]
    if is_exporting():  # PyTorch 2.11 cannot tell that the other way suits every row count
        order = torch.arange(taps.table.shape[0], device=cube.device).view(region.kernel).permute(*axes)
        table = taps.table.index_select(0, order.flatten())
    else:
        table = cube.permute(*axes, -1).flatten(0, -2).contiguous()
    return Taps.from_table(table, source.sites._batch, symmetric=taps.symmetric)
