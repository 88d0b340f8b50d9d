"""Runs one job on many files, here or on a Dask cluster."""

import os
import traceback
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import typer

from voxloom.cli.errors import debugging, explain
from voxloom.cli.output import Bar, note, print_json, printable, progress
from voxloom.cli.paths import check_folder, check_output, expand, identities, is_cloud_name, writing
from voxloom.cli.record import Record
from voxloom.processing.progress import Report, unreported

Job: TypeAlias = Callable[[Path, Path, Report], dict[str, Any]]
"""Reads one file, writes another, and returns facts for the summary. A cluster needs it to be picklable."""
Outcome: TypeAlias = dict[str, Any]
Pairs: TypeAlias = Sequence[tuple[Path, Path]]


class Cluster(NamedTuple):
    """The options --scheduler and --wait. Without a scheduler, the work is done here."""

    scheduler: str | None
    wait: float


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
    from voxloom.io.formats import suffix_of

    if not many:
        if format is not None:
            raise ValueError(f"--format is for a folder of outputs. Give {output} that extension instead.")
        check_output(output, inputs, overwrite)
        return [(inputs[0], output)]
    if output.is_file() or (is_cloud_name(output) and not output.is_dir()):
        raise ValueError(f"{output}: several inputs need a folder as their output, and this names a file.")
    suffix = None if format is None else suffix_of("--format", format, writing=True)
    return _into_folder(expand(inputs), output, suffix, overwrite)


def _into_folder(inputs: Sequence[Path], folder: Path, suffix: str | None, overwrite: bool) -> Pairs:
    from voxloom.io.formats import FORMATS, suffix_of

    sources: dict[Path, Path] = {}
    for path in inputs:
        if not suffix and is_cloud_name(path) and not FORMATS[suffix_of(path)].encodings:
            raise ValueError(f"{path}: its format is read but not written. Choose another with --format, such as laz.")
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


def _attempt(job: Job, source: Path, output: Path, report: Report = unreported) -> Outcome:
    try:
        return {"status": "done", **job(source, output, report)}
    except Exception as error:
        if debugging():
            traceback.print_exc()
        return {"status": "failed", "error": explain(error)}


def _recorded(
    job: Job, settings: Mapping[str, Any], overwrite: bool, source: Path, output: Path, report: Report
) -> dict[str, Any]:
    """Run a job, unless it would destroy another's file, and put its output on record."""
    with Record(source, output, settings).writing(overwrite):
        return job(source, output, report)


def _guarded(
    job: Job, also: Path | None, overwrite: bool, source: Path, output: Path, report: Report
) -> dict[str, Any]:
    with writing([output, also], overwrite):
        return job(source, output, report)


def _outcomes(job: Job, pairs: Pairs, cluster: Cluster, bar: Bar) -> Generator[tuple[int, Outcome], None, None]:
    if cluster.scheduler is not None and pairs:
        from voxloom.cli.cluster import run_on_cluster

        yield from run_on_cluster(partial(_attempt, job), pairs, cluster.scheduler, cluster.wait)
        return
    for index, (source, output) in enumerate(pairs):
        yield index, _attempt(job, source, output, partial(bar.report_part, source.name))


def run_one(
    job: Job,
    source: Path,
    output: Path,
    *,
    description: str,
    cluster: Cluster,
    overwrite: bool,
    also: Path | None = None,
) -> dict[str, Any]:
    """Run a job on one file, and raise if it fails. It may `also` write another."""
    job = partial(_guarded, job, also, overwrite)
    with progress(f"{description} {source.name}") as bar:
        if cluster.scheduler is None:
            return job(source, output, bar.report)
        [(_, outcome)] = _outcomes(job, [(source, output)], cluster, bar)
    if outcome.pop("status") == "failed":
        raise ValueError(outcome["error"])
    return outcome


def run_batch(
    job: Job,
    pairs: Pairs,
    settings: Mapping[str, Any],
    *,
    description: str,
    cluster: Cluster,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Run a job on every input, print a summary, and exit with status 1 if any failed.

    `settings` are the command's name and all that its outputs depend on. Work that is on record with the same
    ones is skipped, unless `overwrite` is set.
    """
    pairs[0][1].parent.mkdir(parents=True, exist_ok=True)
    check_folder(pairs[0][1])
    files: list[Outcome] = [{"input": source, "output": output, "status": "skipped"} for source, output in pairs]
    waiting = [index for index, pair in enumerate(pairs) if overwrite or not Record(*pair, settings).is_done()]
    todo, job = [pairs[index] for index in waiting], partial(_recorded, job, settings, overwrite)
    with progress(description, len(todo)) as bar, closing(_outcomes(job, todo, cluster, bar)) as outcomes:
        for index, outcome in outcomes:
            files[waiting[index]].update(outcome)
            bar(status=todo[index][0].name)
    _print_summary(files, as_json)


def _print_summary(files: list[Outcome], as_json: bool) -> None:
    counts = {status: sum(file["status"] == status for file in files) for status in ("done", "skipped", "failed")}
    if as_json:
        print_json({**counts, "files": files})
    else:
        hint = " (done before; --overwrite redoes them)" if counts["skipped"] else ""
        print(f"{counts['done']} done, {counts['skipped']} skipped{hint}, {counts['failed']} failed")
    for file in files:
        if file["status"] == "failed":
            if not as_json:
                print(f"failed: {printable(file['input'])}")
            name = "" if f"{file['input'].name}: " in file["error"] else f"{file['input']}: "
            note(f"error: {name}{file['error']}")
    if counts["failed"]:
        raise typer.Exit(1)
