"""`SparseModule`, `SparseSequential`, and the plain layers that also take sparse tensors."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from torch import nn

from voxloom.compat.spconv.pytorch.core import SparseConvTensor
from voxloom.nn._batch_norm import batch_norm_act, unobserved


class SparseModule(nn.Module):
    """A module to which `SparseSequential` passes the whole sparse tensor, and not only its features."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name, self._sparse_unique_name = name, ""

    def _absorbs(self) -> bool:
        """Whether `_forward_through(x, norm, relu)` can stand for a call to this module and the two after it."""
        return False


class _OnFeatures:
    def forward(self, input: Any) -> Any:
        forward = super().forward  # type: ignore[misc]
        return input.replace_feature(forward(input.features)) if isinstance(input, SparseConvTensor) else forward(input)


class SparseBatchNorm(_OnFeatures, nn.BatchNorm1d):
    pass


class SparseSyncBatchNorm(_OnFeatures, nn.SyncBatchNorm):
    pass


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


class SparseSequential(SparseModule):
    """Runs modules in turn, given by position, by keyword or in one `OrderedDict`.

    Those that are not sparse get the features, and are skipped if there are no rows. A convolution, `BatchNorm1d`
    and `ReLU` in a row share kernels, unless a hook would see what passes between them.
    """

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        named = len(args) == 1 and isinstance(args[0], OrderedDict)
        for name, module in (*(args[0].items() if named else enumerate(args)), *kwargs.items()):
            self.add(module, str(name))

    def add(self, module: nn.Module, name: str | None = None) -> None:
        name = str(len(self)) if name is None else name
        if name in self._modules:
            raise ValueError(f"SparseSequential: there is already a module named {name!r}. Choose another name.")
        self.add_module(name, module)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __getitem__(self, index: int) -> Any:
        return list(self)[index]

    def forward(self, input: Any) -> Any:
        waiting: list[Any] = list(reversed(self._modules.values()))
        while waiting:
            module = waiting.pop()
            if not isinstance(input, SparseConvTensor):
                input = module(input)
            elif isinstance(module, SparseModule) and module._absorbs() and unobserved(module):
                norm = _take(waiting, nn.BatchNorm1d)
                input = module._forward_through(input, norm, _take(waiting, nn.ReLU) is not None)  # type: ignore[operator]
            elif is_spconv_module(module):
                input = module(input)
            elif len(input._rows) and type(module) is nn.BatchNorm1d:
                relu = _take(waiting, nn.ReLU) is not None
                input = input.replace_feature(batch_norm_act(input.features, module, None, relu))
            elif len(input._rows):
                input = input.replace_feature(module(input.features))
        return input


def _take(waiting: list[nn.Module], kind: type) -> nn.Module | None:
    """Remove the next module, if it is of exactly this class and nothing observes it."""
    return waiting.pop() if waiting and type(waiting[-1]) is kind and unobserved(waiting[-1]) else None
