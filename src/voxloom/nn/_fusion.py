"""Running layers in turn, so that a convolution, batch norm, residual and ReLU in a row share their kernels.

This serves `Sequential` and the drop-ins' containers alike: see `sparse.parts`. A layer that has hooks is never fused.
"""

from collections.abc import Callable, Reversible
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import nn

from voxloom.frameworks.torch import FRAMEWORK, is_exporting
from voxloom.nn._normalization import add_and_rectify, fixed_statistics, moving_statistics, normalize, on_real_rows
from voxloom.nn._training import conv_norm_act
from voxloom.primitives import Taps, conv
from voxloom.runtime.torch_internals import any_global_hook, in_forward_mode, unobserved

Layer = TypeVar("Layer", bound=type)

_END = object()
_KINDS: dict[type, type] = {nn.BatchNorm1d: nn.BatchNorm1d, nn.ReLU: nn.ReLU}


def same_as(kind: type) -> Callable[[Layer], Layer]:
    """Declare that a class does to a sparse tensor's features exactly what `nn.BatchNorm1d` or `nn.ReLU` does."""

    def declare(layer: Layer) -> Layer:
        _KINDS[layer] = kind
        return layer

    return declare


class Fusible:
    """A layer that a `Chain` need not call: a container, or one whose `_fuse(x, chain, *args)` stands for a call.

    Attributes:
        _fuses: The type of sparse tensor for which that holds. A subclass that changes `forward` has none.
        _layers: Of a container, a method that gives the steps that it would run on an input.
    """

    _fuses: ClassVar[Any] = ()
    _layers: Any = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        nearest = next(vars(base) for base in cls.__mro__ if "forward" in vars(base) or "_fuses" in vars(base))
        if "_fuses" not in nearest:
            cls._fuses = ()


class Add:
    """A step that adds a sparse tensor, or what a shortcut makes of it. That runs last, when the maps are planned."""

    def __init__(self, x: Any, shortcut: Callable[[Any], Any] | None = None) -> None:
        self._x, self._shortcut = x, shortcut

    @property
    def other(self) -> Any:
        if self._shortcut is not None:
            self._x, self._shortcut = self._shortcut(self._x), None
        return self._x


class OnFeatures(NamedTuple):
    """A step that calls a layer on the features, whatever its class."""

    layer: nn.Module


class Epilogue(NamedTuple):
    """The steps that a kernel can take on its way out, in their order."""

    norm: nn.Module | None = None
    residual: torch.Tensor | None = None
    relu: bool = False

    def apply(self, y: torch.Tensor, batch: torch.Tensor | None) -> torch.Tensor:
        if self.norm is None:
            return add_and_rectify(y, self.residual, self.relu)
        return normalize(y, self.norm, batch, self.residual, self.relu)

    def convolve(
        self, x: torch.Tensor, weight: torch.Tensor, taps: Taps, bias: Any, batch: Any, groups: int = 1
    ) -> torch.Tensor:
        """`conv` in the type of `x`, and then these steps.

        Without gradients that is one kernel, if the norm's statistics are fixed. On a GPU, training takes one operator.
        """
        norm, residual, relu = self
        inference = not torch.is_grad_enabled() or is_exporting()
        if not inference and FRAMEWORK.launches_eagerly(x) and not in_forward_mode():
            if norm is not None and (trained := moving_statistics(norm, x, weight.shape[2])):
                return conv_norm_act(x, weight, taps, groups, bias, trained, batch, residual, relu)
            return self.apply(conv_norm_act(x, weight, taps, groups, bias), batch)
        weight = weight if weight.dtype is x.dtype else weight.to(x.dtype)
        fixed = fixed_statistics(norm, x, weight.shape[2]) if inference and norm is not None else None
        if inference and (norm is None or fixed is not None):
            return conv(x, weight, taps, groups=groups, bias=bias, norm=fixed, residual=residual, relu=relu)
        return self.apply(conv(x, weight, taps, groups=groups, bias=bias), batch)


NO_EPILOGUE = Epilogue()


class Chain:
    """The layers that are still to run.

    Args:
        tensor: The type of sparse tensor that passes between them.
        takes_features: Whether a layer is to be given only the features of one.
    """

    def __init__(self, tensor: Any, takes_features: Callable[[nn.Module], bool]) -> None:
        self._tensor, self._takes_features, self._fusing = tensor, takes_features, not any_global_hook()
        self._waiting: list[Any] = [_END]  # the next is last

    def run(self, layers: Reversible[Any], x: Any, *args: Any) -> Any:
        """Run layers to the end. The first that is no container also gets `args`."""
        waiting = self._waiting
        waiting += reversed(layers)
        while (layer := waiting.pop()) is not _END:
            if self._fusing and isinstance(layer, Fusible) and isinstance(x, layer._fuses) and unobserved(layer):  # type: ignore[arg-type]
                if layer._layers is not None:
                    waiting += reversed(layer._layers(x))
                    continue
                x = layer._fuse(x, self, *args)  # type: ignore[attr-defined]
            else:
                x = self._call(layer, x, *args)
            args = ()
        return x

    def epilogue(self, sites: Any, channels: int, dtype: torch.dtype) -> Epilogue:
        """Take from the chain what can follow in the kernel that writes such features."""
        waiting, norm, residual, relu = self._waiting, None, None, False
        if self._fusing and _KINDS.get(type(waiting[-1])) is nn.BatchNorm1d and unobserved(waiting[-1]):
            norm = waiting.pop()
        if type(waiting[-1]) is Add:
            other = waiting[-1].other
            if other.sites is sites and other.features.shape[1] == channels:
                residual = waiting.pop().other.features
                residual = residual if residual.dtype is dtype else residual.to(dtype)  # they differ under autocast
        if self._fusing and _KINDS.get(type(waiting[-1])) is nn.ReLU and unobserved(waiting[-1]):
            relu = waiting.pop() is not None
        return NO_EPILOGUE if norm is None and residual is None and not relu else Epilogue(norm, residual, relu)

    def _call(self, layer: Any, x: Any, *args: Any) -> Any:
        """Run a step that begins with no convolution."""
        if not isinstance(x, self._tensor):
            return x + layer.other if type(layer) is Add else layer(x, *args)
        features = x.features
        if features.ndim == 2 and not args:
            self._waiting.append(layer)
            epilogue = self.epilogue(getattr(x, "sites", None), features.shape[1], features.dtype)
            if epilogue is not NO_EPILOGUE:
                return x._with(epilogue.apply(features, x._row_batch))
            self._waiting.pop()
        if type(layer) is Add:
            return x + layer.other.to(features.dtype)
        if type(layer) is OnFeatures or (not args and self._takes_features(layer)):
            return x._with(on_real_rows(layer.layer if type(layer) is OnFeatures else layer, features, x._row_batch))
        return layer(x, *args)


def fuses_as(layer: nn.Module, kind: type) -> bool:
    """Whether a kernel may stand in for this layer, as for one of this kind."""
    return _KINDS.get(type(layer)) is kind and unobserved(layer) and not any_global_hook()
