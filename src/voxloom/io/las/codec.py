"""What reading and writing LAS share: the choice of LAZ codec, and laspy's many exceptions."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import laspy

from voxloom.runtime.threads import get_num_threads

BLOCK = 500_000  # points per call: ten chunks of the usual size, so that threads have work and Ctrl-C gets through
STAND_IN = "voxloom_"  # begins the name of an extra field with values that its standard namesake cannot hold
_FIRST_PROCESS = os.getpid()


def backend() -> Any:
    """The parallel codec's threads do not survive a fork, and a child would wait on them for ever."""
    parallel = get_num_threads() > 1 and os.getpid() == _FIRST_PROCESS
    return laspy.LazBackend.LazrsParallel if parallel else laspy.LazBackend.Lazrs


@contextmanager
def refusing(reason: str) -> Iterator[None]:
    """Turn whatever laspy or lazrs raise over bad data, Rust's panics included, into ValueError."""
    try:
        yield
    except (OSError, MemoryError, ImportError, Warning, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise ValueError(f"{reason} ({type(error).__name__}: {str(error)[:200]}).") from error
