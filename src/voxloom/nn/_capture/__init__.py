"""Replaying a whole network, planning included, as one CUDA graph that serves any cloud."""

import threading
import warnings
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from voxloom.nn._capture.arguments import Arguments
from voxloom.nn._capture.snapshot import Snapshot
from voxloom.nn._capture.watcher import Refusal
from voxloom.runtime.dispatch import backend_for

_SUPERSEDED = 1.5  # a graph goes when one is recorded for up to so many times its rows
_MOST_KINDS = 8  # of arguments; a caller with more probably has a new one in every call


def capture(module: nn.Module) -> "Captured":
    """Return a module that gives the results of `module`, and on a GPU replays its kernels as one CUDA graph.

    The graph plans its kernel maps too, so each call may bring a new cloud. It is used for inference: in eval mode,
    without gradients, on arguments that hold sparse tensors of `voxloom` or of a drop-in. Any other call, and any
    call on the CPU, goes to `module` as it is.

    Inside the graph, rows are padded to a fixed number. A module whose result could depend on that, as when it reads a
    row count or averages over rows, is always called instead, with one warning that names the cause.

    >>> import torch, voxloom as vl
    >>> fast = vl.nn.capture(vl.nn.SparseUNet(4, 19, channels=(8, 16)).eval())
    >>> with torch.no_grad():
    ...     fast(vl.SparseTensor(torch.ones(2, 4), torch.tensor([[0, 0, 0], [0, 0, 1]]))).features.shape
    torch.Size([2, 19])
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"capture: module is of type {type(module).__name__}. Pass a torch.nn.Module.")
    return Captured(module)


class Captured(nn.Module):
    """What `capture` returns.

    Attributes:
        module: The module, whose weights may be loaded, edited or replaced at any time.
        refusal: Why it is called and not replayed, or None.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.training = module, module.training
        self._lock = threading.RLock()  # a graph has one set of buffers
        self._forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return Captured, (self.module,)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.module.training or torch.is_grad_enabled():
            return self.module(*args, **kwargs)
        arguments = Arguments(args, kwargs)
        if not arguments.launch_eagerly():
            return self.module(*args, **kwargs)
        with self._lock:
            graphs = self._graphs.get(arguments.kind, [])
            graph = next((graph for graph in graphs if graph.suits(arguments)), None)
            if graph is not None:
                graph.start(arguments)
            if self._snapshot is not None and self._snapshot.outdated():  # looked at while the GPU works
                self._forget()
            elif graph is not None and (found := graph.finish(arguments)):
                return found[0]
            del graph, graphs
            if self.refusal is None:
                return self._call_and_record(arguments)
        return self.module(*args, **kwargs)

    def _forget(self) -> None:
        self.refusal: str | None = None
        self._snapshot: Snapshot | None = None
        self._graphs: dict[Hashable, list[Any]] = {}

    def _call_and_record(self, arguments: Arguments) -> Any:
        """The module's own result, which also raises for bad input. Later calls like it then have a graph."""
        from voxloom.nn._capture.graph import Graph

        before = Snapshot(self.module, *arguments.tensors)
        result = self.module(*arguments.args, **arguments.kwargs)
        try:
            before.check_pure()
            arguments.check_replayable()
            if backend_for("cuda") is not None:
                raise Refusal("a registered back end supplies the CUDA kernels")
            if arguments.kind not in self._graphs and len(self._graphs) == _MOST_KINDS:
                raise Refusal("its arguments keep changing in more than their sites: in a shape, batch_size or type")
            graphs = self._graphs.setdefault(arguments.kind, [])
            if not arguments.repeat_sites():
                outgrown = [graph.capacities for graph in graphs if graph.suits(arguments, _SUPERSEDED)]
                graphs[:] = [graph for graph in graphs if not graph.suits(arguments, _SUPERSEDED)]  # frees them first
                graphs.append(Graph(self.module, arguments, result, *outgrown[-1:]))
        except Refusal as refusal:
            self.refusal, self._graphs = str(refusal), {}
            message = f"capture: {type(self.module).__name__} is called as it is, because {refusal}."
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        self._snapshot = Snapshot(self.module)
        return result
