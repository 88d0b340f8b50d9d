"""Recording CUDA graphs, and telling a caller's from our own."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch

Result = TypeVar("Result")

_this_thread = threading.local()


def caller_is_capturing() -> bool:
    """Whether a graph is being recorded, other than by `record`, whose plans all belong to that graph."""
    return torch.cuda.is_current_stream_capturing() and not getattr(_this_thread, "recording", False)


def record(run: Callable[[], Result]) -> Callable[[], Result]:
    """Record the kernels that a function launches. The result replays them, and returns the same tensors each time."""
    graph, kind = torch.cuda.CUDAGraph(), torch.get_autocast_dtype("cuda")
    autocast = torch.autocast("cuda", kind, torch.is_autocast_enabled("cuda"), cache_enabled=False)  # or weights freeze
    _this_thread.recording = True
    try:
        with (
            torch.cuda.graph(graph, stream=_streams(torch.cuda.current_device())[0], capture_error_mode="thread_local"),
            autocast,
        ):
            result = run()
    finally:
        _this_thread.recording = False

    def replay() -> Result:
        graph.replay()
        return result

    return replay


@contextmanager
def branch(after: torch.cuda.Event) -> Iterator[None]:
    """While recording: the kernels launched in this block need wait only for an event, and for earlier such blocks.

    What the block allocates for later use must be kept until the recording ends.
    """
    main, side = torch.cuda.current_stream(), _streams(torch.cuda.current_device())[1]
    side.wait_event(after)
    with torch.cuda.stream(side):
        yield
    main.wait_stream(side)


@cache
def _streams(device: int) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """The same for all recordings, as cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device), torch.cuda.Stream(device, priority=-1)
