"""The manager, which keeps every set of coordinates of a forward pass under a key."""

import itertools
from typing import Any

import torch
from torch import Tensor

from voxloom.compat.MinkowskiEngine._coordinate_map import CoordinateMap, as_int32, floored, kernel_map, unique_rows
from voxloom.compat.MinkowskiEngine._key import CoordinateMapKey
from voxloom.compat.MinkowskiEngine._modes import RegionType
from voxloom.compat.MinkowskiEngine.MinkowskiCommon import per_axis
from voxloom.compat.MinkowskiEngine.MinkowskiKernelGenerator import KernelGenerator, Region
from voxloom.frameworks.checks import as_integer
from voxloom.frameworks.torch import is_exporting
from voxloom.primitives import Taps
from voxloom.segments.grouping import Segments, group_rows
from voxloom.sparse.limits import DuplicateSiteError
from voxloom.sparse.window import Axes

Name = tuple[Axes, str]


class CoordinateManager:
    """Sets of coordinates with D axes. The arguments that choose a back end or an algorithm are ignored."""

    def __init__(self, D: int = 0, *ignored: Any, **also_ignored: Any) -> None:
        self.D = as_integer("MinkowskiEngine", "D", D, 1, 4)
        self._maps: dict[Name, CoordinateMap] = {}
        self._fields: dict[Name, Tensor] = {}
        self._added: list[CoordinateMapKey] = []  # of all but those made by `stride`
        self._batches: list[Tensor] = []  # of all that was inserted, which tell the clouds
        self._origin: CoordinateMapKey | None = None
        self._cache: dict[tuple[Any, ...], Any] = {}

    def get_map(self, key: Any) -> CoordinateMap:
        return self._look_up(self._maps, key)

    def _look_up(self, table: dict[Name, Any], key: Any) -> Any:
        """By key, or else the first with a tensor stride."""
        if isinstance(key, CoordinateMapKey):
            found = table.get(key.name)
        else:
            stride = per_axis("tensor_stride", key, self.D, 0)
            found = next((value for name, value in table.items() if name[0] == stride), None)
        if found is None:
            raise ValueError(
                f"MinkowskiEngine: this manager has no coordinates for {key}. Pass the one that made them."
            )
        return found

    @staticmethod
    def _keep(table: dict[Name, Any], value: Any, stride: Axes, string_id: str) -> CoordinateMapKey:
        """Store under this string if it is free, and else under a new one."""
        strings = itertools.chain([string_id], (f"{string_id}-{number}" for number in itertools.count(len(table))))
        name = next((stride, string) for string in strings if (stride, string) not in table)
        table[name] = value
        return CoordinateMapKey(*name)

    def add(self, cmap: CoordinateMap, string_id: str = "") -> CoordinateMapKey:
        self._added.append(self._keep(self._maps, cmap, cmap.stride, string_id))
        return self._added[-1]

    def follows_from(self, key: CoordinateMapKey) -> bool:
        """Whether layers would do just the same on a new manager that had been given only these coordinates."""
        return self._added == [key] and not key.name[1]

    def _enter(self, coordinates: Tensor) -> None:
        if not isinstance(coordinates, Tensor) or coordinates.shape[1:] != (self.D + 1,):
            shown = tuple(coordinates.shape) if isinstance(coordinates, Tensor) else type(coordinates).__name__
            raise ValueError(f"MinkowskiEngine: coordinates is {shown}. Pass an (N, {self.D + 1}) tensor, batch first.")
        self._origin = None

    def insert_and_map(
        self, coordinates: Tensor, tensor_stride: Any = 1, string_id: str = ""
    ) -> tuple[CoordinateMapKey, tuple[Tensor, Tensor]]:
        """Returns the key; the first row with each distinct coordinate; and which of those each row has."""
        self._enter(coordinates)
        coordinates = as_int32(coordinates.detach().floor() if coordinates.is_floating_point() else coordinates)
        stride = per_axis("tensor_stride", tensor_stride, self.D, 0)
        try:
            cmap = CoordinateMap.of(coordinates, stride)
            firsts = inverse = torch.arange(coordinates.shape[0], device=coordinates.device)
        except DuplicateSiteError:
            firsts, inverse = unique_rows(coordinates)
            cmap = CoordinateMap.of(coordinates[firsts], stride)
        return self.insert(cmap, string_id), (firsts, inverse)

    def insert(self, cmap: CoordinateMap, string_id: str = "") -> CoordinateMapKey:
        """`add`, for coordinates that may bring new clouds."""
        self._batches.append(cmap.sites._batch)
        return self.add(cmap, string_id)

    def insert_field(self, coordinates: Tensor, tensor_stride: Any, string_id: str = "") -> CoordinateMapKey:
        self._enter(coordinates)
        self._batches.append(coordinates[:, 0].float().round().int())
        stride = per_axis("tensor_stride", tensor_stride, self.D, 0)
        return self._keep(self._fields, coordinates.detach().to(torch.float32, copy=True), stride, string_id)

    def field_to_sparse_insert_and_map(
        self, field_map_key: CoordinateMapKey, sparse_tensor_stride: Any, sparse_tensor_string_id: str = ""
    ) -> tuple[CoordinateMapKey, tuple[Tensor, Tensor]]:
        stride = per_axis("tensor_stride", sparse_tensor_stride, self.D)
        cells = floored(self._look_up(self._fields, field_map_key), stride)
        firsts, inverse = unique_rows(cells)
        key = self.add(CoordinateMap.of(cells[firsts], stride), sparse_tensor_string_id)
        self._cache["cells", field_map_key.name, key.name] = inverse
        return key, (firsts, inverse)

    def cells_of_field(self, field_key: CoordinateMapKey, key: CoordinateMapKey) -> Tensor:
        """The row of the cell that holds each point of a field, or -1."""
        if (name := ("cells", field_key.name, key.name)) not in self._cache:
            cmap = self.get_map(key)
            cells = floored(self._look_up(self._fields, field_key), cmap.stride)
            cells[:, 1:] *= cells.new_tensor(cmap.stride).sign()  # the origin's one cell is a whole cloud
            self._cache[name] = cmap.find(cells)
        return self._cache[name]

    def size(self, coordinate_map_key: CoordinateMapKey) -> int:
        return self.get_map(coordinate_map_key).sites._batch.shape[0]

    def get_coordinates(self, coords_key_or_tensor_strides: Any) -> Tensor:
        return self.get_map(coords_key_or_tensor_strides).coordinates()

    def get_coordinate_field(self, coords_key_or_tensor_strides: Any) -> Tensor:
        return self._look_up(self._fields, coords_key_or_tensor_strides).clone()

    def stride(self, coordinate_map_key: CoordinateMapKey, stride: Any, string_id: str = "") -> CoordinateMapKey:
        """The key of the coarser coordinates. Any that have its stride and string already are taken to be those."""
        fine = self.get_map(coordinate_map_key)
        coarse = tuple([a * b for a, b in zip(fine.stride, per_axis("stride", stride, self.D))])
        name = coarse, string_id or coordinate_map_key.name[1]
        if name not in self._maps:
            self._maps[name] = fine if coarse == fine.stride else fine.coarsened(coarse)
        return CoordinateMapKey(*name)

    def output_key(
        self, key: CoordinateMapKey, kernel: KernelGenerator, transposed: bool, given: Any = None
    ) -> CoordinateMapKey:
        """Where a layer's outputs lie. `given` is None, a key, a sparse tensor, or coordinates."""
        if given is not None and not isinstance(given, Tensor):
            if getattr(given, "coordinate_manager", self) is not self:
                raise ValueError("MinkowskiEngine: the coordinates belong to another manager. Build both on one.")
            return getattr(given, "coordinate_map_key", given)
        if given is None and not transposed and not kernel.expand_coordinates:
            return key if kernel.requires_strided_coordinates else self.stride(key, kernel.kernel_stride)
        pairs = list(zip(key.name[0], kernel.kernel_stride))
        if transposed and any(a % b for a, b in pairs):
            raise ValueError(
                f"MinkowskiEngine: a tensor of stride {list(key.name[0])} cannot be upsampled by "
                f"{kernel.kernel_stride}. Give the input a tensor_stride that is a multiple of that."
            )
        stride = tuple([a // b if transposed else a * b for a, b in pairs])
        if given is not None:
            return self.insert_and_map(given, stride)[0]
        if (stride, "") in self._maps and not kernel.expand_coordinates:
            return CoordinateMapKey(stride, "")
        return self.add(self.get_map(key).expanded(kernel.region(), stride, transposed))

    def taps(self, in_key: CoordinateMapKey, out_key: CoordinateMapKey, region: Region, transposed: bool) -> Taps:
        source, target = self.get_map(in_key), self.get_map(out_key)
        if (taps := self._cache.get((source, target, region, transposed))) is not None:
            taps.schedule()  # a map that is asked for again repays one
            return taps
        opposite = self._cache.get((target, source, region, not transposed))
        taps = kernel_map(source, target, region, transposed) if opposite is None else opposite.reversed()
        self._cache[source, target, region, transposed] = taps
        return taps

    def kernel_map(
        self,
        in_key: CoordinateMapKey,
        out_key: CoordinateMapKey,
        stride: Any = 1,
        kernel_size: Any = 3,
        dilation: Any = 1,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offset: Any = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, Tensor]:
        """For each offset that has any pairs, (2, n) int32 rows: the inputs above their outputs."""
        kernel = KernelGenerator(kernel_size, stride, dilation, region_type=region_type, dimension=self.D)
        region = kernel.region(pooling=is_pool)
        table = self.taps(in_key, out_key, region, is_transpose).table
        offsets, outputs = (table >= 0).nonzero(as_tuple=True)
        pairs = torch.stack([table[offsets, outputs], outputs.int()])
        parts = pairs.split(offsets.bincount().tolist(), 1) if region.centred and len(offsets) else [pairs]
        return {offset: part for offset, part in enumerate(parts) if part.numel()}

    get_kernel_map = kernel_map

    def stride_map(self, in_key: CoordinateMapKey, stride_key: CoordinateMapKey) -> tuple[Tensor, Tensor]:
        """The rows whose cell is among the coarser coordinates, and the rows of those cells."""
        coarse = self.get_map(stride_key)
        cells = coarse.find(floored(self.get_coordinates(in_key), coarse.stride))
        return (cells >= 0).nonzero()[:, 0], cells[cells >= 0]

    def union_map(self, in_keys: list[CoordinateMapKey], out_key: CoordinateMapKey) -> list[Tensor]:
        """Set `out_key` to the union, and return for each input its rows above their rows there."""
        parts = [self.get_coordinates(key) for key in in_keys]
        stride = tuple(map(min, zip(*(key.name[0] for key in in_keys))))
        firsts, inverse = unique_rows(joined := torch.cat(parts))
        out_key.set_key(self.add(CoordinateMap.of(joined[firsts], stride), "merge").name)
        places = inverse.split([part.shape[0] for part in parts])
        return [torch.stack([torch.arange(rows.shape[0], device=rows.device), rows]) for rows in places]

    def origin(self) -> CoordinateMapKey:
        """The key of one coordinate at 0 for each cloud, in ascending order."""
        if self._origin is None:
            self._batches = [torch.cat(self._batches).unique()]
            coordinates = torch.nn.functional.pad(self._batches[0][:, None], (0, self.D))
            name = "origin", object() if is_exporting() else len(coordinates)
            self._origin = self._cache.get(name)
            if self._origin is None:
                self._origin = self._cache[name] = self.add(CoordinateMap.of(coordinates, (0,) * self.D))
        return self._origin

    origin_field = origin

    def number_of_unique_batch_indices(self) -> int:
        return self.size(self.origin())

    def clouds(self, key: CoordinateMapKey, *, field: bool = False) -> Segments:
        """Some rows, grouped by their row of the origin."""
        if (name := ("clouds", key.name, field, self.origin().name)) not in self._cache:
            batch = self._look_up(self._fields, key)[:, 0].round().int() if field else self.get_map(key).sites._batch
            labels = self.get_map(self.origin()).sites._batch
            self._cache[name] = group_rows("MinkowskiEngine", torch.searchsorted(labels, batch), labels.shape[0])
        return self._cache[name]

    def origin_map(self, key: CoordinateMapKey, *, field: bool = False) -> tuple[Tensor, list[Tensor]]:
        """The clouds' batch indices, and the rows with each batch index up to the highest."""
        clouds, labels = self.clouds(key, field=field), self.get_map(self.origin()).sites._batch.long()
        counts = dict(zip(labels.tolist(), clouds.counts.tolist()))
        return labels, list(clouds.order.long().split([counts.get(i, 0) for i in range(max(counts, default=-1) + 1)]))

    def origin_field_map(self, key: CoordinateMapKey) -> tuple[Tensor, list[Tensor]]:
        return self.origin_map(key, field=True)

    def __repr__(self) -> str:
        sizes = {f"{list(stride)}{string}": len(value.sites) for (stride, string), value in self._maps.items()}
        return f"CoordinateManager({sizes})"
