"""Telling whether kernels run as they are called, so that part of a plan may be left for a later call."""

import sys

from voxloom.frameworks.base import Array
from voxloom.runtime import dispatch
from voxloom.runtime.dispatch import Buffer


def launches_eagerly(array: Array) -> bool:
    """Whether this is a PyTorch tensor whose CUDA kernels are launched by plain calls, which nothing traces."""
    torch = sys.modules.get("torch")
    if torch is None or type(array) is not torch.Tensor or not (array.is_cuda or dispatch.interpreting):
        return False
    if torch.compiler.is_dynamo_compiling():
        return False
    return not (torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack())


def capturing(buffer: Buffer) -> bool:
    """Whether a CUDA graph is being recorded, during which kernels do not run and no value can be read."""
    return getattr(buffer, "is_cuda", False) and sys.modules["torch"].cuda.is_current_stream_capturing()


def check_not_capturing(array: Array) -> None:
    """Refuse to make a plan that will be cached, as it would hold garbage until the graph was replayed."""
    if launches_eagerly(array) and capturing(array):
        raise RuntimeError(
            "A kernel map is not planned yet, and cannot be while a CUDA graph is captured. Run the same step once "
            "before the capture, with its backward pass if it has one."
        )
