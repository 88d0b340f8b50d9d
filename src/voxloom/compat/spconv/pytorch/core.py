"""`SparseConvTensor`."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from voxloom.compat._distinct import Distinct
from voxloom.compat.spconv.core import ConvAlgo
from voxloom.compat.spconv.pytorch._rows import Rows
from voxloom.sparse import Sites
from voxloom.sparse.parts import Parts
from voxloom.sparse.tensor import trusted_tensor

__all__ = ["ConvAlgo", "SparseConvTensor", "expand_nd"]


class SparseConvTensor:
    """Features on the occupied voxels of a batch of grids.

    Args:
        features: (N, C).
        indices: (N, 1 + D) integers: the batch index, then the voxel. They are checked when a layer needs them.
        spatial_shape: The D sizes of the grid.
        batch_size: The number of grids.
        grid: Kept, and never read; so are `voxel_num`, `benchmark` and `force_algo`.
        indice_dict: The kernel maps that layers have stored under their `indice_key`.

    >>> import torch, voxloom.compat.spconv.pytorch as spconv
    >>> x = spconv.SparseConvTensor(torch.tensor([[5.0]]), torch.tensor([[0, 2]]).int(), [4], 1)
    >>> x.dense().tolist()
    [[[0.0, 0.0, 5.0, 0.0]]]
    """

    thrust_allocator = int8_scale = _timer = None  # custom layers copy these from tensor to tensor

    def __init__(
        self,
        features: torch.Tensor,
        indices: torch.Tensor,
        spatial_shape: Sequence[int],
        batch_size: int,
        grid: torch.Tensor | None = None,
        voxel_num: torch.Tensor | None = None,
        indice_dict: dict[Any, Any] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: ConvAlgo | None = None,
    ) -> None:
        self._features, self._rows = features, Rows(indices)
        self.spatial_shape, self.batch_size = [int(size) for size in spatial_shape], int(batch_size)
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.grid, self.voxel_num, self.benchmark, self.force_algo = grid, voxel_num, benchmark, force_algo
        self.benchmark_record: dict[str, Any] = {}
        if features.ndim != 2 or indices.shape[1:] != (1 + len(self.spatial_shape),):
            raise ValueError(
                f"SparseConvTensor: features has shape {tuple(features.shape)} and indices {tuple(indices.shape)}, "
                f"for spatial_shape {self.spatial_shape}. Pass (N, C) and (N, {1 + len(self.spatial_shape)})."
            )

    @classmethod
    def from_dense(cls, x: torch.Tensor) -> "SparseConvTensor":
        """The voxels of a (B, *shape, C) tensor where any channel is not zero."""
        occupied = (x != 0).any(-1)
        return cls(x[occupied], occupied.nonzero().int().contiguous(), x.shape[1:-1], x.shape[0])

    @property
    def features(self) -> torch.Tensor:
        return self._features

    @features.setter
    def features(self, value: torch.Tensor) -> None:
        raise ValueError("SparseConvTensor: features cannot be assigned. Write x = x.replace_feature(features).")

    @property
    def indices(self) -> torch.Tensor:
        return self._rows.indices

    @indices.setter
    def indices(self, value: torch.Tensor) -> None:
        self._rows = Rows(value)

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    @property
    def is_quantized(self) -> bool:
        return self._features.is_quantized

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self._features.shape}]"

    def replace_feature(self, feature: torch.Tensor) -> "SparseConvTensor":
        """Other features, with the same `indices` and `indice_dict`."""
        twin = object.__new__(type(self))
        twin.__dict__ = {**self.__dict__, "_features": feature, "spatial_shape": list(self.spatial_shape)}
        return twin

    def shadow_copy(self) -> "SparseConvTensor":
        return self.replace_feature(self._features)

    def select_by_index(self, valid_indices: torch.Tensor) -> "SparseConvTensor":
        """Some of the rows, with no stored maps."""
        selected = self.replace_feature(self._features[valid_indices])
        selected.indices, selected.indice_dict = self.indices[valid_indices], {}
        return selected

    def find_indice_pair(self, key: Any) -> Any:
        return self.indice_dict.get(key)

    def dense(self, channels_first: bool = True) -> torch.Tensor:
        """The whole grid, (B, C, *shape) or (B, *shape, C). A repeated site shows its lowest row."""
        self._check("dense")
        if self._features.is_complex():
            raise TypeError(f"dense: features has type {self._features.dtype}. Convert it with torch.view_as_real.")
        features = self._features if self._features.is_floating_point() else self._features.long()
        grid = trusted_tensor(features, self._distinct("dense").sites).dense().to(self._features.dtype)
        return (grid if channels_first else grid.movedim(1, -1)).contiguous()

    def minus(self) -> "SparseConvTensor":
        return self.replace_feature(-self._features)

    def __add__(self, other: "SparseConvTensor | torch.Tensor") -> "SparseConvTensor":
        """Add row to row, whatever the indices."""
        return self.replace_feature(
            self._features + (other._features if isinstance(other, SparseConvTensor) else other)
        )

    __radd__ = __add__

    # What the fuser asks of any library's tensor, and then what `sparse.parts` does.

    _with, _row_batch = replace_feature, None

    def _apart(self) -> Parts:
        sites = self._rows.known_sites(self.spatial_shape, self.batch_size)
        if sites is not None:
            return Parts.on(self._features, sites)
        indices = self.indices
        return Parts(self._features, indices[:, 1:], indices[:, 0], tuple(self.spatial_shape), self.batch_size, None)

    @classmethod
    def _together(cls, features: torch.Tensor, sites: Sites, context: None) -> "SparseConvTensor":
        x = SparseConvTensor(features, sites._coords.new_empty(0, 1 + sites.ndim), sites.shape, sites.batch_size)  # type: ignore[arg-type]
        x._rows = Rows(None, Distinct(sites))
        return x

    def _distinct(self, caller: str) -> Distinct:
        return self._rows.distinct(caller, self.spatial_shape, self.batch_size)

    def _check(self, caller: str) -> None:
        """Require a row of features for each row of indices, on their device."""
        features, rows = self._features, self._rows
        if features.ndim != 2 or features.shape[0] != rows.count:
            raise ValueError(
                f"{caller}: features has shape {tuple(features.shape)}, but indices has {rows.count} rows. "
                "Pass one row of features for each."
            )
        if features.device != rows.device:
            raise ValueError(
                f"{caller}: features is on {features.device}, but indices is on {rows.device}. Move them to one device."
            )


def scatter_nd(indices: torch.Tensor, updates: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Zeros of this shape, with `updates` at the places that the last axis of `indices` gives."""
    return updates.new_zeros(tuple(shape)).index_put_(indices.long().unbind(-1), updates)


def __getattr__(name: str) -> Any:
    if name not in ("IndiceData", "ImplicitGemmIndiceData"):  # one class here, in a module that imports this one
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from voxloom.compat.spconv.pytorch._maps import IndiceData

    return IndiceData


def require_sparse(layer: object, x: object) -> None:
    if not isinstance(x, SparseConvTensor):
        raise TypeError(
            f"{type(layer).__name__}: the input is a {type(x).__module__}.{type(x).__name__}. "
            "Pass a SparseConvTensor from the same package as the layer."
        )


def expand_nd(ndim: int, val: Any) -> list[int]:
    """One integer for each axis, given one for all or one for each."""
    values = list(val) if hasattr(val, "__len__") else [val] * ndim
    if len(values) != ndim:
        raise ValueError(f"The layer has {ndim} axes, but was given {val!r}. Pass one integer, or {ndim}.")
    return [int(value) for value in values]
