"""The thread pool that runs serial CPU kernels over blocks of work.

Numba's own parallel layers are unsafe here: OpenMP hangs forked DataLoader workers, and the
workqueue aborts under Python threads.
"""

import operator
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from threading import Lock
from typing import Any

from voxloom.runtime.cores import usable_cores

MAX_THREADS = 1024
_BLOCKS_PER_THREAD = 8

lender: ContextVar[Callable[[Callable[[], None], int], bool] | None] = ContextVar("lender", default=None)
"""A framework's offer of its own threads: `lend(task, count)` runs a task on so many, or else returns False."""


def _default_threads() -> int:
    for variable in ("VOXLOOM_NUM_THREADS", "OMP_NUM_THREADS"):
        text = os.environ.get(variable, "")
        if text.isdecimal() and int(text) > 0:
            return min(int(text), MAX_THREADS)
    return min(usable_cores(), MAX_THREADS)


def _new_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(max(_threads - 1, 1), "voxloom")  # starts its threads on demand


_threads = _default_threads()
_pool: ThreadPoolExecutor
_new_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_pool)


def get_num_threads() -> int:
    """Return how many threads a CPU operator may use."""
    return _threads


def set_num_threads(count: int) -> None:
    """Set how many threads a CPU operator may use. Results never depend on it.

    The default is `VOXLOOM_NUM_THREADS`, else `OMP_NUM_THREADS`, else the cores that the process may use,
    within any container's CPU quota.
    """
    global _threads
    count = operator.index(count)
    if not 1 <= count <= MAX_THREADS:
        raise ValueError(f"set_num_threads: count is {count}. Pass a number from 1 to {MAX_THREADS}.")
    if count != _threads:
        _threads = count
        _new_pool()


def _submit(task: Callable[[Any], None], items: list[Any]) -> None:
    """Have the pool run a task on each item, as far as it can."""
    pool = _pool
    try:
        for item in items:
            pool.submit(task, item)
    except RuntimeError:  # no thread can start, or the main thread has ended
        pass
    except BaseException:  # after Ctrl-C, Python may not know to stop a thread that was starting, and would never exit
        _new_pool()
        pool.shutdown(wait=False)
        raise


def parallel(kernel: Callable[..., Any], count: int, *args: Any, grain: int = 1) -> None:
    """Call `kernel(start, stop, *args)` over ranges that cover `range(count)` once.

    The cuts depend on the thread count, so what is computed for an item must not depend on them.
    To reduce, make each item a fixed block with a partial result of its own.
    No range is shorter than `grain`, which should stand for some 50 µs of work.
    """
    if count < 2 * grain or count < 2 or _threads == 1:
        kernel(0, count, *args)
        return
    grain = max(grain, 1)
    blocks = min(count // grain, _threads * _BLOCKS_PER_THREAD)
    if blocks > _threads:
        blocks -= blocks % _threads
    tickets = iter(range(blocks))
    errors: list[BaseException] = []

    def cut(block: int) -> int:
        """Ranges shrink towards the grain, so that the threads finish together. With one each, they are equal."""
        if blocks <= _threads:
            return count * block // blocks
        return block * grain + (count - blocks * grain) * block * (2 * blocks - block) // blocks**2

    def drain() -> None:
        for block in tickets:
            kernel(cut(block), cut(block + 1), *args)

    def drain_or_stop() -> None:
        try:
            drain()
        except BaseException as error:
            errors.append(error)
            deque(tickets, 0)

    def assist(busy: Lock) -> None:
        with busy:
            drain_or_stop()

    # A task that the pool refuses for want of a thread stays in its queue, and may yet run. So it is the locks that
    # tell when the helpers have finished, and not the futures.
    lend = lender.get()
    helpers = [] if lend and lend(drain_or_stop, _threads) else [Lock() for _ in range(min(_threads, blocks) - 1)]
    try:
        _submit(assist, helpers)
        drain()
    finally:
        deque(tickets, 0)  # after an error or Ctrl-C, leave the helpers nothing to start
        for busy in helpers:
            with busy:
                pass
        args = ()  # a helper that never started waits in the pool's queue, and would keep the arrays alive
    if errors:
        raise errors[0]
