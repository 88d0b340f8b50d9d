"""`SparseModule`, `SparseSequential`, and the plain layers that also take sparse tensors."""

from collections import OrderedDict
from collections.abc import Iterator, Reversible
from typing import Any

from torch import nn

from voxloom.compat.spconv.pytorch.core import SparseConvTensor
from voxloom.nn._fusion import Chain, Fusible, same_as
from voxloom.runtime.torch_internals import children


class SparseModule(nn.Module):
    """A module to which `SparseSequential` passes the whole sparse tensor, and not only its features."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name, self._sparse_unique_name = name, ""


class _OnFeatures:
    def forward(self, input: Any) -> Any:
        forward = super().forward  # type: ignore[misc]
        return input.replace_feature(forward(input.features)) if isinstance(input, SparseConvTensor) else forward(input)


@same_as(nn.BatchNorm1d)
class SparseBatchNorm(_OnFeatures, nn.BatchNorm1d):
    pass


class SparseSyncBatchNorm(_OnFeatures, nn.SyncBatchNorm):
    pass


@same_as(nn.ReLU)
class SparseReLU(_OnFeatures, nn.ReLU):
    pass


class SparseIdentity(_OnFeatures, nn.Identity):
    pass


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> Any:
        return x.dense()


class RemoveGrid(SparseModule):
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x


def is_spconv_module(module: nn.Module) -> bool:
    return isinstance(module, (SparseModule, SparseBatchNorm, SparseReLU))


def is_sparse_conv(module: nn.Module) -> bool:
    from voxloom.compat.spconv.pytorch.conv import SparseConvolution

    return isinstance(module, SparseConvolution)


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    for name, child in module.named_modules():
        if isinstance(child, SparseModule):
            child._sparse_unique_name = name


class SparseSequential(Fusible, SparseModule):
    """Runs modules in turn, given by position, by keyword or in one `OrderedDict`.

    Those that are not sparse get the features. A convolution, `BatchNorm1d` and `ReLU` in a row share kernels, unless
    a hook would see what passes between them.
    """

    _fuses = SparseConvTensor

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        named = len(args) == 1 and isinstance(args[0], OrderedDict)
        for name, module in (*(args[0].items() if named else enumerate(args)), *kwargs.items()):
            self.add(module, str(name))

    def add(self, module: nn.Module, name: str | None = None) -> None:
        name = str(len(self)) if name is None else name
        if name in children(self):
            raise ValueError(f"SparseSequential: there is already a module named {name!r}. Choose another name.")
        self.add_module(name, module)

    def __len__(self) -> int:
        return len(children(self))

    def __iter__(self) -> Iterator[Any]:
        return iter(children(self).values())

    def __getitem__(self, index: int) -> Any:
        return list(self)[index]

    def forward(self, input: Any) -> Any:
        return Chain(SparseConvTensor, _takes_features).run(self._layers(input), input)

    def _layers(self, input: SparseConvTensor) -> Reversible[Any]:
        return children(self).values()


def _takes_features(module: nn.Module) -> bool:
    return not is_spconv_module(module)
