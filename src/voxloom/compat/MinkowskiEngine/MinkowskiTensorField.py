"""`TensorField`: features on continuous coordinates."""

from typing import Any

import torch

from voxloom.compat.MinkowskiEngine._coordinate_map import as_int32
from voxloom.compat.MinkowskiEngine._modes import SparseTensorQuantizationMode
from voxloom.compat.MinkowskiEngine.MinkowskiCoordinateManager import CoordinateManager, CoordinateMapKey
from voxloom.compat.MinkowskiEngine.MinkowskiSparseTensor import SparseTensor, corners, quantized
from voxloom.compat.MinkowskiEngine.MinkowskiTensor import Tensor
from voxloom.segments import segment_reduce


class TensorField(Tensor):
    """Points in units of voxels, which `sparse` merges into voxels and `SparseTensor.slice` gets back."""

    _is_field = True

    def __init__(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor | None = None,
        tensor_stride: Any = 1,
        coordinate_field_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: SparseTensorQuantizationMode = SparseTensorQuantizationMode.UNWEIGHTED_AVERAGE,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        self._C = coordinates = self._begin(features, coordinates, coordinate_field_map_key, coordinate_manager, device)
        self.quantization_mode = SparseTensorQuantizationMode(quantization_mode)
        self.coordinate_field_map_key = coordinate_field_map_key or self._manager.insert_field(
            coordinates, tensor_stride
        )
        if requires_grad is not None:
            self._F.requires_grad_(requires_grad)

    @property
    def coordinate_key(self) -> CoordinateMapKey:
        return self.coordinate_field_map_key

    def _get_coordinates(self) -> torch.Tensor:
        return self._manager.get_coordinate_field(self.coordinate_field_map_key)

    def sparse(
        self,
        tensor_stride: Any = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        quantization_mode: SparseTensorQuantizationMode | None = None,
    ) -> SparseTensor:
        """Merge the points of each cell: of a new lattice with this stride, or of the coordinates with this key."""
        manager, mode = self._manager, quantization_mode or self.quantization_mode
        if mode is SparseTensorQuantizationMode.SPLAT_LINEAR_INTERPOLATION:
            raise ValueError("sparse: quantization_mode is SPLAT_LINEAR_INTERPOLATION. Call splat() for that.")
        key = coordinate_map_key or manager.field_to_sparse_insert_and_map(self.coordinate_key, tensor_stride)[0]
        features = quantized(self._F, self.inverse_mapping(key), manager.size(key), mode)
        return SparseTensor(features, coordinate_map_key=key, coordinate_manager=manager)

    def splat(self) -> SparseTensor:
        """Share each point's features among the coordinates around it, multilinearly."""
        places, weights = corners(self.C, (1,) * self.D)
        key, (firsts, rows) = self._manager.insert_and_map(as_int32(places.flatten(0, 1)))
        shares = (self._F[:, None] * weights[..., None].to(self.dtype)).flatten(0, 1)
        features = segment_reduce(shares, rows, firsts.shape[0])
        return SparseTensor(features, coordinate_map_key=key, coordinate_manager=self._manager)

    def inverse_mapping(self, sparse_tensor_map_key: CoordinateMapKey) -> torch.Tensor:
        """The row of each point's cell among the coordinates with this key, or -1."""
        return self._manager.cells_of_field(self.coordinate_field_map_key, sparse_tensor_map_key)
