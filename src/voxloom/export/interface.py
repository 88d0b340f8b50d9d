"""A module's arguments and results as the plain tensors that a file takes and gives."""

import dataclasses
import inspect
import itertools
from collections.abc import Iterable, Iterator
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from voxloom.runtime.torch_internals import tree_flatten, tree_unflatten
from voxloom.sparse import Sites
from voxloom.sparse.parts import Parts, is_sparse

_PARTS = "features", "coords", "batch"
_CONSTANTS = Number, str, bytes, type(None), torch.dtype, torch.device


class Interface:
    """What an example says of a module's calls. Whatever in it is not a tensor is fixed.

    Attributes:
        inputs: The example's tensors, by name.
        sparse: The names of those that are the parts of sparse tensors.
        output_names: Those of the latest call's results.
    """

    def __init__(self, caller: str, module: nn.Module, example: Any) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"{caller}: module is of type {type(module).__name__}. Pass a torch.nn.Module.")
        arguments = example if type(example) is tuple else (example,)
        self._caller, (self._leaves, self._structure) = caller, tree_flatten(arguments, is_sparse)
        self._parts = {at: leaf._apart() for at, leaf in enumerate(self._leaves) if is_sparse(leaf)}
        self.inputs: dict[str, Tensor] = {}
        self.sparse: list[str] = []
        self.output_names: list[str] = []
        for at, (name, leaf) in enumerate(zip(_leaf_names(module, arguments), self._leaves)):
            if at in self._parts and torch.is_tensor(self._parts[at].features):
                for part, tensor in zip(_PARTS, _tensors(self._parts[at])):
                    self.sparse.append(_add(self.inputs, part, tensor))
            elif torch.is_tensor(leaf):
                _add(self.inputs, name, leaf)
            elif not isinstance(leaf, _CONSTANTS):
                shown = type(self._parts[at].features if at in self._parts else leaf).__name__
                raise TypeError(f"{caller}: example holds a {shown}. Pass PyTorch tensors, or sparse tensors of them.")
        if not self.inputs:
            raise ValueError(f"{caller}: example holds no tensor. Pass the module's argument, or a tuple of them.")

    def around(self, module: nn.Module) -> nn.Module:
        """A module that takes the inputs in order, and returns a tuple of tensors."""

        def forward(wrapper: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
            results: dict[str, Tensor] = {}
            for name, tensor in self._results(wrapper.network(*self._arguments(iter(tensors)))):
                _add(results, name, tensor, taken=self.inputs)
            self.output_names = list(results)
            return tuple(results.values())

        parameters = [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *self.inputs)
        ]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper = type("Exported", (nn.Module,), {"forward": forward})()
        wrapper.network, wrapper.training = module, False
        return wrapper

    def _arguments(self, tensors: Iterator[Tensor]) -> tuple[Any, ...]:
        leaves = list(self._leaves)
        for at, leaf in enumerate(leaves):
            if at in self._parts:
                (features, coords, batch), parts = itertools.islice(tensors, 3), self._parts[at]
                clouds = parts.batch_size if parts.sites is None or parts.sites._states_clouds else None
                sites = Sites(coords, batch=batch, shape=parts.shape, batch_size=clouds)
                if clouds != parts.batch_size:  # without a batch, even no rows are one cloud
                    sites._last_cloud = sites._last_cloud.clamp(min=0)
                leaves[at] = type(leaf)._together(features, sites, parts.context)
            elif torch.is_tensor(leaf):
                leaves[at] = next(tensors)
        return tree_unflatten(leaves, self._structure)

    def _results(self, value: Any) -> Iterator[tuple[str, Tensor]]:
        for leaf in tree_flatten(value, is_sparse)[0]:
            if is_sparse(leaf):
                yield from zip([f"out_{part}" for part in _PARTS], _tensors(leaf._apart()))
            elif torch.is_tensor(leaf):
                yield "output", leaf
            elif dataclasses.is_dataclass(leaf):
                yield from self._results([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
            elif not isinstance(leaf, _CONSTANTS):
                raise TypeError(f"{self._caller}: the module returns a {type(leaf).__name__}. Return its tensors.")


def _tensors(parts: Parts) -> tuple[Tensor, ...]:
    return parts.features, *(part if part.dtype is torch.int32 else part.int() for part in parts[1:3])


def _add(named: dict[str, Tensor], stem: str, tensor: Tensor, taken: Iterable[str] = ()) -> str:
    """Enter a tensor under a name, with a number after it if that is in use."""
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(1)))
    name = next(name for name in names if name not in named and name not in taken)
    named[name] = tensor
    return name


def _leaf_names(module: nn.Module, arguments: tuple[Any, ...]) -> Iterator[str]:
    """For each leaf of the arguments, the parameter of `forward` that it goes to."""
    parameters = inspect.signature(module.forward).parameters
    for name, argument in zip(itertools.chain(parameters, itertools.repeat("input")), arguments):
        yield from [name] * len(tree_flatten(argument, is_sparse)[0])
