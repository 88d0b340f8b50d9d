"""Joining tensors, changing their coordinates, and converting them."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from voxloom.compat.MinkowskiEngine.MinkowskiCommon import MinkowskiModuleBase
from voxloom.compat.MinkowskiEngine.MinkowskiSparseTensor import SparseTensor
from voxloom.compat.MinkowskiEngine.MinkowskiTensor import Tensor
from voxloom.compat.MinkowskiEngine.MinkowskiTensorField import TensorField


def _joined(tensors: Any, join: Callable[[list[torch.Tensor]], torch.Tensor]) -> Any:
    """Tensors on one key, given as arguments or as one list."""
    first, *others = tensors[0] if isinstance(tensors[0], tuple | list) else tensors
    for other in others:
        first._is_same_key(other)
    return first._with(join([tensor._F for tensor in (first, *others)]))


def cat(*sparse_tensors: Any) -> Any:
    return _joined(sparse_tensors, lambda parts: torch.cat(parts, 1))


def _sum(*sparse_tensors: Any) -> Any:
    return _joined(sparse_tensors, lambda parts: functools.reduce(operator.add, parts))


def mean(*sparse_tensors: Any) -> Any:
    return _joined(sparse_tensors, lambda parts: torch.stack(parts).mean(0))


def var(*sparse_tensors: Any) -> Any:
    return _joined(sparse_tensors, lambda parts: torch.stack(parts).var(0, correction=0))


def dense_coordinates(shape: Any) -> torch.Tensor:
    """Every coordinate of a (B, C, *grid) shape."""
    return torch.cartesian_prod(*(torch.arange(size, dtype=torch.int32) for size in (shape[0], *shape[2:])))


def to_sparse(x: torch.Tensor, format: str | None = None, coordinates: Any = None, device: Any = None) -> SparseTensor:
    """The cells that are not all zeros. `format` names the axes, as in "BCXXX", which is the default, or "BXXC"."""
    format = "BC".ljust(x.ndim, "X") if format is None else format
    if len(format) != x.ndim or format.rfind("B") != 0 or format.count("C") != 1:
        raise ValueError(
            f"to_sparse: format is {format!r}, for {x.ndim} axes. Give B first, one C, and X for the rest."
        )
    cells = x.movedim(format.index("C"), -1)
    occupied = (cells != 0).any(-1)
    return SparseTensor(cells[occupied], occupied.nonzero().int(), device=device)


def to_sparse_all(dense_tensor: torch.Tensor, coordinates: torch.Tensor | None = None) -> SparseTensor:
    coordinates = dense_coordinates(dense_tensor.shape) if coordinates is None else coordinates
    return SparseTensor(dense_tensor.movedim(1, -1).flatten(0, -2), coordinates)


class MinkowskiLinear(nn.Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)

    def forward(self, input: Tensor) -> Tensor:
        return input._with(self.linear(input._F))


class MinkowskiPruning(MinkowskiModuleBase):
    def forward(self, input: SparseTensor, mask: torch.Tensor) -> SparseTensor:
        """Keep the rows where `mask` is true."""
        return input._pruned(mask.bool() if mask.dtype == torch.uint8 else mask)


class MinkowskiUnion(nn.Module):
    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        """The sum, on all the coordinates that any input has."""
        return functools.reduce(operator.add, inputs)


class MinkowskiInterpolation(MinkowskiModuleBase):
    """`features_at_coordinates`, with the kernel map's input and output rows, and their weights, on request."""

    def __init__(self, return_kernel_map: bool = False, return_weights: bool = False) -> None:
        super().__init__()
        self.return_kernel_map, self.return_weights = return_kernel_map, return_weights

    def forward(self, input: SparseTensor, tfield: torch.Tensor) -> Any:
        features, rows, weights = input._interpolated(tfield)
        extras: list[Any] = []
        if self.return_kernel_map:
            extras.append((rows[rows >= 0], (rows >= 0).nonzero()[:, 0].int()))
        if self.return_weights:
            extras.append(weights[rows >= 0])
        return (features, *extras) if extras else features


class MinkowskiToSparseTensor(MinkowskiModuleBase):
    """As in the original, zeros are removed only if `coordinates` are given too."""

    def __init__(self, remove_zeros: bool = True, coordinates: torch.Tensor | None = None) -> None:
        super().__init__()
        self.remove_zeros, self.coordinates = remove_zeros, coordinates

    def forward(self, input: TensorField | torch.Tensor) -> SparseTensor:
        if isinstance(input, TensorField):
            return input.sparse()
        removing = self.remove_zeros and self.coordinates is not None
        return to_sparse(input) if removing else to_sparse_all(input, self.coordinates)


class MinkowskiToDenseTensor(MinkowskiModuleBase):
    def __init__(self, shape: Any = None) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: SparseTensor) -> torch.Tensor:
        return input.dense(self.shape)[0]


class MinkowskiToFeature(MinkowskiModuleBase):
    def forward(self, x: Tensor) -> torch.Tensor:
        return x._F


class MinkowskiStackCat(nn.Sequential):
    """Gives the input to each of its modules, and joins their results."""

    _join = staticmethod(cat)

    def forward(self, x: Tensor) -> Tensor:
        return self._join([module(x) for module in self])


class MinkowskiStackSum(MinkowskiStackCat):
    _join = staticmethod(_sum)


class MinkowskiStackMean(MinkowskiStackCat):
    _join = staticmethod(mean)


class MinkowskiStackVar(MinkowskiStackCat):
    _join = staticmethod(var)
