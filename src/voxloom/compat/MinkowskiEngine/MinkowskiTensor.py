"""What sparse tensors and tensor fields share, and the choice of their manager."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from typing_extensions import Self

from voxloom.compat.MinkowskiEngine._modes import SparseTensorOperationMode, SparseTensorQuantizationMode
from voxloom.compat.MinkowskiEngine.MinkowskiCoordinateManager import CoordinateManager, CoordinateMapKey
from voxloom.segments.grouping import Segments

Combine = Callable[[Any, Any], torch.Tensor]

_mode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
_shared_manager: CoordinateManager | None = None


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    global _mode
    _mode = SparseTensorOperationMode(operation_mode)


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    return _mode


def global_coordinate_manager() -> CoordinateManager | None:
    return _shared_manager


def set_global_coordinate_manager(coordinate_manager: CoordinateManager | None) -> None:
    global _shared_manager
    _shared_manager = coordinate_manager


def clear_global_coordinate_manager() -> None:
    set_global_coordinate_manager(None)


def _default_manager(dimension: int) -> CoordinateManager:
    if _mode is SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER:
        return CoordinateManager(dimension)
    set_global_coordinate_manager(manager := _shared_manager or CoordinateManager(dimension))
    return manager


class Tensor:
    """Features `F`, with a row for each of the coordinates `C`, whose first column is the batch index."""

    _F: torch.Tensor
    _C: torch.Tensor | None
    _manager: CoordinateManager
    quantization_mode: SparseTensorQuantizationMode
    coordinate_key: Any
    _is_field = False
    _row_batch: Any = None

    def _begin(self, features: Any, coordinates: Any, key: CoordinateMapKey | None, manager: Any, device: Any) -> Any:
        """Check a constructor's arguments, and keep the features and the manager. Returns the moved coordinates."""
        name = type(self).__name__
        if not isinstance(features, torch.Tensor) or features.ndim != 2:
            shown = tuple(features.shape) if isinstance(features, torch.Tensor) else type(features).__name__
            raise ValueError(f"{name}: features is {shown}. Pass an (N, C) tensor.")
        if (coordinates is None) == (key is None) or (key is not None and manager is None):
            raise ValueError(f"{name}: it cannot tell where the rows lie. Pass coordinates, or a key and its manager.")
        self._F, self._C = features if device is None else features.to(device), None
        if coordinates is not None:
            if not isinstance(coordinates, torch.Tensor) or coordinates.shape[:-1] != features.shape[:1]:
                raise ValueError(
                    f"{name}: features has {len(features)} rows. Pass a tensor with a coordinate for each."
                )
            coordinates = coordinates.to(self._F.device)
        self._manager = manager or _default_manager(coordinates.size(1) - 1)
        return coordinates

    def _with(self, features: torch.Tensor) -> Self:
        """Other features on the same coordinates."""
        other = object.__new__(type(self))
        other.__dict__ = {**vars(self), "_F": features, "_C": None}
        return other

    def _get_coordinates(self) -> torch.Tensor:
        raise NotImplementedError

    def _clouds(self) -> Segments:
        return self._manager.clouds(self.coordinate_key, field=self._is_field)

    @property
    def coordinates(self) -> torch.Tensor:
        if self._C is None:
            self._C = self._get_coordinates()
        return self._C

    @property
    def features(self) -> torch.Tensor:
        return self._F

    @property
    def dimension(self) -> int:
        return self._manager.D

    C, F, D = coordinates, features, dimension
    coordinate_manager = property(operator.attrgetter("_manager"))
    shape = property(operator.attrgetter("_F.shape"))
    dtype = property(operator.attrgetter("_F.dtype"))
    device = property(operator.attrgetter("_F.device"))
    requires_grad = property(operator.attrgetter("_F.requires_grad"))

    @property
    def tensor_stride(self) -> list[int]:
        return self.coordinate_key.get_tensor_stride()

    @property
    def decomposition_permutations(self) -> list[torch.Tensor]:
        """The rows with each batch index."""
        return self._manager.origin_map(self.coordinate_key, field=self._is_field)[1]

    _batchwise_row_indices = decomposition_permutations

    @property
    def decomposed_coordinates(self) -> list[torch.Tensor]:
        return [self.coordinates[rows, 1:] for rows in self.decomposition_permutations]

    @property
    def decomposed_features(self) -> list[torch.Tensor]:
        return [self._F[rows] for rows in self.decomposition_permutations]

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        return self.decomposed_coordinates, self.decomposed_features

    def coordinates_at(self, batch_index: int) -> torch.Tensor:
        return self.coordinates[self.coordinates[:, 0] == batch_index, 1:]

    def features_at(self, batch_index: int) -> torch.Tensor:
        return self._F[self.coordinates[:, 0] == batch_index]

    def coordinates_and_features_at(self, batch_index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.coordinates_at(batch_index), self.features_at(batch_index)

    def __len__(self) -> int:
        return len(self._F)

    def size(self) -> torch.Size:
        return self._F.size()

    def get_device(self) -> int:
        return self._F.get_device()

    def requires_grad_(self, requires_grad: bool = True) -> None:
        self._F.requires_grad_(requires_grad)

    def _become(self, features: torch.Tensor) -> Self:
        self._F = features
        return self

    # These three change the tensor itself, as the original's do.
    def detach(self) -> Self:
        return self._become(self._F.detach())

    def float(self) -> Self:
        return self._become(self._F.float())

    def double(self) -> Self:
        return self._become(self._F.double())

    def to(self, dtype: torch.dtype) -> Self:
        return self._with(self._F.type(dtype))

    def _is_same_key(self, other: "Tensor") -> None:
        """Raises `AssertionError`, which is what programs catch."""
        self._is_same_manager(other)
        if other.coordinate_key != self.coordinate_key:
            raise AssertionError(
                f"MinkowskiEngine: one tensor lies on {self.coordinate_key} and the other on {other.coordinate_key}. "
                "Build one with the other's key, or add them with + or MinkowskiUnion."
            )

    def _is_same_manager(self, other: "Tensor") -> None:
        if not isinstance(other, Tensor) or other._is_field != self._is_field:
            raise TypeError(f"MinkowskiEngine: a {type(self).__name__} meets a {type(other).__name__}. Use one kind.")
        if other._manager is not self._manager:
            raise AssertionError(
                "MinkowskiEngine: the tensors have different coordinate managers. Build one with the other's "
                "coordinate_manager, or share one through set_sparse_tensor_operation_mode."
            )

    def _operand(self, other: Any) -> Any:
        if not isinstance(other, Tensor):
            return other
        self._is_same_key(other)
        return other._F

    def _combined(self, other: Any, combine: Combine) -> Self:
        return self._with(combine(self._F, self._operand(other)))

    def __add__(self, other: Any) -> Self:
        return self._combined(other, operator.add)

    def __sub__(self, other: Any) -> Self:
        return self._combined(other, operator.sub)

    def __mul__(self, other: Any) -> Self:
        return self._combined(other, operator.mul)

    def __truediv__(self, other: Any) -> Self:
        return self._combined(other, operator.truediv)

    def __iadd__(self, other: Any) -> Self:
        return self._become(self._F.add_(self._operand(other)))

    def __isub__(self, other: Any) -> Self:
        return self._become(self._F.sub_(self._operand(other)))

    def __imul__(self, other: Any) -> Self:
        return self._become(self._F.mul_(self._operand(other)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(\n  coordinates={self.C}\n  features={self.F}\n  key={self.coordinate_key})"
