"""Runs one job on many files, here or on a Dask cluster."""

import os
import traceback
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import typer

from voxloom.cli.clouds import check_folder, check_output, expand, identities, is_cloud_name
from voxloom.cli.errors import debugging, explain
from voxloom.cli.output import note, print_json, printable, progress

Job: TypeAlias = Callable[[Path, Path], dict[str, Any]]
"""Reads one file, writes another, and returns facts for the summary. A cluster needs it to be picklable."""
Outcome: TypeAlias = dict[str, Any]
Pairs: TypeAlias = Sequence[tuple[Path, Path]]


def is_batch(inputs: Sequence[Path], output: str | Path, scheduler: str | None = None) -> bool:
    """Whether the output is a folder. As a string, it can say so with a final slash."""
    return (
        len(inputs) > 1
        or inputs[0].is_dir()
        or os.path.isdir(output)
        or str(output).endswith(("/", os.sep))
        or (scheduler is not None and not Path(output).suffix)
    )


def pair_up(inputs: Sequence[Path], output: Path, *, many: bool, format: str | None, overwrite: bool) -> Pairs:
    """Pair each input with its output, which for `many` is in a folder, and refuse what must not be written."""
    from voxloom.io.files import suffix_of

    if not many:
        if format is not None:
            raise ValueError(f"--format is for a folder of outputs. Give {output} that extension instead.")
        check_output(output, inputs, overwrite)
        return [(inputs[0], output)]
    if output.is_file() or (is_cloud_name(output) and not output.is_dir()):
        raise ValueError(f"{output}: several inputs need a folder as their output, and this names a file.")
    return _into_folder(expand(inputs), output, None if format is None else suffix_of("--format", format), overwrite)


def _into_folder(inputs: Sequence[Path], folder: Path, suffix: str | None, overwrite: bool) -> Pairs:
    from voxloom.io.files import suffix_of

    sources: dict[Path, Path] = {}
    for path in inputs:
        name = path.name[: -len(suffix_of(path))] + suffix if suffix and is_cloud_name(path) else path.name
        other = sources.setdefault(folder / name, path)
        if other.resolve() != path.resolve():
            raise ValueError(f"{other} and {path} would both become {folder / name}. Run them separately.")
    originals = identities(sources.values())
    for output, path in sources.items():
        if not (replaced := identities([output]) & originals):
            continue
        if replaced != identities([path]):
            raise ValueError(f"{output}: this is another input, which may not have been read yet. Use another folder.")
        check_output(output, [path], overwrite)
    return [(path, output) for output, path in sources.items()]


def _finished(source: Path, output: Path) -> bool:
    """Writes are atomic, so an output that exists is whole."""
    return output.is_file() and source.is_file() and output.stat().st_mtime_ns >= source.stat().st_mtime_ns


def _attempt(job: Job, source: Path, output: Path) -> Outcome:
    try:
        return {"status": "done", **job(source, output)}
    except Exception as error:
        if debugging():
            traceback.print_exc()
        return {"status": "failed", "error": explain(error)}


def _outcomes(job: Job, pairs: Pairs, scheduler: str | None) -> Generator[tuple[int, Outcome], None, None]:
    if scheduler is not None and pairs:
        from voxloom.cli.cluster import run_on_cluster

        yield from run_on_cluster(partial(_attempt, job), pairs, scheduler)
    else:
        yield from enumerate(_attempt(job, *pair) for pair in pairs)


def run_one(job: Job, source: Path, output: Path, scheduler: str | None = None) -> dict[str, Any]:
    """Run a job on one file, and raise if it fails."""
    if scheduler is None:
        return job(source, output)
    [(_, outcome)] = _outcomes(job, [(source, output)], scheduler)
    if outcome.pop("status") == "failed":
        raise ValueError(outcome["error"])
    return outcome


def run_batch(
    job: Job, pairs: Pairs, *, description: str, scheduler: str | None, overwrite: bool, as_json: bool
) -> None:
    """Run a job on every input, print a summary, and exit with status 1 if any failed.

    An output that is no older than its input is skipped, unless `overwrite` is set.
    """
    pairs[0][1].parent.mkdir(parents=True, exist_ok=True)
    check_folder(pairs[0][1])
    files: list[Outcome] = [{"input": source, "output": output, "status": "skipped"} for source, output in pairs]
    waiting = [index for index, pair in enumerate(pairs) if overwrite or not _finished(*pair)]
    todo = [pairs[index] for index in waiting]
    with closing(_outcomes(job, todo, scheduler)) as outcomes, progress(description, len(todo)) as advance:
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
            name = "" if f"{file['input'].name}: " in file["error"] else f"{file['input']}: "
            note(f"error: {name}{file['error']}")
    if counts["failed"]:
        raise typer.Exit(1)
