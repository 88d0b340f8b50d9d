"""A call's arguments, sorted into sparse tensors, plain tensors and constants."""

import operator
from numbers import Number
from typing import Any

import torch

from voxloom.frameworks import framework_of
from voxloom.nn._capture.watcher import Refusal
from voxloom.runtime.torch_internals import multiplies_in_tf32, tree_flatten
from voxloom.sparse.parts import Parts, is_sparse

CONSTANTS = Number, str, bytes, type(None), torch.dtype, torch.device


class Arguments:
    """The arguments of one call.

    Attributes:
        leaves: What they hold, at any depth of lists, tuples and dicts.
        parts: Each sparse tensor among the leaves, by its place.
        owners: For each of those, the place of the first that has the same sites.
        tensors: The features of those, and then the plain tensors.
        kind: Equal for calls that one graph can serve, if it has the rows.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.leaves, self.structure = tree_flatten((args, kwargs), is_sparse)
        self.parts: dict[int, Parts] = {at: leaf._apart() for at, leaf in enumerate(self.leaves) if is_sparse(leaf)}
        first: dict[int, int] = {}
        self.owners = {
            at: first.setdefault(id(parts if parts.sites is None else parts.sites), at)
            for at, parts in self.parts.items()
        }
        self.tensors = [*(parts.features for parts in self.parts.values()), *filter(torch.is_tensor, self.leaves)]
        settings = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"), multiplies_in_tf32()
        self.kind = self.structure, settings, *map(self._kind_of, range(len(self.leaves)))

    def launch_eagerly(self) -> bool:
        """Whether the call would launch CUDA kernels, with no compiler or caller's graph recording them."""
        if not self.tensors:
            return False
        first, framework = self.tensors[0], framework_of(self.tensors[0])
        return framework.launches_eagerly(first) and not framework.capturing(first)

    def repeat_sites(self) -> bool:
        """After the call, whether a tensor has a site twice, as a drop-in's may. No graph can serve that."""
        return any(self.leaves[at]._apart().sites is None for at in self.parts)

    def check_replayable(self) -> None:
        """After the call, require that a graph can take such arguments."""
        if not self.parts:
            raise Refusal("none of its arguments is a sparse tensor")
        for leaf in self.leaves:
            if not (is_sparse(leaf) or torch.is_tensor(leaf) or isinstance(leaf, CONSTANTS)):
                raise Refusal(f"an argument holds a {type(leaf).__name__}, which is neither a tensor nor a constant")
        if len({tensor.device for tensor in self.tensors}) > 1:
            raise Refusal("its arguments lie on several devices")
        leaves = tree_flatten((self.args, self.kwargs), is_sparse)[0]
        if len(leaves) != len(self.leaves) or not all(map(operator.is_, leaves, self.leaves)):
            raise Refusal("a call changes the lists or dicts that it is given")

    def _kind_of(self, at: int) -> Any:
        leaf = self.leaves[at]
        if at in self.parts:
            features, coords, _, shape, batch_size, _, context = self.parts[at]
            form = features.shape[1:], features.dtype, features.device, coords.shape[1:], coords.dtype, coords.device
            return type(leaf), self.owners[at], form, features.shape[0] == coords.shape[0], shape, batch_size, context
        if torch.is_tensor(leaf):
            return leaf.shape, leaf.dtype, leaf.device
        return type(leaf), leaf if isinstance(leaf, CONSTANTS) else None
