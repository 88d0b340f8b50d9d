"""Shares files out over a Dask cluster."""

import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

from distributed import Client, Event, as_completed

from voxloom.cli.errors import debugging, explain
from voxloom.cli.output import note

Attempt = Callable[[Path, Path], dict[str, Any]]

_CONNECT_SECONDS = 10
_ONE_JOB = threading.Lock()


def _on_worker(attempt: Attempt, stopped: str, source: Path, output: Path) -> tuple[dict[str, Any], list[str]]:
    # Catching warnings is not thread-safe, and each job uses every core anyway.
    with _ONE_JOB, warnings.catch_warnings(record=True) as caught:
        if Event(stopped).is_set():  # Dask cannot cancel a task that waits for the lock
            return {}, []
        warnings.simplefilter("always", UserWarning)
        return attempt(source, output), [str(warning.message) for warning in caught]


def run_on_cluster(
    attempt: Attempt, pairs: Sequence[tuple[Path, Path]], scheduler: str
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each pair's index and outcome as it finishes, and repeat its warnings here."""
    if not scheduler.strip():
        raise ValueError("--scheduler is empty. Give an address, or leave it out to work on this machine.")
    if not debugging():
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # it logs tracebacks of what it raises
    try:
        client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"--scheduler: no Dask scheduler answers at {scheduler}: {error}") from None
    with client:
        if not client.nthreads():
            note(f"waiting for a worker to join {scheduler}")
        stopped = Event(client=client)
        try:
            futures = {
                client.submit(_on_worker, attempt, stopped.name, source.absolute(), output.absolute(), pure=False): at
                for at, (source, output) in enumerate(pairs)
            }
            for future in as_completed(futures, loop=client.loop):
                yield futures[future], _outcome(future, scheduler)
        except (KeyboardInterrupt, GeneratorExit):
            if client.status == "running":
                stopped.set()
            raise


def _outcome(future: Any, scheduler: str) -> dict[str, Any]:
    try:
        outcome, messages = future.result()
    except CancelledError:
        raise ValueError(
            f"--scheduler: the cluster at {scheduler} has gone away. Run this again: finished files are skipped."
        ) from None
    except Exception as error:  # the worker died, or lacks voxloom
        return {"status": "failed", "error": explain(error)}
    for message in messages:
        warnings.warn(message, stacklevel=1)
    return outcome
