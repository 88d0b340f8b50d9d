"""Layers that hold other layers, and fuse them."""

from collections.abc import Reversible
from functools import partial
from typing import Any

from torch import nn

from voxloom.nn._fusion import Add, Chain, Fusible
from voxloom.runtime.torch_internals import children
from voxloom.sparse import Sites, SparseTensor


class Sequential(Fusible, nn.Sequential):
    """`torch.nn.Sequential` for sparse tensors. PyTorch's own layers in it, such as `GELU`, are given the features.

    A convolution or `Linear`, a `BatchNorm`, the sum of a `Residual` and a `ReLU` share kernels where they follow one
    another, across nested containers too. A layer that has hooks is called by itself.

    >>> import torch, voxloom as vl
    >>> x = vl.SparseTensor(torch.ones(2, 4), torch.tensor([[0, 0, 0], [0, 0, 1]]))
    >>> block = vl.nn.Sequential(vl.nn.SubMConv(4, 8), vl.nn.BatchNorm(8), vl.nn.ReLU(), torch.nn.Dropout())
    >>> block(x).features.shape
    torch.Size([2, 8])
    """

    _fuses = SparseTensor

    def forward(self, x: SparseTensor, onto: Sites | SparseTensor | None = None) -> Any:
        """Run the layers in turn. The first is given `onto`, if there is one."""
        return run(self._layers(x), x) if onto is None else run(self._layers(x), x, onto)

    def _layers(self, x: SparseTensor) -> Reversible[Any]:
        return children(self).values()


class Residual(Fusible, nn.Module):
    """`body(x) + shortcut(x)`, or `body(x) + x` without a shortcut. For a ReLU after the sum, use a `Sequential`.

    >>> import torch, voxloom as vl
    >>> x = vl.SparseTensor(torch.tensor([[-1.0], [2.0]]), torch.tensor([[0], [1]]))
    >>> vl.nn.Residual(vl.nn.ReLU())(x).features.tolist()
    [[-1.0], [4.0]]
    """

    _fuses = SparseTensor

    def __init__(self, body: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        for name, layer in ("body", body), ("shortcut", body if shortcut is None else shortcut):
            if not isinstance(layer, nn.Module):
                raise TypeError(f"Residual: {name} is of type {type(layer).__name__}. Pass a layer, or a Sequential.")
        self.body, self.shortcut = body, shortcut

    def forward(self, x: SparseTensor) -> SparseTensor:
        return run(self._layers(x), x)

    def _layers(self, x: SparseTensor) -> Reversible[Any]:
        return children(self)["body"], self._sum(x)

    def _sum(self, x: SparseTensor) -> Add:
        shortcut = children(self).get("shortcut")
        return Add(x, None if shortcut is None else partial(run, (shortcut,)))


def run(layers: Reversible[Any], x: SparseTensor, *onto: Any) -> Any:
    """Call layers in turn, as a `Sequential` of them would."""
    return Chain(SparseTensor, _takes_features).run(layers, x, *onto)


def _takes_features(layer: nn.Module) -> bool:
    """Whether a layer is PyTorch's own, and holds none that is not, as the wrapper of a checkpoint or compiler may."""
    if not type(layer).forward.__module__.startswith("torch."):
        return False
    for name, part in children(layer).items():
        if part is not None and name != "parametrizations" and not _takes_features(part):
            return False
    return True
