"""Telling whether a module is still the one that a graph was recorded from."""

import operator
from itertools import chain

import torch
from torch import nn

from voxloom.nn._capture.watcher import Refusal
from voxloom.nn._normalization import uses_batch_statistics
from voxloom.runtime.torch_internals import any_global_hook, unobserved, version


class Snapshot:
    """A module's attributes and their items, and where its tensors lie. Graphs read those anew, so edits are free.

    Args:
        module: The network.
        inputs: Further tensors that a call must leave as they are.
    """

    def __init__(self, module: nn.Module, *inputs: torch.Tensor) -> None:
        self._layers = dict(module.named_modules())
        attributes = [vars(layer).values() for layer in self._layers.values()]
        held = [value for value in chain(*attributes) if isinstance(value, dict | list | tuple)]  # parameters too
        self._views = [*attributes, *(dict.values(value) if isinstance(value, dict) else value for value in held)]
        self._values = [*chain(*self._views)]
        self._tensors = [value for value in (*self._values, *inputs) if isinstance(value, torch.Tensor)]
        self._memory = [tensor.detach() for tensor in self._tensors]  # so that an outdated graph reads nothing freed
        self._addresses = [*map(torch.Tensor.data_ptr, self._tensors)]
        self._versions, self._hooked = self._count_edits(), any_global_hook()

    def outdated(self) -> bool:
        values = [*chain(*self._views)]
        if (
            any_global_hook() != self._hooked
            or len(values) != len(self._values)
            or not all(map(operator.is_, values, self._values))
        ):
            return True
        return [*map(torch.Tensor.data_ptr, self._tensors)] != self._addresses

    def check_pure(self) -> None:
        """After a call, require that all it did was to launch kernels, none of which took statistics over rows."""
        if self._hooked:
            raise Refusal("there are hooks on all modules, which a graph would not run")
        for name, layer in self._layers.items():
            name = f"its layer {name}" if name else "it"
            if not unobserved(layer):
                raise Refusal(f"{name} has hooks, which a graph would not run")
            if uses_batch_statistics(layer):
                raise Refusal(f"{name} normalises by the statistics of each batch")
        if self.outdated() or self._count_edits() != self._versions:
            raise Refusal("a call changes its attributes, buffers or inputs")

    def _count_edits(self) -> list[int]:
        return [version(tensor) for tensor in self._tensors if not tensor.is_inference()]
