"""`RaggedTensor`, in which Open3D's layers take a batch of clouds."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from voxloom.compat.open3d.ml._arguments import check_splits
from voxloom.compat.open3d.ml._errors import InvalidArgumentError, refuses_as_open3d

__all__ = ["RaggedTensor"]


def _arithmetic(function: Callable[[Any, Any], torch.Tensor], in_place: bool = False) -> Any:
    def method(self: "RaggedTensor", other: Any) -> "RaggedTensor":
        if isinstance(other, RaggedTensor):
            if self.row_splits.tolist() != other.row_splits.tolist():
                raise ValueError(
                    f"RaggedTensor: the row splits are {self.row_splits} and {other.row_splits}. Make them equal."
                )
            other = other.values
        values = function(self.values, other)
        return self if in_place else RaggedTensor(values, self.row_splits)

    return method


class RaggedTensor:
    """Items of different lengths, laid end to end: item i is `values[row_splits[i]:row_splits[i + 1]]`."""

    def __init__(self, values: torch.Tensor, row_splits: torch.Tensor) -> None:
        self.values, self.row_splits = values, row_splits

    @classmethod
    def from_row_splits(cls, values: Any, row_splits: Any, validate: bool = True, copy: bool = True) -> "RaggedTensor":
        """Take tensors, arrays or lists. A list of values becomes float64."""
        values = torch.as_tensor(values, dtype=torch.float64 if isinstance(values, list) else None)
        row_splits = torch.as_tensor(row_splits)
        if validate:
            if row_splits.ndim != 1 or row_splits.dtype != torch.int64:
                raise InvalidArgumentError(f"RaggedTensor: row_splits is {row_splits}. Pass an int64 vector.")
            refuses_as_open3d(check_splits)("RaggedTensor", "row_splits", row_splits, len(values))
        ragged = cls(values, row_splits)
        return ragged.clone() if copy else ragged

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def shape(self) -> list[int | None]:
        return [len(self), None, *self.values.shape[1:]]

    @property
    def requires_grad(self) -> bool:
        return self.values.requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.values.requires_grad = wanted

    def clone(self) -> "RaggedTensor":
        return RaggedTensor(self.values.clone(), self.row_splits.clone())

    def to_list(self) -> list[torch.Tensor]:
        return list(self.values.split(self.row_splits.diff().tolist()))

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(self.to_list())

    def __getitem__(self, item: int) -> torch.Tensor:
        return self.values[self.row_splits[:-1][item] : self.row_splits[1:][item]]

    def __repr__(self) -> str:
        return f"RaggedTensor(values={self.values}, row_splits={self.row_splits})"

    __add__, __iadd__ = _arithmetic(operator.add), _arithmetic(operator.iadd, in_place=True)
    __sub__, __isub__ = _arithmetic(operator.sub), _arithmetic(operator.isub, in_place=True)
    __mul__, __imul__ = _arithmetic(operator.mul), _arithmetic(operator.imul, in_place=True)
    __truediv__, __itruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.itruediv, in_place=True)
    __floordiv__, __ifloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.ifloordiv, in_place=True)
