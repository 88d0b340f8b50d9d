"""Shares files out over a Dask cluster.

Each worker process gets one file at a time, as a task that can run nowhere else. So a file has all of its worker's
threads and memory, a file that kills its worker takes no other with it, and nothing piles up in the scheduler.
"""

import logging
import os
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from distributed import Client, KilledWorker, get_worker

from voxloom.cli.errors import debugging, explain
from voxloom.cli.output import note
from voxloom.runtime.threads import get_num_threads, set_num_threads

Outcome = dict[str, Any]
Attempt = Callable[[Path, Path], Outcome]

_CONNECT_SECONDS, _POLL_SECONDS = 10, 0.5
_ONE_JOB = threading.Lock()
_KILLED = "its worker died twice while on this file, perhaps for lack of memory. See the workers' logs."


def _on_worker(attempt: Attempt, source: Path, output: Path) -> tuple[Outcome, list[str]]:
    # Another batch may use this worker too, and neither warnings nor the thread count belong to one thread.
    with _ONE_JOB, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        threads = get_num_threads()
        if not os.environ.get("VOXLOOM_NUM_THREADS"):  # Dask sets OMP_NUM_THREADS to 1, whatever a worker is given
            set_num_threads(get_worker().state.nthreads)
        try:
            return attempt(source, output), list(dict.fromkeys(str(warning.message) for warning in caught))
        finally:
            set_num_threads(threads)


@contextmanager
def _connected(scheduler: str) -> Iterator[Client]:
    if not scheduler.strip():
        raise ValueError("--scheduler is empty. Give an address, or leave it out to work on this machine.")
    if not debugging():
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # it logs tracebacks of what it raises
    try:
        client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"--scheduler: no Dask scheduler answers at {scheduler}: {error}") from None
    with client:
        try:
            yield client
        except Exception as error:
            if client.status == "running" and not isinstance(error, CancelledError | OSError):
                raise
            raise ValueError(
                f"--scheduler: the cluster at {scheduler} has gone away. Run this again: finished files are skipped."
            ) from None


def _workers(client: Client, wait: float) -> set[str]:
    """Return the workers' addresses, which are none only if nobody has joined for `wait` seconds."""
    if workers := set(client.nthreads()):
        return workers
    note(f"waiting for a worker to join {client.scheduler.address}")
    deadline, demand = time.monotonic() + wait, client.submit(int, pure=False)  # which an adaptive cluster answers
    while not (workers := set(client.nthreads())) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    demand.release()
    return workers


def run_on_cluster(
    attempt: Attempt, pairs: Sequence[tuple[Path, Path]], scheduler: str, wait: float
) -> Iterator[tuple[int, Outcome]]:
    """Yield each pair's index and outcome as it finishes, and repeat its warnings here.

    A file whose worker dies is tried once more, after all the others.
    """
    waiting, retried, finished = deque(range(len(pairs))), set[int](), threading.Event()
    running: dict[str, tuple[int, Any]] = {}
    with _connected(scheduler) as client:
        while waiting or running:
            workers = set(client.nthreads()) if running else _workers(client, wait)
            if not (workers or running):
                raise ValueError(
                    f"--scheduler: the cluster at {scheduler} has had no worker for {wait:g} seconds. "
                    "Start some and run this again, or allow longer with --wait."
                )
            finished.clear()
            for worker, (at, future) in list(running.items()):
                if worker in workers and not future.done():
                    continue
                if (outcome := _outcome(future)) is None and worker in workers and future.status != "error":
                    continue  # its result is on the way
                del running[worker]
                future.release()
                if outcome is None and at not in retried:
                    retried.add(at)
                    waiting.append(at)
                else:
                    yield at, outcome or {"status": "failed", "error": _KILLED}
            for worker in sorted(workers - running.keys())[: len(waiting)]:
                at = waiting.popleft()
                paths = [path.absolute() for path in pairs[at]]
                future = client.submit(_on_worker, attempt, *paths, workers=[worker], pure=False)
                future.add_done_callback(lambda _: finished.set())
                running[worker] = at, future
            if running:
                finished.wait(_POLL_SECONDS)


def _outcome(future: Any) -> Outcome | None:
    """Return what became of a file, or None if that cannot be had from its worker."""
    if not future.done():
        return None
    with suppress(TimeoutError, KilledWorker):
        if future.status == "error" and not isinstance(error := future.exception(), KilledWorker):
            return {"status": "failed", "error": explain(error)}  # as when the worker lacks voxloom
        outcome, messages = future.result(_CONNECT_SECONDS)
        for message in messages:
            warnings.warn(message, stacklevel=1)
        return outcome
    return None
