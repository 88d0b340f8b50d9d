"""Telling someone at a terminal why a first call takes seconds."""

import multiprocessing
import sys
from contextlib import suppress
from functools import cache


@cache
def announce_compiling() -> None:
    """Say once that kernels are being compiled. Logs, pipes and worker processes get no word."""
    with suppress(AttributeError, OSError, ValueError):  # there is no stderr, or it is closed
        if sys.stderr.isatty() and multiprocessing.parent_process() is None:
            print("voxloom: compiling kernels on first use. They are cached for later runs.", file=sys.stderr)
