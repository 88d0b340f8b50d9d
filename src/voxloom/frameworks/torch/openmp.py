"""Running CPU kernels on PyTorch's OpenMP threads.

After each of PyTorch's operators those threads spin for milliseconds, waiting for the next, on the very cores that our
own pool would need. Given our work instead, they start on it at once, and are still awake for PyTorch afterwards.
"""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from voxloom.runtime.torch_internals import EXTENSION_FILE

_FORKED_WITHOUT_EXEC = 0x40  # among a Linux process's flags
_Task = ctypes.CFUNCTYPE(None, ctypes.py_object)
_call = _Task(lambda task: task())


def lend(task: Callable[[], None], count: int) -> bool:
    """Run a task on each of PyTorch's threads, if it has so many: a team of another size would have to be rebuilt."""
    start_team = _team_starter(os.getpid())
    if start_team is None or count != torch.get_num_threads():
        return False
    start_team(_call, task, count, 0)
    return True


@cache
def _team_starter(process: int) -> Any:
    """OpenMP's function that runs a team; or None, as in a forked process, where it would wait for its parent's."""
    try:
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
        start_team = ctypes.CDLL(EXTENSION_FILE).GOMP_parallel
    except (OSError, AttributeError):
        return None
    start_team.argtypes, start_team.restype = (_Task, ctypes.py_object, ctypes.c_uint, ctypes.c_uint), None
    return None if flags & _FORKED_WITHOUT_EXEC or not flags else start_team  # a sandbox may hide the flags
