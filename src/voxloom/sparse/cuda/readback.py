"""Fetching a few integers from the GPU without waiting for the kernels that are launched afterwards."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from voxloom.runtime.torch_internals import current_stream, new_event

# Page-locked buffers with their events, by device and length. Making either costs more than the copy does.
_spare: defaultdict[tuple[int, int], list[tuple[torch.Tensor, Any]]] = defaultdict(list)


def read_later(values: torch.Tensor) -> Callable[[], list[int]]:
    """Start copying an int32 vector that will not change again. The result waits for the copy, and returns it."""
    device, length = values.get_device(), values.shape[0]
    if device < 0:
        return values.tolist
    spare = _spare[device, length]
    try:
        buffer, event = spare.pop()
    except IndexError:
        with torch.inference_mode(False):
            buffer = torch.empty(length, dtype=torch.int32, device="cpu", pin_memory=True)
        event = new_event(values.device)
    buffer.copy_(values, non_blocking=True)
    event.record(current_stream(device))
    unread = [True]

    def read() -> list[int]:
        try:
            unread.pop()  # atomic, so that the buffer is given back once
        except IndexError:
            return values.tolist()
        event.synchronize()
        result = buffer.tolist()
        spare.append((buffer, event))
        return result

    return read
