"""Telling whether kernels run as they are called, so that part of a plan may be left for a later call."""

from voxloom.frameworks import Array, framework_of
from voxloom.runtime.buffers import namespace
from voxloom.runtime.dispatch import Buffer


def launches_eagerly(array: Array) -> bool:
    """Whether this is a PyTorch tensor whose CUDA kernels are launched by plain calls, which nothing traces."""
    framework = framework_of(array)
    if framework.name != "PyTorch" or not framework.uses_triton(array) or framework.tracks():
        return False
    torch = namespace(array)
    return not (torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack())


def capturing(buffer: Buffer) -> bool:
    """Whether a CUDA graph is being recorded, during which kernels do not run and no value can be read."""
    return getattr(buffer, "is_cuda", False) and namespace(buffer).cuda.is_current_stream_capturing()
