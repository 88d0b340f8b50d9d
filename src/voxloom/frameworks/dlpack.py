"""The route from JAX, TensorFlow and Paddle to the CUDA kernels, which take PyTorch tensors: DLPack, with no copy."""

from collections.abc import Callable, Sequence
from typing import Any

from voxloom.frameworks.base import Array
from voxloom.frameworks.op import Op
from voxloom.runtime import dispatch
from voxloom.runtime.dispatch import Buffer


def cuda_torch() -> Any:
    """Import PyTorch, which must be able to reach the GPU."""
    cure = 'Install a CUDA build of PyTorch (pip install "voxloom[torch]"), or keep the arrays on the CPU.'
    try:
        import torch
    except ImportError as error:
        raise ImportError(f"voxloom's GPU kernels need PyTorch, whichever framework calls them. {cure}") from error
    if not dispatch.interpreting and not torch.cuda.is_available():
        raise RuntimeError(f"voxloom's GPU kernels need PyTorch, and version {torch.__version__} finds no GPU. {cure}")
    return torch


def as_tensor(source: Any) -> Buffer:
    """View an array, or its DLPack capsule, as a tensor.

    An array makes PyTorch's current stream wait for its values. A capsule's values must be ready.
    """
    return cuda_torch().from_dlpack(source)


def synchronize(tensor: Buffer) -> Buffer:
    """Wait for PyTorch's stream. Any other stream may then read the tensor, and reuse the memory that was viewed."""
    if tensor.is_cuda:
        cuda_torch().cuda.current_stream(tensor.device).synchronize()
    return tensor


def run_on_gpu(
    op: Op, arrays: Sequence[Array], options: dict[str, Any], to_torch: Callable[[Array], Buffer] = as_tensor
) -> tuple[Buffer, ...]:
    """Run an operator's CUDA kernel on another framework's arrays. Returns tensors whose values are ready."""
    cuda_torch()
    from voxloom.frameworks.torch.kernels import run_apart

    tensors = [array if array is None else to_torch(array) for array in arrays[: op.arity]]
    results = run_apart(op, tensors, options)
    synchronize(tensors[0])
    return results
