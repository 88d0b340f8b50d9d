"""`SparseTensor`: features on distinct integer coordinates."""

import itertools
from typing import TYPE_CHECKING, Any

import torch
from typing_extensions import Self

from voxloom.compat.MinkowskiEngine._coordinate_map import CoordinateMap
from voxloom.compat.MinkowskiEngine._modes import SparseTensorQuantizationMode
from voxloom.compat.MinkowskiEngine.MinkowskiCoordinateManager import CoordinateManager, CoordinateMapKey
from voxloom.compat.MinkowskiEngine.MinkowskiTensor import Combine, Tensor
from voxloom.frameworks.torch import is_exporting
from voxloom.primitives import CSR, Adjacency, gather, spmm
from voxloom.segments import segment_reduce
from voxloom.sparse import Sites
from voxloom.sparse.parts import Parts
from voxloom.sparse.tensor import SparseTensor as NativeTensor
from voxloom.sparse.window import Axes

if TYPE_CHECKING:
    from voxloom.compat.MinkowskiEngine.MinkowskiTensorField import TensorField

_REDUCTIONS = {"UNWEIGHTED_AVERAGE": "mean", "UNWEIGHTED_SUM": "sum", "MAX_POOL": "max"}


def quantized(features: torch.Tensor, cells: torch.Tensor, count: int, mode: SparseTensorQuantizationMode) -> Any:
    """Merge the features in each cell. Subsampling takes the first."""
    if mode.name in _REDUCTIONS:
        return segment_reduce(features, cells, count, reduce=_REDUCTIONS[mode.name])
    numbers = torch.arange(1, cells.shape[0] + 1, dtype=torch.int32, device=cells.device)
    return rows_of(features, segment_reduce(numbers, cells, count, reduce="min") - 1)


