"""Runs one job on many files, here or on a Dask cluster."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, TypeAlias

import typer

from voxloom.cli.clouds import check_output, identities
from voxloom.cli.errors import explain
from voxloom.cli.output import note, print_json, printable, progress

Job: TypeAlias = Callable[[Path, Path], dict[str, Any]]
"""Reads one file, writes another, and returns facts for the summary. A cluster needs it to be picklable."""
Outcome: TypeAlias = dict[str, Any]
Pairs: TypeAlias = Sequence[tuple[Path, Path]]

_CONNECT_SECONDS = 10
_ONE_JOB = threading.Lock()


def is_batch(inputs: Sequence[Path], output: str | Path, scheduler: str | None = None) -> bool:
    """Whether the output is a folder. As a string, it can say so with a final slash."""
    return (
        len(inputs) > 1
        or inputs[0].is_dir()
        or os.path.isdir(output)
        or str(output).endswith(("/", os.sep))
        or (scheduler is not None and not Path(output).suffix)
    )


def _pairs(inputs: Sequence[Path], folder: Path, format: str | None, overwrite: bool) -> Pairs:
    """Pair each input, or each cloud in an input folder, with its output."""
    from voxloom.io.files import FORMATS, suffix_of

    def is_cloud(path: Path) -> bool:
        return path.name.lower().endswith(tuple(FORMATS)) and not path.name.startswith(".")

    if folder.is_file() or (is_cloud(folder) and not folder.is_dir()):
        raise ValueError(f"{folder}: several inputs need a folder as their output, and this names a file.")
    suffix = None if format is None else suffix_of("--format", format)
    sources: dict[Path, Path] = {}
    for given in inputs:
        for path in sorted(filter(is_cloud, given.iterdir())) if given.is_dir() else [given]:
            name = path.name[: -len(suffix_of(path))] + suffix if suffix and is_cloud(path) else path.name
            other = sources.setdefault(folder / name, path)
            if other.resolve() != path.resolve():
                raise ValueError(f"{other} and {path} would both become {folder / name}. Run them separately.")
    if not sources:
        raise ValueError(f"{inputs[0]}: this folder holds no point cloud files.")
    originals = identities(sources.values())
    for output, path in sources.items():
        if not overwrite and identities([output]) & originals:
            check_output(output, sources.values(), overwrite)
        if identities([output]) & (originals - identities([path])):
            raise ValueError(f"{output}: this is another input, which may not have been read yet. Use another folder.")
    return [(path, output) for output, path in sources.items()]


def _finished(source: Path, output: Path) -> bool:
    """Writes are atomic, so an output that exists is whole."""
    return output.is_file() and source.is_file() and output.stat().st_mtime_ns >= source.stat().st_mtime_ns


def _attempt(job: Job, source: Path, output: Path) -> Outcome:
    try:
        return {"status": "done", **job(source, output)}
    except Exception as error:
        return {"status": "failed", "error": explain(error)}


def _run_here(job: Job, pairs: Pairs) -> Iterator[tuple[int, Outcome]]:
    for index, pair in enumerate(pairs):
        yield index, _attempt(job, *pair)


def _attempt_on_worker(job: Job, source: Path, output: Path) -> tuple[Outcome, list[str]]:
    # Catching warnings is not thread-safe, and each job uses every core anyway.
    with _ONE_JOB, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        return _attempt(job, source, output), [str(warning.message) for warning in caught]


def _run_on_cluster(job: Job, pairs: Pairs, scheduler: str) -> Iterator[tuple[int, Outcome]]:
    from distributed import Client, as_completed

    try:
        client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"--scheduler: no Dask scheduler answers at {scheduler}: {error}") from None
    with client:
        if not client.nthreads():
            note(f"waiting for a worker to join {scheduler}")
        futures = {
            client.submit(_attempt_on_worker, job, source.absolute(), output.absolute(), pure=False): index
            for index, (source, output) in enumerate(pairs)
        }
        for future in as_completed(futures, loop=client.loop):
            try:
                outcome, messages = future.result()
            except Exception as error:  # the worker died, or lacks voxloom
                outcome, messages = {"status": "failed", "error": explain(error)}, []
            for message in messages:
                warnings.warn(message, stacklevel=1)
            yield futures[future], outcome


def run_one(job: Job, source: Path, output: Path, scheduler: str | None = None) -> dict[str, Any]:
    """Run a job on one file, and raise if it fails."""
    if scheduler is None:
        return job(source, output)
    [(_, outcome)] = _run_on_cluster(job, [(source, output)], scheduler)
    if outcome.pop("status") == "failed":
        raise ValueError(outcome["error"])
    return outcome


def run_batch(
    job: Job,
    inputs: Sequence[Path],
    folder: Path,
    *,
    description: str,
    format: str | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
    as_json: bool = False,
) -> None:
    """Run a job on every input, print a summary, and exit with status 1 if any failed.

    An output that is no older than its input is skipped, unless `overwrite` is set.
    """
    pairs = _pairs(inputs, folder, format, overwrite)
    folder.mkdir(parents=True, exist_ok=True)
    files: list[Outcome] = [{"input": source, "output": output, "status": "skipped"} for source, output in pairs]
    waiting = [index for index, pair in enumerate(pairs) if overwrite or not _finished(*pair)]
    todo = [pairs[index] for index in waiting]
    outcomes: Any = _run_on_cluster(job, todo, scheduler) if scheduler and todo else _run_here(job, todo)
    with closing(outcomes), progress(description, len(todo)) as advance:
        for index, outcome in outcomes:
            files[waiting[index]].update(outcome)
            advance(status=todo[index][0].name)
    counts = {status: sum(file["status"] == status for file in files) for status in ("done", "skipped", "failed")}
    if as_json:
        print_json({**counts, "files": files})
    else:
        hint = " (already there; --overwrite redoes them)" if counts["skipped"] else ""
        print(f"{counts['done']} done, {counts['skipped']} skipped{hint}, {counts['failed']} failed")
    for file in files:
        if file["status"] == "failed":
            if not as_json:
                print(f"failed: {printable(file['input'])}")
            name = "" if file["input"].name in file["error"] else f"{file['input']}: "
            note(f"error: {name}{file['error']}")
    if counts["failed"]:
        raise typer.Exit(1)
