"""Modules that split a tensor into a list of branches, and join such a list."""

from typing import Any

import torch

from voxloom.compat.spconv.pytorch.core import SparseConvTensor
from voxloom.compat.spconv.pytorch.functional import sparse_add
from voxloom.compat.spconv.pytorch.modules import SparseModule
from voxloom.runtime.torch_internals import children


class ConcatTable(SparseModule):
    """Gives its input to every module that was added, and returns the list of their outputs."""

    def add(self, module: torch.nn.Module) -> "ConcatTable":
        self.add_module(str(len(children(self))), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [branch(input) for branch in children(self).values()]


class JoinTable(SparseModule):
    """Concatenates the channels of tensors that have the same indices."""

    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        return input[0].replace_feature(torch.cat(_aligned("JoinTable", input), 1))


class AddTable(SparseModule):
    """Adds tensors that have the same indices."""

    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        first, *others = _aligned("AddTable", input)
        return input[0].replace_feature(sum(others, first))


class AddTableMisaligned(SparseModule):
    """Adds tensors on the union of their indices."""

    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)


def _aligned(caller: str, tensors: list[SparseConvTensor]) -> list[torch.Tensor]:
    forms = [(x.features.shape[0], x.spatial_shape, x.batch_size) for x in tensors]
    if any(form != forms[0] for form in forms):
        raise ValueError(f"{caller}: the rows, shapes and batch sizes are {forms}. Pass tensors with the same indices.")
    return [x.features for x in tensors]