def rows_of(features: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """features[rows], with zeros for -1."""
    if features.is_floating_point():
        return gather(features, rows.int())
    return torch.nn.functional.pad(features, (0, 0, 0, 1))[rows]


def corners(points: torch.Tensor, stride: Axes) -> tuple[torch.Tensor, torch.Tensor]:
    """The (N, 2^D, D + 1) coordinates around (N, D + 1) points, and their (N, 2^D) multilinear weights."""
    points = points.detach().to(torch.promote_types(points.dtype, torch.float32))[:, None]
    steps, sides = points.new_tensor(stride), points.new_tensor(list(itertools.product((0, 1), repeat=len(stride))))
    places = ((points[..., 1:] / steps).floor() + sides) * steps
    batch = points[..., :1].round().expand(-1, len(sides), 1)
    return torch.cat([batch, places], 2).long(), (1 - (points[..., 1:] - places).abs() / steps).prod(2)


class SparseTensor(Tensor):
    """Coordinates that are not integers are floored, and the features of those that repeat merged by the mode.

    Attributes:
        unique_index: If it was built from coordinates, the first of them on each row.
        inverse_mapping: Likewise, the row of each of them.
    """

    def __init__(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor | None = None,
        tensor_stride: Any = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: SparseTensorQuantizationMode = SparseTensorQuantizationMode.RANDOM_SUBSAMPLE,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        coordinates = self._begin(features, coordinates, coordinate_map_key, coordinate_manager, device)
        self.quantization_mode = SparseTensorQuantizationMode(quantization_mode)
        self.unique_index: Any = None
        self.inverse_mapping: Any = None
        if coordinate_map_key is None:
            coordinate_map_key, maps = self._manager.insert_and_map(coordinates, tensor_stride)
            self.unique_index, self.inverse_mapping = maps
            if maps[0] is not maps[1]:  # some coordinates repeat
                self._F = quantized(self._F, maps[1], len(maps[0]), self.quantization_mode)
        elif features.shape[0] != (rows := self._manager.size(coordinate_map_key)):
            raise ValueError(f"SparseTensor: features has {len(features)} rows, for {rows} coordinates. Pass one each.")
        self.coordinate_map_key = coordinate_map_key
        if requires_grad is not None:
            self._F.requires_grad_(requires_grad)

    @property
    def coordinate_key(self) -> CoordinateMapKey:
        return self.coordinate_map_key

    @property
    def sites(self) -> Sites:
        """The native sites, which count in strides."""
        return self._manager.get_map(self.coordinate_map_key).sites

    @property
    def _row_batch(self) -> torch.Tensor:
        return self.sites._batch

    def _apart(self) -> Parts:
        """Its sites are given only if a graph may stand in for its manager."""
        cmap = self._manager.get_map(self.coordinate_map_key)
        if max(cmap.unit) == 1 and self._manager.follows_from(self.coordinate_map_key):
            return Parts.on(self._F, cmap.sites, (cmap.stride, True))
        coordinates = cmap.coordinates()
        return Parts(self._F, coordinates[:, 1:], coordinates[:, 0], None, None, None, (cmap.stride, False))

    @classmethod
    def _together(cls, features: torch.Tensor, sites: Sites, context: tuple[Axes, bool]) -> "SparseTensor":
        manager = CoordinateManager(sites.ndim)
        key = manager.insert(CoordinateMap(sites, (1,) * sites.ndim, context[0]))
        return SparseTensor(features, coordinate_map_key=key, coordinate_manager=manager)

    def _native(self) -> NativeTensor:
        return NativeTensor(self._F, self.sites)

    def _on(self, features: torch.Tensor, key: CoordinateMapKey) -> Self:
        other = self._with(features)
        other.coordinate_map_key, other.unique_index, other.inverse_mapping = key, None, None
        return other

    def _get_coordinates(self) -> torch.Tensor:
        return self._manager.get_coordinates(self.coordinate_map_key)

    def _combined(self, other: Any, combine: Combine) -> Self:
        """On the union of the coordinates. Where only this tensor has one, its features stay as they are."""
        if not isinstance(other, SparseTensor) or other.coordinate_map_key == self.coordinate_map_key:
            return super()._combined(other, combine)
        self._is_same_manager(other)
        key = CoordinateMapKey(self.D + 1)
        _, (_, theirs) = self._manager.union_map([self.coordinate_map_key, other.coordinate_map_key], key)
        added = self._manager.size(key) - self.shape[0]  # this tensor's rows come first
        mine = torch.nn.functional.pad(self._F, (0, 0, 0, added))
        return self._on(mine.index_put((theirs,), combine(mine[theirs], other._F).to(mine.dtype)), key)

    def _pruned(self, mask: torch.Tensor) -> Self:
        cmap = self._manager.get_map(self.coordinate_map_key)
        kept = self._native().prune(mask.to(self.device))
        return self._on(kept.features, self._manager.add(CoordinateMap(kept.sites, cmap.unit, cmap.stride), "pruned"))

    def _cells(self, low: Any, contract: bool) -> torch.Tensor:
        """(D + 1, N) int64 indices into a grid that starts at `low`."""
        low, steps = torch.as_tensor(low, device=self.device).flatten(), self.C.new_tensor(self.tensor_stride)
        if not is_exporting() and (low % steps.clamp(min=1)).any():
            raise ValueError(f"SparseTensor: the grid starts at {low.tolist()}. Pass multiples of the tensor's stride.")
        positions = (self.C[:, 1:] - low) // (steps.clamp(min=1) if contract else 1)
        if not is_exporting() and (positions < 0).any():
            raise ValueError(f"SparseTensor: a coordinate lies below {low.tolist()}. Pass a lower min_coordinate.")
        return torch.cat([self.C[:, :1], positions], 1).T.long()

    def dense(
        self, shape: Any = None, min_coordinate: Any = None, contract_stride: bool = True
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The (B, C, *grid) tensor, the least coordinate, and the stride. By default the grid starts at 0."""
        cells = self._cells(0 if min_coordinate is None else min_coordinate, contract_stride)
        if is_exporting() and shape is not None:  # these sites check their range when the program runs
            dense = NativeTensor(self._F, cells[1:].T, batch=cells[0], shape=shape[2:], batch_size=shape[0]).dense()
        else:
            dense = self._scattered(cells, shape)
        if min_coordinate is None:
            min_coordinate = self.C[:, 1:].amin(0) if is_exporting() or len(self) else 0
        low = torch.as_tensor(min_coordinate, dtype=torch.int32, device=self.device).expand(1, self.D)
        return dense, low, torch.IntTensor(self.tensor_stride)

    def _scattered(self, cells: torch.Tensor, shape: Any) -> torch.Tensor:
        needed = (cells.amax(1) + 1).tolist() if len(self) else [0] * (self.D + 1)
        sizes = needed if shape is None else [shape[0], *shape[2:]]
        if len(sizes) != len(needed) or any(size < least for size, least in zip(sizes, needed)):
            raise ValueError(
                f"dense: shape is {tuple(shape)}, but the batch and grid need {needed}. Pass a larger one."
            )
        dense = self._F.new_zeros(sizes[0], self._F.size(1), *sizes[1:])
        dense.movedim(1, -1)[tuple(cells)] = self._F
        return dense

    def sparse(
        self, min_coords: Any = None, max_coords: Any = None, contract_coords: bool = True
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """PyTorch's sparse (B, *grid, C) tensor, where its grid starts, and the stride."""
        stride = torch.IntTensor(self.tensor_stride)
        low = (self.C[:, 1:].amin(0) if min_coords is None else min_coords).reshape(1, -1).cpu()
        cells, steps = self._cells(low, contract_coords), stride if contract_coords else 1
        sizes = (cells.amax(1) + 1).tolist()
        if max_coords is not None:
            sizes[1:] = ((max_coords.cpu() - low) // steps + 1).flatten().tolist()
        coo = torch.sparse_coo_tensor(cells, self._F, (*sizes, self._F.size(1)), check_invariants=True)
        return coo, low // steps, stride

    def _interpolated(self, points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The features at points, with the rows of the corners around each and their weights."""
        cmap = self._manager.get_map(self.coordinate_map_key)
        places, weights = corners(points, cmap.stride)
        rows = cmap.find(places.flatten(0, 1)).int().view_as(weights)
        weights = weights.to(torch.promote_types(self.dtype, torch.float32))
        return spmm(self._native().features, weights.flatten(), Adjacency(CSR(None, rows), self._F)), rows, weights

    def features_at_coordinates(self, query_coordinates: torch.Tensor) -> torch.Tensor:
        """Interpolate multilinearly at (N, D + 1) points. Empty corners count as zeros."""
        return self._interpolated(query_coordinates)[0]

    def interpolate(self, X: "TensorField") -> "TensorField":
        return X._with(self.features_at_coordinates(X.C))

    def slice(self, X: Any) -> "TensorField":
        """The features of the cell of each of the points that `X`, a field or a sparse tensor, was built from."""
        from voxloom.compat.MinkowskiEngine.MinkowskiTensorField import TensorField

        if isinstance(X, TensorField):
            if X._manager is not self._manager:
                raise ValueError("slice: the field has another coordinate manager. Pass the one that this came from.")
            return X._with(rows_of(self._native().features, X.inverse_mapping(self.coordinate_map_key)))
        self._is_same_key(X)
        if (rows := X.inverse_mapping) is None:
            raise ValueError("slice: X was not built from coordinates. Pass the network's input, or a TensorField.")
        return TensorField(rows_of(self._native().features, rows), self.C[rows], coordinate_manager=self._manager)

    def cat_slice(self, X: Any) -> "TensorField":
        """`slice`, with the features of `X` after those."""
        sliced = self.slice(X)
        return sliced._with(torch.cat([sliced.F, X.F if type(X) is type(sliced) else X.slice(X).F], 1))
