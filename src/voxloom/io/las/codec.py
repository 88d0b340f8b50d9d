"""What reading and writing LAS share: the choice of LAZ codec, and laspy's many exceptions."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import laspy

from voxloom.runtime.threads import get_num_threads

STAND_IN = "voxloom_"  # begins the name of an extra field with values that its standard namesake cannot hold
DEEP_COLORS = ("voxloom", 1)  # a record that says: the colours are out of 65535, however dark they are
_FIRST_PROCESS = os.getpid()


def parallel() -> bool:
    """The parallel codec's threads do not survive a fork, and a child would wait on them for ever."""
    return get_num_threads() > 1 and os.getpid() == _FIRST_PROCESS


def bit_fields(point_format: Any) -> dict[str, tuple[str, int, int]]:
    """Return for each field of a few bits the byte that holds it, its mask and its shift."""
    packed = laspy.point.dims.COMPOSED_FIELDS[point_format.id].items()
    return {name: (byte, mask, (mask & -mask).bit_length() - 1) for byte, parts in packed for name, mask in parts}


@contextmanager
def refusing(reason: str) -> Iterator[None]:
    """Turn whatever laspy or lazrs raise over bad data, Rust's panics included, into ValueError."""
    try:
        yield
    except (OSError, MemoryError, ImportError, Warning, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise ValueError(f"{reason} ({type(error).__name__}: {str(error)[:200]}).") from error
