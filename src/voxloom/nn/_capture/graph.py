"""One recording of a network on padded rows: its buffers, and how a call's arguments and result pass through them."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from voxloom.frameworks.torch import graphs
from voxloom.nn._capture import levels
from voxloom.nn._capture.arguments import CONSTANTS, Arguments
from voxloom.nn._capture.levels import Capacities, Level, Planner
from voxloom.nn._capture.watcher import Refusal, Watcher
from voxloom.runtime.torch_internals import tree_flatten, tree_unflatten
from voxloom.sparse.parts import is_sparse


class _Output(NamedTuple):
    """A leaf of the result: a constant or a tensor; its level, if it has a row per site; and any sparse type."""

    value: Any
    level: int | None = None
    sparse: Any = None
    context: Any = None

    def copy(self, count: int | None) -> Any:
        if not torch.is_tensor(self.value):
            return self.value
        return (self.value if count is None else self.value[:count]).clone()


class _Run(NamedTuple):
    levels: list[Level]
    status: torch.Tensor  # a row for each of those
    outputs: list[_Output]
    structure: Any


class Graph:
    """A module's call, recorded for arguments of one kind.

    It is first run under a `Watcher`, which raises `Refusal` unless padding is harmless, and that run sizes the levels.

    Args:
        module: The network.
        arguments: An example, on which the module has run.
        result: What it returned.
        least: The capacities of a graph that this one replaces.
    """

    def __init__(self, module: nn.Module, arguments: Arguments, result: Any, least: Sequence[int] = ()) -> None:
        tensors = filter(torch.is_tensor, [*arguments.tensors, *tree_flatten(result)[0], *module.state_dict().values()])
        taken = {size for tensor in tensors for size in tensor.shape}
        self.capacities, self._device = Capacities(least, taken), arguments.tensors[0].device
        self._stream: torch.cuda.Stream | None = None
        owners = sorted({*arguments.owners.values()})
        self._rows = {at: self.capacities.add(len(arguments.parts[at].batch)) for at in owners}
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.device_of(arguments.tensors[0]):
            self._inputs = {at: self._allocate(at, arguments) for at in range(len(arguments.leaves))}
            self._load(arguments)
            try:
                self._run(module, arguments, Watcher(self.capacities))
                self._replay = graphs.record(partial(self._run, module, arguments, None))
            except (ValueError, TypeError, RuntimeError, IndexError, AssertionError) as error:
                raise Refusal(f"on padded rows it raised {type(error).__name__}: {error}") from error

    def suits(self, arguments: Arguments, slack: float = 1) -> bool:
        """Whether the arguments fit in `slack` times the rows, and fill enough of them to make a replay worth it."""
        sizes = [(arguments.parts[at].batch.shape[0], rows) for at, rows in self._rows.items()]
        return all(size / slack <= rows <= 2 * max(size, levels.LEAST_CAPACITY) for size, rows in sizes)

    def start(self, arguments: Arguments) -> None:
        if self._device.type == "cuda":
            last, self._stream = self._stream, torch.cuda.current_stream(self._device)
            if last is not None and last != self._stream:
                self._stream.wait_stream(last)
        self._load(arguments)
        self._replayed = self._replay()

    def finish(self, arguments: Arguments) -> tuple[Any] | None:
        """Wait for the replay, and return a copy of its result; or None if a level overflowed, or sites are bad."""
        run, given = self._replayed, [arguments.parts[at].batch.shape[0] for at in self._rows]
        known: dict[int | None, int | None] = {None: None, **dict(enumerate(given))}
        early = [out.copy(known[out.level]) if out.level in known else None for out in run.outputs]  # before the wait
        counts = [
            level.true_rows(row, arguments.parts[level.place]) for level, row in zip(run.levels, run.status.tolist())
        ]
        if None in counts:
            return None
        leaves, copied_sites = [], {}
        for output, leaf in zip(run.outputs, early):
            if output.level is not None:
                level, count = run.levels[output.level], counts[output.level] or 0
                source, parts = arguments.leaves[level.place], arguments.parts[level.place]
                leaf = output.copy(count) if level.generated else leaf
                if not level.generated and (output.sparse, output.context) == (type(source), parts.context):
                    leaf = source._with(leaf)
                elif output.sparse is not None:
                    if output.level not in copied_sites:
                        copied_sites[output.level] = level.copy(count, parts)
                    leaf = output.sparse._together(leaf, copied_sites[output.level], output.context)
            leaves.append(leaf)
        return (tree_unflatten(leaves, run.structure),)

    def _allocate(self, at: int, arguments: Arguments) -> list[torch.Tensor]:
        """A leaf's buffers: none for a constant, and coords and batch too for the first tensor on a set of sites."""
        if at in arguments.parts:
            arrays: Any = arguments.parts[at][: 3 if at in self._rows else 1]
            return [array.new_zeros(self._rows[arguments.owners[at]], *array.shape[1:]) for array in arrays]
        return [torch.empty_like(arguments.leaves[at])] if torch.is_tensor(arguments.leaves[at]) else []

    def _load(self, arguments: Arguments) -> None:
        for at, buffers in self._inputs.items():
            if at in arguments.parts:
                rows = arguments.parts[at].batch.shape[0]
                for buffer, array in zip(buffers, arguments.parts[at][:3]):
                    buffer[:rows] = array
                if at in self._rows:
                    buffers[2][rows:].fill_(-1)
            elif buffers:
                buffers[0].copy_(arguments.leaves[at])

    def _run(self, module: nn.Module, arguments: Arguments, watcher: Watcher | None) -> _Run:
        """Call the module on the buffers."""
        planner, leaves = Planner(self.capacities, watcher), list(arguments.leaves)
        sites = {at: planner.enter(at, *self._inputs[at][1:], arguments.parts[at]) for at in self._rows}  # type: ignore[call-arg,arg-type]
        for at, buffers in self._inputs.items():
            if at in arguments.parts:
                leaves[at] = leaves[at]._together(buffers[0], sites[arguments.owners[at]], arguments.parts[at].context)
            elif buffers:
                leaves[at] = buffers[0]
        args, kwargs = tree_unflatten(leaves, arguments.structure)
        with watcher or nullcontext():
            result = module(*args, **kwargs)
        results, structure = tree_flatten(result, is_sparse)
        outputs = [self._describe(leaf, planner.levels) for leaf in results]
        return _Run(planner.levels, torch.stack(planner.statuses), outputs, structure)

    def _describe(self, leaf: Any, known: list[Level]) -> _Output:
        if is_sparse(leaf):
            parts = leaf._apart()
            number = self._describe(parts.features, known).level
            if number is None or parts.sites is None or parts.coords is not known[number].coords:
                raise Refusal("it returns a sparse tensor whose indices it has set by itself")
            return _Output(parts.features, number, type(leaf), parts.context)
        if torch.is_tensor(leaf):
            if any(size in self.capacities for size in leaf.shape[1:]):
                raise Refusal("it returns a tensor that has its sites along another axis than the first")
            padded = leaf.ndim and len(leaf) in self.capacities
            return _Output(leaf, self.capacities.index(len(leaf)) if padded else None)
        if not isinstance(leaf, CONSTANTS):
            raise Refusal(f"it returns a {type(leaf).__name__}, which is neither a tensor nor a constant")
        return _Output(leaf)
