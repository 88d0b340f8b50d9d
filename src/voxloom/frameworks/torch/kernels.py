"""Running an operator's kernel on tensors, with nothing recorded."""

from collections.abc import Sequence
from typing import Any

import torch

from voxloom.frameworks.base import Array
from voxloom.frameworks.lookup import framework_of
from voxloom.frameworks.op import Op
from voxloom.frameworks.torch import openmp
from voxloom.runtime import dispatch, threads
from voxloom.runtime.dispatch import host_buffer
from voxloom.runtime.torch_internals import is_dynamo_compiling

_HALVES = (torch.float16, torch.bfloat16)


def run(op: Op, arrays: Sequence[Array], options: dict[str, Any]) -> tuple[Array, ...]:
    if is_dynamo_compiling():  # after a graph break; it must not take the kernels' NumPy code for its own
        return torch.compiler.disable(run)(op, arrays, options)
    tensors = arrays[: op.arity]
    for place, tensor in enumerate(tensors):
        if not (tensor is None or tensor.is_contiguous() or place in op.strided):
            tensors = *tensors[:place], tensor.contiguous(), *tensors[place + 1 :]
    first = tensors[0]
    if first.is_cuda or (dispatch.interpreting and first.is_cpu):
        return op.forward(*tensors, **options)
    if first.is_cpu:
        buffers = [tensor if tensor is None else host_buffer(tensor) for tensor in tensors]
        offer = threads.lender.set(openmp.lend)
        try:
            results = tuple(map(torch.from_numpy, op.forward(*buffers, **options)))
        finally:
            threads.lender.reset(offer)
    else:
        results = op.forward(*tensors, **options)
    for tensor in tensors:
        if tensor is not None and tensor.dtype in _HALVES:
            return op.narrow(framework_of(first), results, arrays, options)
    return results


def run_apart(op: Op, arrays: Sequence[Array], options: dict[str, Any]) -> tuple[Array, ...]:
    """`run`, for compilers and other frameworks: each result is contiguous, and starts a storage of its own."""
    taken = {array.untyped_storage().data_ptr() for array in arrays if array is not None}
    results = []
    for result in run(op, arrays, options):
        address = result.untyped_storage().data_ptr()
        if address in taken or result.storage_offset() or not result.is_contiguous() or not result.numel():
            result = result.clone(memory_format=torch.contiguous_format)
        taken.add(address)
        results.append(result)
    return tuple(results)
