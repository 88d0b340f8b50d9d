"""Reading a command's inputs, and the checks that it makes before any slow work."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from voxloom.processing.progress import Report, unreported

if TYPE_CHECKING:
    from voxloom.cloud import PointCloud

CHUNK_ROWS = 500_000


def stream(path: Path, reading: Mapping[str, Any], report: Report, stage: str = "reading") -> Iterator["PointCloud"]:
    """Yield a file's chunks, given the options of `read`, and at the end refuse one without a finite point."""
    from voxloom.io import count_points, read_chunks
    from voxloom.processing.chunks import finite

    total, done, any_finite = count_points(path, **reading), 0, False
    for chunk in read_chunks(path, CHUNK_ROWS, **reading):
        any_finite = any_finite or bool(finite(chunk.points).any())
        report(stage, done := done + len(chunk), total)
        yield chunk
    if not any_finite:
        raise ValueError(f"{path}: it holds no {'finite ' * bool(done)}points.")


def load(path: Path, **reading: Any) -> "PointCloud":
    """Read a whole cloud, and refuse one without a finite point."""
    from voxloom.cloud import PointCloud

    return PointCloud.concatenate(stream(path, reading, unreported))


def save(path: Path, chunks: Iterable["PointCloud"], report: Report, **options: Any) -> int:
    """Write chunks, given the options of `write`, and return the number of their points."""
    from voxloom.io import write

    total = done = 0

    def counted() -> Iterator["PointCloud"]:
        nonlocal total
        for chunk in chunks:
            total += len(chunk)
            yield chunk

    def written(points: int) -> None:
        nonlocal done
        report("writing", done := done + points, total)

    write(path, counted(), progress=written, **options)
    return total


def spill_folder(output: Path) -> Path:
    """Return where to put temporary data: beside the output, as /tmp may be small or in memory, or in TMPDIR."""
    return Path(os.environ.get("TMPDIR") or output.parent)


def is_cloud_name(path: Path) -> bool:
    from voxloom.io.files import FORMATS

    return path.name.lower().endswith(tuple(FORMATS))


def expand(inputs: Iterable[Path]) -> list[Path]:
    """Replace each folder by the clouds in it, in order of name."""
    paths = []
    for given in inputs:
        if not given.is_dir():
            paths.append(given)
            continue
        found = [path for path in given.iterdir() if is_cloud_name(path) and path.name[0] != "." and not path.is_dir()]
        if not found:
            raise ValueError(f"{given}: this folder holds no point cloud files.")
        paths += sorted(found)
    return paths


def identities(paths: Iterable[Path | None]) -> set[tuple[int, int]]:
    """Identify those files that exist, whatever links or spellings lead to them."""
    found = (os.stat(path) for path in paths if path is not None and os.path.exists(path))
    return {(status.st_dev, status.st_ino) for status in found}


def check_folder(path: Path) -> None:
    """Refuse a file whose folder is missing or cannot be written."""
    if not path.parent.is_dir():
        raise ValueError(f"{path}: there is no folder {path.parent}. Create it first.")
    if not os.access(path.parent, os.W_OK):
        raise ValueError(f"{path}: the folder {path.parent} is not writable. Choose another.")


def check_output(path: Path | None, inputs: Iterable[Path | None], overwrite: bool, *, cloud: bool = True) -> None:
    """Refuse an output that cannot be written, or that exists. `cloud` also checks its extension."""
    if path is None:
        return
    if path.is_dir():
        raise ValueError(f"{path}: this is a folder. Name the file to write.")
    check_folder(path)
    if not overwrite and path.exists():
        problem = "this is also an input" if identities([path]) & identities(inputs) else "this file exists already"
        raise ValueError(f"{path}: {problem}. Choose another name, or pass --overwrite to replace it.")
    if path.exists() and not os.access(path, os.W_OK):
        raise ValueError(f"{path}: this file is read-only. Choose another name.")
    if cloud:
        from voxloom.io.files import suffix_of

        suffix_of(path, writing=True)
